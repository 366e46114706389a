"""The ranks that use a store together, and how a file gets from one host's disk to another's."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_CHUNK_BYTES = 16 * 2**20


class Team:
    """One process alone, unless a subclass gives it `gather`.

    Ranks are numbered host by host. Every rank must make the same calls, in the same order.
    """

    def __init__(self, rank: int = 0, local_rank: int = 0) -> None:
        self.rank = rank
        self.is_main = rank == 0
        self.host = rank - local_rank
        """A host goes by its first rank, which looks after its disk."""
        self.leads_host = local_rank == 0

    def gather(self, value: T) -> list[T]:
        return [value]

    def from_rank(self, rank: int, value: T) -> T:
        return self.gather(value)[rank]

    def from_main(self, value: T) -> T:
        return self.from_rank(0, value)

    def wait_for_all(self) -> None:
        self.gather(None)

    def on_each_host(self, work: Callable[[], T]) -> dict[int, T]:
        """Each host does the work once, and all ranks get every host's result."""
        results = self.gather([work()] if self.leads_host else [])
        return {host: result[0] for host, result in enumerate(results) if result}

    def copy_file(self, sender: int, source: Path, target: Path | None) -> None:
        """The sender reads its `source`, and each rank that has a `target` writes that."""
        with (
            open(source if self.rank == sender else os.devnull, "rb") as reader,
            open(target or os.devnull, "wb") as writer,
        ):
            while chunk := self.from_rank(sender, reader.read(_CHUNK_BYTES)):
                writer.write(chunk)


ALONE = Team()
