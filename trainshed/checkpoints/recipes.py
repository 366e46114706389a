"""What makes a checkpoint this job's own, and how another job's differs."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..contract.checksums import checksum
from .manifests import Checkpoint, Manifest
from .team import Team

TRAINING_DATA = "training data"
VALIDATION_DATA = "validation data"
STARTING_WEIGHTS = "starting weights"
CONFIGURATION = "model settings in config.json"
BATCH = "batch size"
_LIMIT = "limit"


@dataclass(frozen=True)
class Recipe:
    identity: Mapping[str, Any]
    """What must be equal for a checkpoint to load at all, such as the architecture."""
    choices: Mapping[str, Any] = field(default_factory=dict)
    """What else shapes the result: digests of the data and the starting weights, and options."""
    examples_per_replica: int = 1
    replicas: int = 1
    is_past_limit: Callable[[Checkpoint, int], bool] = lambda _checkpoint, _per_step: False
    """Whether it has trained for longer than this job would, at so many examples to a step."""

    @property
    def examples_per_step(self) -> int:
        return self.examples_per_replica * self.replicas

    def of_main(self, team: Team) -> "Recipe":
        """Rank 0's recipe, so that all ranks judge a checkpoint alike."""

        def is_past_limit(checkpoint: Checkpoint, per_step: int) -> bool:
            return team.from_main(self.is_past_limit(checkpoint, per_step))

        own = as_json(self.identity), as_json(self.choices), self.examples_per_replica
        return Recipe(*team.from_main(own), self.replicas, is_past_limit)

    def misfits(self, manifest: Manifest) -> dict[str, str]:
        """Why the checkpoint cannot be loaded: a clause for each key."""
        return _compare(manifest.identity, self.identity)

    def differences(self, checkpoint: Checkpoint, manifest: Manifest) -> dict[str, str]:
        """Why it would not lead to this job's result."""
        found = _compare(manifest.choices or {}, self.choices)
        if not self._has_same_batch(manifest):
            found[BATCH] = (
                f"its {BATCH} is {manifest.examples_per_step} in all, and this job's is "
                f"{self.examples_per_step}"
            )
        if self.is_past_limit(checkpoint, self.step_size_after(manifest)):
            found[_LIMIT] = f"its step, {checkpoint.step}, is past this job's {_LIMIT}"
        return found

    def step_size_after(self, manifest: Manifest) -> int:
        """More or fewer processes share the same steps, so the schedule and the order hold."""
        if manifest.examples_per_step and self._has_same_batch(manifest):
            return manifest.examples_per_step
        return self.examples_per_step

    def _has_same_batch(self, manifest: Manifest) -> bool:
        return (
            manifest.examples_per_replica in (None, self.examples_per_replica)
            or manifest.examples_per_step == self.examples_per_step
        )


def digest(parts: Iterable[object]) -> str:
    """Short enough for a message."""
    return hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()[:16]


def digest_of_files(files: Iterable[Path]) -> str:
    """Of their content alone, in the order of their names."""
    return digest(map(checksum, sorted(files)))


def as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """As a manifest gives them back, with lists for tuples."""
    return dict(json.loads(json.dumps(values)))


def _compare(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, str]:
    """A key that only one side has is no difference: a later version may know more."""
    return {
        key: _describe(key, theirs[key], value)
        for key, value in as_json(ours).items()
        if key in theirs and theirs[key] != value
    }


def _describe(key: str, theirs: Any, ours: Any) -> str:
    if key in (TRAINING_DATA, VALIDATION_DATA, STARTING_WEIGHTS, CONFIGURATION):
        return f"it had other {key}"
    return f"its {key} is {theirs!r:.80}, and this job's is {ours!r:.80}"
