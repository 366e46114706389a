"""Reads how much of this host's CPU, memory and disks the job uses."""

import contextlib
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..process.tree import ProcessTree, read_text, status_fields

_MOST_POINTS = 240
_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")


class Level(NamedTuple):
    """Of something that can run out, in bytes."""

    time: float
    used: float
    free: float
    own: float
    """A count that grows with what this job adds. Others may share the disk."""


class Reading(NamedTuple):
    cores: float
    """How many were busy since the last reading."""
    memory: Level
    disks: dict[str, Level]
    """Under the first of its folders that was named."""


class Meter:
    def __init__(self, folders: Sequence[Path], cgroup: Path = Path("/sys/fs/cgroup")) -> None:
        self._folders = folders
        self._cgroup = cgroup
        self._read_at, self._cpu_seconds = time.monotonic(), _cpu_seconds(_job_processes())

    def read(self) -> Reading:
        now, pids = time.monotonic(), _job_processes()
        cpu_seconds = _cpu_seconds(pids)
        cores = max(0.0, cpu_seconds - self._cpu_seconds) / max(now - self._read_at, 0.1)
        self._read_at, self._cpu_seconds = now, cpu_seconds
        written = sum(_numbers(Path(f"/proc/{pid}/io")).get("write_bytes", 0) for pid in pids)
        disks: dict[int, tuple[str, Level]] = {}
        for folder in self._folders:
            with contextlib.suppress(OSError):
                space = os.statvfs(folder)
                used = (space.f_blocks - space.f_bfree) * space.f_frsize
                level = Level(now, used, space.f_bavail * space.f_frsize, written)
                disks.setdefault(folder.stat().st_dev, (str(folder), level))
        return Reading(cores, self._memory(now, pids), dict(disks.values()))

    def _memory(self, now: float, pids: Sequence[int]) -> Level:
        """Without the page cache, which the kernel takes back when it needs to."""
        limit, cgroup = "", self._cgroup
        first_version = _numbers(cgroup / "memory/memory.stat")
        if (cgroup / "memory.max").exists():  # Only a container's own cgroup has this file.
            counts, limit = _numbers(cgroup / "memory.stat"), read_text(cgroup / "memory.max")
            used = counts.get("anon", 0) + counts.get("shmem", 0)
        elif first_version and not (cgroup / "memory/release_agent").exists():
            used = first_version.get("total_rss", 0) + first_version.get("total_shmem", 0)
            limit = str(first_version.get("hierarchical_memory_limit"))
        else:
            used = sum(map(_private_memory, pids))
        available = 1024 * _numbers(Path("/proc/meminfo")).get("MemAvailable", 2**40)
        room = int(limit) - used if limit.isdecimal() else math.inf
        return Level(now, used, max(0, min(available, room)), used)


class History:
    """Columns of readings. When they grow long, neighbours are averaged."""

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []
        self._waiting: list[dict[str, float]] = []
        self._stride = 1

    def add(self, row: dict[str, float]) -> None:
        self._waiting.append(row)
        if len(self._waiting) == self._stride:
            self._rows.append(_mean(self._waiting))
            self._waiting = []
        if len(self._rows) == _MOST_POINTS:
            self._rows = [_mean(self._rows[n : n + 2]) for n in range(0, _MOST_POINTS, 2)]
            self._stride *= 2

    def columns(self) -> dict[str, list[float | None]]:
        rows = self._rows + ([_mean(self._waiting)] if self._waiting else [])
        names = dict.fromkeys(name for row in rows for name in row)
        return {
            name: [round(row[name], 3) if name in row else None for row in rows] for name in names
        }


def _mean(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


def _job_processes() -> list[int]:
    return ProcessTree().members([os.getpid()])


def _cpu_seconds(pids: Sequence[int]) -> float:
    """Each one's count includes the children that it has collected."""
    return sum(int(ticks) for pid in pids for ticks in status_fields(pid)[11:15]) / _TICKS


def _private_memory(pid: int) -> int:
    pages = read_text(Path(f"/proc/{pid}/statm")).split()
    return (int(pages[1]) - int(pages[2])) * _PAGE if pages else 0


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in read_text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
