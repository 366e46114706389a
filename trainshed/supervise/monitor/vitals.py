"""Signs of life in processes whose stacks stand still: a long native call, a download, a timer."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from ..process.rank_files import PROBE_THREAD
from ..process.tree import read_text

_BUSY = 0.1
"""Of a core."""
_LEAST_TICKS = 3
_TICKS = os.sysconf("SC_CLK_TCK")
_LEAST_BYTES_PER_SECOND = 10_000
_LEAST_TRAFFIC_PER_SECOND = 1_000_000
"""An engine that is stuck still talks to its peers."""


class Vitals(NamedTuple):
    is_busy: bool
    """One of its threads computes, reads or writes."""
    has_woken: bool
    """Its main thread has slept and woken."""
    waits_for_disk: bool
    may_wait_in_mpi: bool
    """mpi4py waits by spinning in a call that has no frame, under any name that a script likes."""


class _Thread(NamedTuple):
    state: str
    ticks: int
    bytes: int
    sleeps: str


class Pulse:
    """Each round is compared with the one before."""

    def __init__(self) -> None:
        self._threads: dict[int, _Thread] = {}
        self._before: dict[int, _Thread] = {}
        self._time, self._seconds = time.monotonic(), 1.0
        self._traffic = _traffic()
        self.has_traffic = False

    def begin_round(self) -> None:
        now, traffic = time.monotonic(), _traffic()
        self._seconds = max(now - self._time, 0.01)
        self.has_traffic = (traffic - self._traffic) / self._seconds >= _LEAST_TRAFFIC_PER_SECOND
        self._time, self._traffic = now, traffic
        self._before, self._threads = self._threads, {}

    def take(self, pid: int) -> Vitals:
        threads = _read_threads(pid)
        self._threads |= threads
        busy = [tid for tid, thread in threads.items() if self._is_busy(tid, thread, tid == pid)]
        # Horovod has one thread that polls the other ranks for as long as the process lives.
        excused = int(pid not in busy and len(busy) == 1 and _has_loaded(pid, "horovod"))
        main, before = threads.get(pid), self._before.get(pid)
        return Vitals(
            is_busy=len(busy) > excused,
            has_woken=bool(main and before and main.sleeps != before.sleeps),
            waits_for_disk=any(thread.state == "D" for thread in threads.values()),
            may_wait_in_mpi=pid in busy and _has_loaded(pid, "mpi4py"),
        )

    def _is_busy(self, tid: int, thread: _Thread, is_main: bool) -> bool:
        before = self._before.get(tid, _Thread("", 0, 0, ""))
        # On a crowded machine a busy thread may get no CPU, and one that polls may queue for it.
        wants_cpu = thread.state == before.state == "R"
        return (
            thread.ticks - before.ticks >= max(_LEAST_TICKS, _BUSY * _TICKS * self._seconds)
            or thread.bytes - before.bytes >= _LEAST_BYTES_PER_SECOND * self._seconds
            or (wants_cpu and (is_main or thread.sleeps == before.sleeps))
        )


def _read_threads(pid: int) -> dict[int, _Thread]:
    threads = {}
    try:
        folders = list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return {}
    for folder in folders:
        name, _, rest = read_text(folder / "stat").rpartition(")")
        if not rest or name.endswith(f"({PROBE_THREAD}"):
            continue
        fields, io = rest.split(), read_text(folder / "io").split()
        status = read_text(folder / "status")
        threads[int(folder.name)] = _Thread(
            state=fields[0],
            ticks=int(fields[11]) + int(fields[12]),
            bytes=int(io[1]) + int(io[3]) if io else 0,
            sleeps=status.partition("\nvoluntary_ctxt_switches:")[2].partition("\n")[0],
        )
    return threads


def _has_loaded(pid: int, package: str) -> bool:
    try:
        with open(f"/proc/{pid}/maps", errors="replace") as lines:
            return any(f"/{package}/" in line for line in lines)
    except OSError:
        return False


def _traffic() -> int:
    """Bytes in and out of this host. What a socket receives is in no thread's count."""
    rows = [line.partition(":") for line in read_text(Path("/proc/net/dev")).splitlines()[2:]]
    counts = [rest.split() for name, _, rest in rows if name.strip() != "lo"]
    return sum(int(each[0]) + int(each[8]) for each in counts)
