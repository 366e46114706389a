"""What the command prints while a job runs. On a terminal, a last line shows the job's progress."""

import contextlib
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TextIO

from .handle import Status
from .script_metrics import COLOUR, LogReader, Progress

# A job's output must not be able to retitle the window, move the cursor or fill the clipboard.
_COLOUR_OR_CONTROL = re.compile(rb"(\x1b\[[0-9;]*m)|[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]")
_ERASE_LINE = b"\r\x1b[K"
_BAR_WIDTH = 30

_printing = threading.Lock()


def say(text: str) -> None:
    line = harmless(f"trainshed: {text}\n".encode(errors="replace"))
    _write(sys.stderr, _ERASE_LINE * sys.stderr.isatty() + line)


@contextlib.contextmanager
def working(text: str) -> Iterator[None]:
    """A spinner on a terminal, for work whose length is not known."""
    from rich.console import Console

    with Console(stderr=True).status(text) if sys.stderr.isatty() else contextlib.nullcontext():
        yield


def harmless(text: bytes) -> bytes:
    """Colours stay. Any other control character is spelled out."""
    return _COLOUR_OR_CONTROL.sub(lambda found: found[1] or b"\\x%02x" % found[0][-1], text)


def plain(text: str) -> str:
    """For a page or a table, where colours have no place either."""
    return harmless(COLOUR.sub("", text).encode(errors="replace")).decode()


class Terminal:
    def __init__(self) -> None:
        self._is_live = sys.stdout.isatty()
        self._status = b""
        self._readers: dict[str, LogReader] = defaultdict(LogReader)

    def show(self, lines: Sequence[bytes], host: str) -> None:
        tag = f"{host} | ".encode() if host else b""
        text = b"".join(tag + line + b"\n" for line in lines)
        if self._is_live:
            reader = self._readers[host]
            before = reader.progress
            for line in lines:
                reader.read(line.decode(errors="replace"))
            if reader.progress and reader.progress is not before:
                self._status = _status_line(reader.progress)
            text = _ERASE_LINE + harmless(text) + self._status
        _write(sys.stdout, text)

    def finish(self) -> None:
        _write(sys.stdout, _ERASE_LINE if self._status else b"")
        self._status = b""


def _write(stream: TextIO, text: bytes) -> None:
    with _printing, contextlib.suppress(OSError):  # As under `| head`.
        if hasattr(stream, "buffer"):
            stream.buffer.write(text)
        else:  # A notebook's streams take only text.
            stream.write(text.decode(errors="replace"))
        stream.flush()


def clock_time(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def billable_time(status: Status) -> str:
    seconds = status.billable_seconds
    if seconds is None:
        return ""
    text = clock_time(seconds)
    if status.hosts > 1:
        text += f" on each of {status.hosts} hosts, {clock_time(seconds * status.hosts)} in all"
    if status.training_seconds and seconds < status.training_seconds:
        text += f"; spot saved {1 - seconds / status.training_seconds:.0%}"
    return text


def _status_line(progress: Progress) -> bytes:
    percent = min(progress.percent, 100)
    bar = "#" * round(_BAR_WIDTH * percent / 100)
    left = "" if progress.seconds_left is None else f", {clock_time(progress.seconds_left)} left"
    return f"[{bar:-<{_BAR_WIDTH}}] {percent:.0f}%{progress.place}{left}".encode()
