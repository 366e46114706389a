"""Adds up a host's samples by stack, in bounded memory, for the report's flame graph."""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..diagnose.tracebacks import Frame
from .activities import Activity, is_own, short_name

_MOST_STACKS = 1500
_MOST_STORED_STACKS = 250
_MOST_FRAMES = 24
_PLUMBING = re.compile(
    r"^<frozen |/trainshed/launchers/|/runpy\.py|/contextlib\.py|/nn/modules/module\.py"
    r"|/c10d_logger\.py|/utils/_contextlib\.py|/traceback_utils\.py"
)


class Profile:
    def __init__(self, code: Path) -> None:
        self._code = str(code)
        self._seconds: dict[tuple[str, ...], float] = defaultdict(float)

    def add(self, activity: Activity, stack: Sequence[Frame], seconds: float) -> None:
        if activity is Activity.DELEGATING:
            return
        frames = [frame for frame in stack if not _PLUMBING.search(frame.file)]
        if activity is Activity.STARTING:  # Which library was loading is enough.
            own = [index for index, frame in enumerate(frames) if is_own(frame)]
            frames = frames[: max(own, default=0) + 2]
        names = [
            sys.intern(f"{frame.function[:80]} ({short_name(frame.file, self._code)})")
            for frame in frames[:_MOST_FRAMES]
        ]
        self._seconds[(activity.value, *names)] += seconds
        if len(self._seconds) > _MOST_STACKS:
            self._seconds = _pruned(self._seconds, _MOST_STACKS // 2)

    def folded(self) -> dict[str, float]:
        """The usual form: frames joined by semicolons, outermost first, after the activity."""
        stacks = _pruned(self._seconds, _MOST_STORED_STACKS)
        return {
            ";".join(name.replace(";", ",") for name in stack): round(seconds, 2)
            for stack, seconds in sorted(stacks.items())
        }


def _pruned(stacks: dict[tuple[str, ...], float], most: int) -> dict[tuple[str, ...], float]:
    """The lightest stacks give their time to their callers, so none of it is lost."""
    kept = defaultdict(float, stacks)
    while len(kept) > most:
        deep = [stack for stack in kept if len(stack) > 1]
        for stack in sorted(deep, key=kept.__getitem__)[: len(kept) - most]:
            seconds = kept.pop(stack)
            kept[stack[:-1]] += seconds
    return kept
