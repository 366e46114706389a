"""The processes that a script's worker has started, which may well outlive it."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from .rank_files import PREFIX_VARIABLE, Evidence
from .tree import ProcessTree, bytes_moved, is_alive, status_fields, was_started_with

if TYPE_CHECKING:
    from .background import Background
    from .stopping import Stop


class Descendants:
    def __init__(self, worker: int, evidence: Evidence, kept: Sequence[Path]) -> None:
        """`kept` are the folders of the model and the checkpoints."""
        self.orphans: list[int] = []
        """Those whose parents have ended, so that they are now children of `train`."""
        self.seen: set[int] = set()
        """All of them, as of the last look."""
        self.background: Background | None = None
        """Set when the worker has ended well and left orphans."""
        self.stop: Stop | None = None
        self._worker = worker
        self._evidence = evidence
        self._kept = kept
        self._last_write: dict[int, tuple[int, float]] = {}

    @property
    def are_awaited(self) -> bool:
        if self.background and not self.stop:
            return bool(self.background.awaited)
        return bool(self.orphans)

    def look(self, tree: ProcessTree, status: int | None) -> None:
        """Finds them, and moves a stop or a wait along. `status` is the worker's."""
        adopted = tree.children(os.getpid())
        self.orphans = [pid for pid in adopted if pid != self._worker and self._is_own(pid)]
        roots = self.orphans if status is not None else [self._worker, *self.orphans]
        self.seen = set(tree.members(roots))
        if self.stop:
            self.stop.advance(tree, roots)
        elif status == 0 and (roots or self.background):
            from .background import Background  # Few jobs need it.

            self.background = self.background or Background(self._kept)
            self.background.review(tree, roots)

    def begin_stop(self, relay: Callable[[IO[bytes]], None]) -> None:
        from .stopping import Stop

        self.stop = self.stop or Stop(self._evidence, relay)

    def stuck_after_failing(self, grace: float) -> list[int]:
        """Those that have failed, but have neither exited nor written anything for that long."""
        stuck, now = [], time.monotonic()
        for ending in self._evidence.endings():
            is_same_process = status_fields(ending.pid)[1:2] == [str(ending.parent)]
            if ending.pid == self._worker or not is_same_process or not is_alive(ending.pid):
                continue
            written = bytes_moved(ending.pid)[1]
            if self._last_write.get(ending.pid, (-1,))[0] != written:
                self._last_write[ending.pid] = written, now
            elif now - self._last_write[ending.pid][1] >= grace:
                stuck.append(ending.pid)
        return stuck

    def _is_own(self, pid: int) -> bool:
        is_in_session = status_fields(pid)[3:4] == [str(self._worker)]
        if is_in_session or pid in self.seen:
            return True
        return was_started_with(pid, f"{PREFIX_VARIABLE}={self._evidence.prefix}")
