"""What a model gives the loop."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .checkpoints import Saves
from .pacing import Due, Schedule
from .position import Goal, Position


class Votes(NamedTuple):
    """A signal or a timer reaches each rank at its own moment, so any rank's vote decides."""

    stop: bool
    save: bool


class Outcome(NamedTuple):
    """Of one step, over all ranks."""

    values: Mapping[str, float]
    """They are logged as means. "loss" and "grad_norm" must be finite."""
    samples: float = 0
    tokens: float = 0
    votes: Votes | None = None
    """The tally, if the votes went with the step's own messages. Otherwise the loop takes it."""
    is_counted: bool = True
    """If not, the next step has the same number."""
    flops: float = 0
    """Of this rank alone."""


class Evaluation(NamedTuple):
    values: Mapping[str, float]
    """By the names that they have in the log."""
    score: float | None = None
    """What the goal judges."""


class Trainable(ABC):
    """Every rank calls every method, in the same order."""

    schedule: Schedule
    position: Position
    goal: Goal | None = None

    @abstractmethod
    def next_batches(self, step: int) -> Any:
        """This rank's, for `take_step`."""

    @abstractmethod
    def take_step(self, batches: Any, step: int, votes: Votes) -> Outcome: ...

    @abstractmethod
    def figures(self, means: dict[str, float]) -> dict[str, float]:
        """A line for the log, given the means of the steps' values since the last one."""

    @abstractmethod
    def evaluate(self) -> Evaluation:
        """It may raise Stopped. The job that resumes then evaluates this step."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Adds this rank's files, if any. The position is written afterwards."""

    @abstractmethod
    def load(self, saves: Saves) -> None:
        """The position is already loaded."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes the finished model, with the best weights if any were kept."""

    @abstractmethod
    def require_equal_weights(self) -> None: ...

    def due(self, step: int) -> Due:
        return self.schedule.due(step)

    def ending(self, step: int) -> str | None:
        """Why no step follows this one."""
        return "that is the last" if step >= self.schedule.last else None

    def finish_step(self, score: float | None) -> None:  # noqa: B027
        """Between a step's evaluation and its save. On resuming, it is called again."""

    def keep_as_best(self) -> None:
        raise NotImplementedError("A model that has a goal must keep its best weights.")
