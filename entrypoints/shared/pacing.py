"""What every training loop keeps between its steps: averages, speed and the time to save."""

import time
from collections.abc import Mapping

Window = dict[str, float]
"""Sums since the last logged step, with their number as "steps". Checkpoints hold it as JSON."""


def add_step(window: Window, values: Mapping[str, float]) -> None:
    for name, value in {**values, "steps": 1}.items():
        window[name] = window.get(name, 0) + value


def take_means(window: Window) -> dict[str, float]:
    """Empties the window."""
    steps = window.pop("steps", 0)
    means = {name: total / steps for name, total in window.items()}
    window.clear()
    return means


class Speed:
    """Of the steps alone, without the evaluations and checkpoints between them."""

    def __init__(self) -> None:
        self.amount = self.seconds = 0.0

    def add(self, amount: float, began: float) -> None:
        self.amount += amount
        self.seconds += time.monotonic() - began

    def reported_as(self, name: str) -> dict[str, float]:
        """Nothing, if no step was timed: a resumed window may have only older ones."""
        return {name: self.amount / self.seconds} if self.seconds else {}


class SaveTimer:
    def __init__(self, minutes: float, saved_step: int) -> None:
        """No minutes is no limit."""
        self._seconds = 60 * minutes
        self.note_saved(saved_step)

    @property
    def is_overdue(self) -> bool:
        """On this rank's clock, so the ranks must still vote."""
        return 0 < self._seconds <= time.monotonic() - self._saved_at

    def note_saved(self, step: int) -> None:
        self.saved_step, self._saved_at = step, time.monotonic()
