"""Finds exceptions and stacks in text, whatever a logger has put around them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_START = "Traceback (most recent call last):"
_CAUSED = "The above exception was the direct cause of the following exception:"
_DURING = "During handling of the above exception, another exception occurred:"
_FRAME = re.compile(r'File "(.+?)", line (\d+),?(?: in (\S+))?')
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LIBRARY = re.compile(r"-packages/|/lib/python3|/trainshed/(launchers/|resumable\.py)|^<")
_WITHOUT_TEXT = re.compile(r"[\w.<>]+:? *")
_MESSAGE_LINES = 4


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.function or '<module>'} ({self.file}:{self.line})"


class Raised(NamedTuple):
    message: list[str]
    """The exception's type and text, and the first few lines that follow."""
    frames: list[Frame]
    """Outermost first."""
    wrapper: str = ""
    """The last exception, if that was raised from this one."""


def plain_lines(text: str) -> list[str]:
    if f"{_START}\\n" in text:  # A logger that writes JSON.
        text = text.replace("\\n", "\n").replace('\\"', '"')
    text = _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", " ")
    return [line for line in text.split("\n") if line.strip(" -")]


def last_exception(lines: list[str]) -> Raised | None:
    """The one that explains: the original inside a data loader's, or under `raise ... from`."""
    start = last_start(lines)
    raised = _exception_at(lines, start)
    if not raised or not start:
        return raised
    is_mute = bool(_WITHOUT_TEXT.fullmatch(raised.message[0]))
    joint = lines[start - 1].rstrip()
    if not (joint.endswith(_CAUSED) or (joint.endswith(_DURING) and is_mute)):
        return raised
    earlier = lines[: start - 1]
    cause = last_exception(earlier) if last_start(earlier) is not None else None
    if cause is None and len(earlier) == 1:  # One that was never raised has no traceback.
        cause = Raised(earlier, [])
    if cause is None or (_WITHOUT_TEXT.fullmatch(cause.message[0]) and not is_mute):
        return raised
    return Raised(cause.message, raised.frames + cause.frames, raised.message[0])


def last_start(lines: list[str]) -> int | None:
    """The index of the last traceback's heading."""
    starts = (index for index, line in enumerate(lines) if line.rstrip().endswith(_START))
    return max(starts, default=None)


def _exception_at(lines: list[str], start: int | None) -> Raised | None:
    # A syntax error in the entry point has no heading.
    if start is None and not (lines and _FRAME.match(lines[0].strip())):
        return None
    block = lines if start is None else lines[start + 1 :]
    # Each line may carry a rank or a time, which the first frame's indentation gives away.
    margin = max(0, block[0].find('  File "')) if block else 0
    frames: list[Frame] = []
    for index, line in enumerate(each[margin:] for each in block):
        if not line.startswith(" "):
            message = [each[margin:] for each in block[index : index + _MESSAGE_LINES]]
            # An executor quotes the traceback of its other process.
            return Raised([each for each in message if each != '"""'] or message, frames)
        frames += frames_in(line) if line.startswith("  File") else []
    return None


def frames_in(text: str) -> list[Frame]:
    return [Frame(file, int(line), function) for file, line, function in _FRAME.findall(text)]


def is_library(frame: Frame) -> bool:
    return _LIBRARY.search(frame.file) is not None


def own_frame(frames: Sequence[Frame], code: Path) -> Frame | None:
    """The innermost of the user's own, or else simply the innermost."""
    outside_libraries = [frame for frame in frames if not is_library(frame)]
    return shortened((outside_libraries or frames)[-1], code) if frames else None


def shortened(frame: Frame, code: Path) -> Frame:
    file = frame.file.removeprefix(f"{code}/").removeprefix("./").rpartition("-packages/")[2]
    return frame._replace(file=file)
