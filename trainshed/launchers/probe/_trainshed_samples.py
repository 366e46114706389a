"""Notes where the main thread is, about 20 times a second. supervise/monitor/samples.py reads it.

This runs in the probe's thread, which holds the GIL for some tens of microseconds each time.
"""

import gc
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")
    Frame = tuple[int, str, str]

_MEAN_PAUSE = 0.05
_FIRST_BATCH, _BATCH = 0.5, 2.0
"""Seconds. A data loader's worker may live only briefly, and leaves without its exit hooks."""
_MOST_FRAMES = 200


def without_collecting(work: "Callable[[], T]") -> "T":
    """A collection would run the program's finalizers in our thread.

    Python 3.11 can also deadlock or crash if it collects while it makes another thread's frames.
    """
    if not gc.isenabled():
        return work()
    gc.disable()
    try:
        return work()
    finally:
        gc.enable()


def pause() -> float:
    """Uneven, so that the samples cannot keep time with the program's steps."""
    return _MEAN_PAUSE * (0.5 + time.monotonic_ns() % 997 / 997)


class Recorder:
    def __init__(self, main_thread: int) -> None:
        self._main_thread = main_thread
        self._sampled_at = time.monotonic()
        self._due_at = self._sampled_at + _FIRST_BATCH
        self._frames: dict[Frame, int] = {}
        self._samples: list[str] = []
        self.batches = 0

    @property
    def is_due(self) -> bool:
        return self._sampled_at >= self._due_at

    def sample(self) -> None:
        """It stands for all the time since the last, so a call that kept the GIL counts in full."""
        stack = without_collecting(self._stack)
        before, self._sampled_at = self._sampled_at, time.monotonic()
        self._samples.append(f"{self._sampled_at - before:.4f} {stack}")

    def take_batch(self, heading: str) -> str:
        """Three paragraphs: the heading and the time, the samples, and the frames they number."""
        frames = [
            f"{line}\t{function}\t{file}".replace("\n", " ")
            for line, function, file in self._frames
        ]
        paragraphs = [[f"{heading}\t{time.time()}"], self._samples, frames]
        self._frames, self._samples = {}, []
        self._due_at = self._sampled_at + _BATCH
        self.batches += 1
        return "\n\n".join(map("\n".join, paragraphs))

    def _stack(self) -> str:
        """Innermost first. No frame is kept, since it would keep its tensors alive."""
        known, numbers = self._frames, list[int]()
        frame = sys._current_frames().get(self._main_thread)
        while frame and len(numbers) < _MOST_FRAMES:
            code = frame.f_code
            place = frame.f_lineno or 0, code.co_name, code.co_filename
            numbers.append(known.setdefault(place, len(known)))
            frame = frame.f_back
        return str(numbers)
