"""How far a run has come. A checkpoint holds this beside the model's own files."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field

POSITION = "position.json"
_FORMAT_1_NAMES = {
    "validated_step": "evaluated_step",
    "validations_without_gain": "evaluations_without_gain",
}


@dataclass(frozen=True)
class Goal:
    """Which score is the best, and how long to wait for a better one."""

    greater_is_better: bool
    patience: int = 0
    """So many evaluations without a gain end the training. With 0, none do."""
    threshold: float = 0
    """A gain must be more than this, to renew the patience."""
    later_wins_ties: bool = False
    judged_by: Collection[str] = ()
    """Keys of the recipe. If a job resumes with another value for one, scores do not compare."""


@dataclass
class Position:
    """A model may add fields, in a subclass."""

    step: int = 0
    evaluated_step: int = -1
    loss_scale: float = 1.0
    window: dict[str, float] = field(default_factory=dict)
    """Sums since the last logged step, with their number as "steps"."""
    best_score: float | None = None
    best_step: int = 0
    evaluations_without_gain: int = 0

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def load(self, content: bytes) -> None:
        for key, value in json.loads(content).items():
            name = _FORMAT_1_NAMES.get(key, key)
            if name in vars(self):
                setattr(self, name, value)

    def add_to_window(self, values: Mapping[str, float]) -> None:
        for name, value in {**values, "steps": 1}.items():
            self.window[name] = self.window.get(name, 0) + value

    def take_means(self) -> dict[str, float]:
        """Empties the window."""
        sums, self.window = self.window, {}
        steps = sums.pop("steps")
        return {name: total / steps for name, total in sums.items()}

    def note_score(self, score: float, goal: Goal) -> bool:
        """Returns whether this step's weights are now the best."""
        if not math.isfinite(score):
            gain = -math.inf
        elif self.best_score is None:
            gain = math.inf
        else:
            gain = score - self.best_score if goal.greater_is_better else self.best_score - score
        if gain > goal.threshold:
            self.evaluations_without_gain = 0
        else:
            self.evaluations_without_gain += 1
        is_best = gain > 0 or (gain == 0 and goal.later_wins_ties)
        if is_best:
            self.best_score, self.best_step = score, self.step
        return is_best
