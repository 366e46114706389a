"""Passes one stream of a process on to the log, and keeps its end for diagnosis."""

import os
import re
import select
import threading
import time
from collections import deque
from typing import IO

from ..log import write_lines
from .progress_bars import as_shown, drop_redrawn

_CHUNK_BYTES = 64 * 1024
"""A pipe's capacity, so one read empties it."""
_MAX_LINE_BYTES = 256 * 1024
"""CloudWatch's classic limit for one event. A longer line is passed on in pieces."""
_TAIL_BYTES = 64 * 1024
_IDLE_MILLISECONDS = 250
_GATHERING_PAUSE = 0.001
BAR_INTERVAL = 10.0
_CURSOR_UP = b"\x1b[A"

# What torch, NCCL, TensorFlow and Horovod keep printing while they wait for a rank.
_ENGINE_WARNING = (
    rb"\s*$|(\[rank\d+\]: ?)?\[?[WE]\d{3,4} \d\d:|frame #\d+:|.* NCCL (WARN|INFO)"
    rb"|.*: [WE] (external|tensorflow|\S*horovod)/|(Missing|Stalled) ranks:|\d+!?: \[.*\]$"
)

_NCCL_CHOICE = rb"NCCL INFO (?:Using network|NET/OFI Selected).{0,200}"


class Relay(threading.Thread):
    def __init__(self, source: IO[bytes], destination: int, tag: str) -> None:
        super().__init__(daemon=True)
        self.is_muted = False
        self.last_heard = 0.0
        self.drained = threading.Event()
        self.nccl_lines: deque[str] = deque(maxlen=100)
        """Those in which NCCL names its network, until they are taken."""
        self._source = source
        self._destination = destination
        self._tag = tag.encode()
        self._tail = b""
        self._unfinished = b""
        self._writes_of_substance = 0
        self._writer_has_ended = False
        self._bar = b""
        """A progress bar's latest state, if that has not been shown."""
        self._bar_due = 0.0
        self.start()

    @property
    def tail(self) -> str:
        return (self._tail + self._unfinished).decode(errors="replace")

    @property
    def progress(self) -> object:
        """Changes with every output, the engines' own warnings aside."""
        return self._writes_of_substance, hash(self._unfinished)

    def drain(self) -> None:
        """`drained` follows, even if a stray child keeps the pipe open."""
        self._writer_has_ended = True

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        while True:
            is_last = self._writer_has_ended and not self.drained.is_set()
            if poller.poll(0 if is_last else _IDLE_MILLISECONDS):
                if not (chunk := os.read(self._source.fileno(), _CHUNK_BYTES)):
                    break
                self._take(chunk)
                if len(chunk) < _CHUNK_BYTES // 4:
                    # Waking for each short write would cost the writer more than the relay.
                    time.sleep(_GATHERING_PAUSE)
            if self._bar and time.monotonic() >= self._bar_due:
                self._bar_due = time.monotonic() + BAR_INTERVAL
                self._pass_on(self._bar)
                self._bar = b""
            if is_last:
                self._finish()
        self._finish()
        self._source.close()

    def _take(self, chunk: bytes) -> None:
        self.last_heard = time.monotonic()
        lines, newline, rest = (self._unfinished + chunk).rpartition(b"\n")
        if newline and (b"\r" in lines or _CURSOR_UP in lines):
            self._thin(lines)
        elif newline:
            self._pass_on(lines)
        if b"\r" in rest.rstrip(b"\r"):
            kept, drawn_over = drop_redrawn(rest)
            self._bar = drawn_over if drawn_over.strip() else self._bar
            rest = b"\r".join(kept) + b"\r" * rest.endswith(b"\r")
        while len(rest) >= _MAX_LINE_BYTES:
            self._pass_on(rest[:_MAX_LINE_BYTES].replace(b"\r", b" "))
            rest = rest[_MAX_LINE_BYTES:]
        self._unfinished = rest

    def _thin(self, lines: bytes) -> None:
        """Keeps only the last state of each line that redraws itself."""
        kept = []
        for line in lines.split(b"\n"):
            # A nested bar steps down a line, draws itself, and steps up again.
            if _CURSOR_UP in line and line.rstrip(b"\r").endswith(_CURSOR_UP):
                self._bar = as_shown(line.replace(_CURSOR_UP, b""))
            else:
                kept.append(as_shown(line))
        if kept:
            self._pass_on(b"\n".join(kept))

    def _finish(self) -> None:
        if last := as_shown(self._unfinished) or self._bar:
            self._unfinished = b""
            self._pass_on(last)
        self.drained.set()

    def _pass_on(self, lines: bytes) -> None:
        self._bar = b""
        self._tail = (self._tail + lines[-_TAIL_BYTES:] + b"\n")[-_TAIL_BYTES:]
        if not _is_only_engine_warnings(lines):
            self._writes_of_substance += 1
        if b"NCCL INFO" in lines:
            self.nccl_lines += (
                each.decode(errors="replace") for each in re.findall(_NCCL_CHOICE, lines)
            )
        if self._tag:
            lines = self._tag + lines.replace(b"\n", b"\n" + self._tag)
        if not self.is_muted:
            write_lines(self._destination, lines)


def _is_only_engine_warnings(lines: bytes) -> bool:
    def is_warning(line: bytes) -> bool:
        return re.match(_ENGINE_WARNING, line[:500]) is not None

    # The last line alone nearly always settles it.
    return is_warning(lines.rpartition(b"\n")[2]) and all(map(is_warning, lines.split(b"\n")))
