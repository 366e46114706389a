"""What a script leaves running when it exits: work to wait for, or only a server or a monitor."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .programs import is_attendant, is_data_loader, is_log_reader
from .tree import (
    ProcessTree,
    bytes_moved,
    command_line,
    is_for_writing,
    is_shell,
    open_files,
    status_fields,
)

IDLE_LIMIT = 15.0
_SAMPLE_INTERVAL = 1.0
_BUSY_SHARE_OF_CORE = 0.1
_BUSY_BYTES = 2**20
_LONGEST_POLL = 10.0
"""A loop with a longer command in it is one of trainings, with pauses between them."""
_SERVICE = re.compile(
    r"(\S*python\S* (-\w+ )*)?(\S*/)?"
    r"(sleep|tail|watch|top|vmstat|iostat|nvidia-smi|dcgmi|nv-hostengine|sshd|ssh-agent|Xvfb"
    r"|tensorboard|jupyter\S*|mlflow|redis-server|raylet|gcs_server|ray|vllm|sglang|ollama"
    r"|trl vllm-serve|http\.server)\b(?![-_]|\.py|\.sh)"
    r"|.*-packages/ray/"
)


class _Usage(NamedTuple):
    cpu_seconds: float
    bytes: int
    kept_files: dict[str, int]
    """When each was last written, of those that are open in the folders that the job keeps."""


class Background:
    def __init__(self, kept: Sequence[Path]) -> None:
        """`kept` are the folders of the model and the checkpoints."""
        self.awaited: dict[int, str] = {}
        """The command of each process that the job still waits for."""
        self.idle: list[str] = []
        """The commands of those that it has given up on."""
        self._working: dict[int, str] = {}
        """All that have been seen at work."""
        self.failed: list[tuple[str, int]] = []
        """The command and the status of each of those that has ended badly."""
        self.began = time.monotonic()
        self._kept = tuple(f"{folder.resolve()}/" for folder in kept)
        self._dismissed: set[int] = set()
        self._last_work: dict[int, float] = {}
        self._sleeps: dict[int, set[int]] = {}
        self._first_seen: dict[int, float] = {}
        self._usage: dict[int, _Usage] = {}
        self._sampled = 0.0

    def review(self, tree: ProcessTree, roots: list[int]) -> None:
        now = time.monotonic()
        commands = {pid: command_line(pid) for pid in roots if pid not in self._dismissed}
        self.awaited = {pid: c for pid, c in commands.items() if not _is_service(pid, c, tree)}
        if now - self._sampled >= _SAMPLE_INTERVAL:
            self._sample(tree, now)
        for pid in list(self.awaited):
            is_idle = now - self._last_work.setdefault(pid, now) > IDLE_LIMIT
            if is_idle or self._is_polling_loop(pid, tree, now):
                self._dismissed.add(pid)
                self.idle.append(self.awaited.pop(pid))

    def collected(self, pid: int, status: int) -> None:
        if status and pid in self._working:
            self.failed.append((self._working[pid], status))

    def _is_polling_loop(self, pid: int, tree: ProcessTree, now: float) -> bool:
        """Like `while true; do aws s3 sync ...; sleep 5; done &`, which is never idle for long."""
        sleeps = self._sleeps.setdefault(pid, set())
        for child in tree.children(pid) if is_shell(pid) else []:
            if command_line(child).startswith("sleep "):
                sleeps.add(child)
            elif now - self._first_seen.setdefault(child, now) > _LONGEST_POLL:
                sleeps.clear()
        return len(sleeps) > 2

    def _sample(self, tree: ProcessTree, now: float) -> None:
        earlier, seconds = self._usage, now - self._sampled
        self._usage, self._sampled = {}, now
        for root, command in self.awaited.items():
            for pid in tree.members([root]):
                self._usage[pid] = self._measure(pid)
                if pid in earlier and _has_worked(earlier[pid], self._usage[pid], seconds):
                    self._last_work[root] = now
                    self._working[root] = command

    def _measure(self, pid: int) -> _Usage:
        # Its own time and that of the children that it has collected.
        ticks = sum(map(int, status_fields(pid)[11:15]))
        kept_files = {}
        for descriptor, name in open_files(pid).items():
            if name.startswith(self._kept) and is_for_writing(descriptor):
                try:
                    kept_files[name] = descriptor.stat().st_mtime_ns
                except OSError:  # Closed meanwhile.
                    continue
        return _Usage(ticks / os.sysconf("SC_CLK_TCK"), sum(bytes_moved(pid)), kept_files)


def _is_service(pid: int, command: str, tree: ProcessTree) -> bool:
    if _SERVICE.match(command) or is_attendant(pid) or is_data_loader(pid):
        return True
    return is_log_reader(pid, tree, outputs=set())


def _has_worked(before: _Usage, after: _Usage, seconds: float) -> bool:
    return (
        after.cpu_seconds - before.cpu_seconds >= _BUSY_SHARE_OF_CORE * seconds
        or after.bytes - before.bytes >= _BUSY_BYTES
        or after.kept_files != before.kept_files
    )
