"""The files in which one rank speaks to `train`: through the probe, or as a built-in model."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...contract.builtin_protocol import Workspace
from ..diagnose.remains import STALE_AFTER, ExitReport
from ..log import masked
from .tree import read_text

PREFIX_VARIABLE = "PYTHON_PROBE_PREFIX"
"""Where a process's probe writes. It also marks the process as this job's, and as its rank's."""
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


class Position(NamedTuple):
    serial: str = ""
    """New with each answer."""
    rank: int | None = None
    mark: str = ""
    """Changes when a thread or one of its counters does."""
    calls: str = "[]"
    """What torch's Flight Recorder says, as JSON, once the mark has stood still."""
    stack: str = ""
    """The main thread's, innermost call first."""


class RankFiles(NamedTuple):
    workspace: Workspace
    rank: int

    @property
    def prefix(self) -> str:
        return str(self.workspace.folder / f"rank-{self.rank}")

    # What a built-in model writes

    def last_step(self) -> int | None:
        return _number(read_text(self.workspace.step_file(self.rank)))

    def warnings(self) -> list[str]:
        return read_text(self.workspace.warnings_file(self.rank)).splitlines()

    def refusal(self) -> str:
        return read_text(self.workspace.refusal_file(self.rank))

    def failure(self) -> str:
        return read_text(self.workspace.failure_file(self.rank))

    # What any of the rank's Python processes may write

    def exit_report(self, pid: int) -> ExitReport | None:
        path = self._file(f"{pid}.ending")
        heading, _, text = read_text(path).partition("\n")
        with contextlib.suppress(OSError, ValueError):
            code, parent, started, rank, program = heading.split("\t", 4)
            numbers = int(code), int(parent), float(started), path.stat().st_mtime, _number(rank)
            return ExitReport(pid, *numbers, program, masked(text))
        return None

    def exit_reports(self) -> list[ExitReport]:
        """Oldest first."""
        found = (self.exit_report(pid) for pid, _ in self._files("ending"))
        return sorted(filter(None, found), key=lambda report: report.time)

    def crash(self, within: float = STALE_AFTER) -> str:
        path = self._file("crash")
        return masked(read_text(path)) if _age(path) < within else ""

    def agreeing(self) -> list[int]:
        """The processes that meet a stop by agreeing on a step, saving, and exiting with 143."""
        return [pid for pid, _ in self._files("agrees")]

    def departures(self) -> list[int]:
        """The ranks here that had joined the others, and have lately ended well."""
        recent = (path for _, path in self._files("joined") if _age(path) < STALE_AFTER)
        ranks = {_number(read_text(path)) for path in recent}
        return [self.rank if rank is None else rank for rank in ranks]

    def stayed_alone(self, worker: int) -> bool:
        """A helper without a framework says nothing of what else a shell script has run."""
        if any(self._files("joined")):
            return False
        return any(self._files("alone")) or self._file(f"{worker}.plain").exists()

    def position(self, pid: int) -> Position:
        lines = read_text(self._file(f"{pid}.position")).split("\n", 4)
        if len(lines) < 5:
            return Position(lines[0])
        serial, rank, mark, calls, stack = lines
        return Position(serial, _number(rank), mark, calls, stack)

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
        for path in self.workspace.folder.glob(f"rank-{self.rank}.*.{kind}"):
            yield int(path.suffixes[-2][1:]), path


def signal_probe(pid: int, number: int) -> bool:
    """Whether the process has a probe. No thread of the program's own is interrupted."""
    import ctypes

    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        if read_text(name) == PROBE_THREAD:
            return not ctypes.CDLL(None).tgkill(pid, int(name.parent.name), number)
    return False


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return float("inf")
