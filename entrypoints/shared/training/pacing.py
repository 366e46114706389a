"""When a loop logs, evaluates and saves, and where its time goes."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

Activity = Literal["starting", "data", "computing", "waiting", "evaluating", "saving", "other"]
_REPORT_BYTES = 512


class Due(NamedTuple):
    log: bool
    evaluate: bool
    save: bool


@dataclass(frozen=True)
class Schedule:
    """In steps, but for the minutes. An interval of 0 is never."""

    last: float
    """Infinite, if it is not known."""
    log: int = 0
    evaluate: int = 0
    save: int = 0
    save_minutes: float = 0
    evaluates_at_end: bool = False
    """Before the model is written, so that the last weights can be the best."""
    saves_at_end: bool = True
    saves_on_stop: bool = True

    def due(self, step: int) -> Due:
        intervals = (self.log, self.evaluate, self.save)
        return Due(*(step > 0 and each > 0 and step % each == 0 for each in intervals))


class Clock:
    """Divides a rank's time among activities, and keeps the sums in a file for `train`."""

    def __init__(self, file: Path) -> None:
        self.seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self.flops = 0.0
        """Of this rank's steps, where the model counts them."""
        self._activity: Activity = "starting"
        self._began, self._since = time.time(), time.monotonic()
        self._file = os.open(file, os.O_WRONLY | os.O_CREAT, 0o644)
        self.report()

    def turn_to(self, activity: Activity) -> None:
        now = time.monotonic()
        self.seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now

    @contextlib.contextmanager
    def spending(self, activity: Activity) -> Iterator[None]:
        """Of nested ones, the innermost counts. So the parts add up to the whole."""
        outer = self._activity
        self.turn_to(activity)
        try:
            yield
        finally:
            self.turn_to(outer)

    def report(self) -> None:
        """In place and at one length, so that it needs no more room on a full disk."""
        self.turn_to(self._activity)
        seconds = {name: round(each, 4) for name, each in self.seconds.items()}
        text = json.dumps({"began": self._began, "flops": self.flops} | seconds)
        with contextlib.suppress(OSError):
            os.pwrite(self._file, text.encode().ljust(_REPORT_BYTES), 0)

    def close(self) -> None:
        self.report()
        os.close(self._file)


@dataclass
class Pace:
    """Of steps alone, without the evaluations and checkpoints between them."""

    steps: int = 0
    samples: float = 0
    tokens: float = 0
    seconds: float = 0
    data_seconds: float = 0

    def add(self, samples: float, tokens: float, seconds: float, data_seconds: float) -> None:
        self.steps += 1
        self.samples += samples
        self.tokens += tokens
        self.seconds += seconds
        self.data_seconds += data_seconds

    def rates(self) -> dict[str, float]:
        """Nothing, if no step was timed: a resumed window may have only older ones."""
        if not self.seconds:
            return {}
        return {
            "samples_per_second": self.samples / self.seconds,
            "tokens_per_second": self.tokens / self.seconds,
            "input_wait_percent": 100 * self.data_seconds / self.seconds,
        }
