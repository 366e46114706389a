"""Asks launchers/probe, and reads what it leaves behind for one rank."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PREFIX_VARIABLE = "PYTHON_PROBE_PREFIX"
PATH_VARIABLE = "PYTHON_PROBE_PATH"
"""Our folders of PYTHONPATH. The image's Pythons put them back if a shell script drops them."""
PROBE_THREAD = "trainshed-probe"
# Real-time signals that nothing else is known to use.
ASK = 60
"""For the probe's thread, which answers once it can have the GIL."""
HOLD = 61
"""For the main thread, and only during a stop. It then waits while its hold file exists."""
DUMP = 62
"""For the probe's thread, which answers without the GIL. Safe only while no Python code runs."""
STALE_AFTER = 45.0
"""A launcher may take this long to exit after its worker: torchrun gives the others 30 s."""
_MOST_BYTES = 256 * 1024


class Ending(NamedTuple):
    """A Python process's own word that it is failing."""

    pid: int
    exit_code: int
    parent: int
    started: float
    time: float
    rank: int | None
    program: str
    text: str
    """Its traceback or message, if there is one."""


class Position(NamedTuple):
    serial: str = ""
    """New with each answer."""
    rank: int | None = None
    mark: str = ""
    """Changes when a thread or one of its counters does."""
    stack: str = ""
    """The main thread's, innermost call first."""


class Evidence(NamedTuple):
    prefix: Path

    def ending(self, pid: int) -> Ending | None:
        path = self._file(f"{pid}.ending")
        heading, _, text = read_text(path).partition("\n")
        with contextlib.suppress(OSError, ValueError):
            code, parent, started, rank, program = heading.split("\t", 4)
            times = float(started), path.stat().st_mtime
            return Ending(pid, int(code), int(parent), *times, _rank(rank), program, text)
        return None

    def endings(self) -> list[Ending]:
        """Of all the rank's processes, oldest first."""
        found = (self.ending(pid) for pid, _ in self._files("ending"))
        return sorted(filter(None, found), key=lambda ending: ending.time)

    def crash(self, within: float = STALE_AFTER) -> str:
        return read_text(self._file("crash")) if _age(self._file("crash")) < within else ""

    def departures(self) -> set[int | None]:
        """The ranks that had joined the others, and have lately ended well."""
        recent = (path for _, path in self._files("joined") if _age(path) < STALE_AFTER)
        return {_rank(read_text(path)) for path in recent}

    def stayed_alone(self, worker: int) -> bool:
        """A helper without a framework says nothing of what else a shell script has run."""
        if any(self._files("joined")):
            return False
        return any(self._files("alone")) or self._file(f"{worker}.plain").exists()

    def position(self, pid: int) -> Position:
        lines = read_text(self._file(f"{pid}.position")).split("\n", 3)
        if len(lines) < 4:
            return Position(lines[0])
        serial, rank, mark, stack = lines
        return Position(serial, _rank(rank), mark, stack)

    def hold_file(self, pid: int) -> Path:
        return self._file(f"{pid}.hold")

    def stack(self) -> str:
        return read_text(self._file("stack"))

    def forget_stack(self) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self._file("stack"), 0)

    def _file(self, suffix: str) -> Path:
        return Path(f"{self.prefix}.{suffix}")

    def _files(self, kind: str) -> Iterator[tuple[int, Path]]:
        for path in self.prefix.parent.glob(f"{self.prefix.name}.*.{kind}"):
            yield int(path.suffixes[-2][1:]), path


def signal_probe(pid: int, number: int) -> bool:
    """Whether the process has a probe. No thread of the program's own is interrupted."""
    import ctypes

    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        if read_text(name) == PROBE_THREAD:
            return not ctypes.CDLL(None).tgkill(pid, int(name.parent.name), number)
    return False


def read_text(path: Path) -> str:
    """Nothing, if the file is not there."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_MOST_BYTES).decode(errors="replace").strip()
    return ""


def _rank(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return float("inf")
