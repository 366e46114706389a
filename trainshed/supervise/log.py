"""The job's log: whole lines, with secrets masked."""

import contextlib
import os
import threading
from queue import SimpleQueue

from ..contract.secrets import Masker

STDOUT, STDERR = 1, 2
_STALL_AFTER = 0.2
_FLUSH_TIMEOUT = 10.0

_writing = threading.Lock()
_masker = Masker()


def hide(masker: Masker) -> None:
    """From now on these secrets are masked in the log, and by `masked`."""
    global _masker
    _masker = masker


def masked(text: str) -> str:
    return _masker.text(text)


def write_lines(descriptor: int, lines: bytes) -> None:
    """Waits for as long as the log's reader takes."""
    data = _masker.bytes(lines) + b"\n"
    with _writing, contextlib.suppress(OSError):  # The job goes on when nobody reads its log.
        while data:
            data = data[os.write(descriptor, data) :]


class _OwnEntries(threading.Thread):
    """A reader that has stalled must not stall supervision, so a thread does the waiting."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._queue: SimpleQueue[tuple[bytes, threading.Event]] = SimpleQueue()
        self.last_written = threading.Event()
        self.last_written.set()
        self.start()

    def add(self, entry: bytes) -> None:
        keeps_up = self.last_written.is_set()
        self.last_written = written = threading.Event()
        self._queue.put((entry, written))
        if keeps_up:
            written.wait(_STALL_AFTER)

    def run(self) -> None:
        while True:
            entry, written = self._queue.get()
            write_lines(STDERR, entry)
            written.set()


_own: _OwnEntries | None = None


def say(text: str) -> None:
    """One of the dispatcher's own log entries."""
    global _own
    _own = _own or _OwnEntries()
    _own.add(f"trainshed: {text}".encode(errors="replace"))


def flush() -> None:
    if _own:
        _own.last_written.wait(_FLUSH_TIMEOUT)
