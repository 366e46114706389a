"""What passes between `train` and a built-in model, besides arguments and SM_* variables."""

import signal
from pathlib import Path
from typing import NamedTuple

CHECKPOINTS_VARIABLE = "SM_CHECKPOINT_DIR"
MISMATCH_VARIABLE = "SM_ON_CHECKPOINT_MISMATCH"
TENSORBOARD_VARIABLE = "SM_TENSORBOARD_DIR"
WORKSPACE_VARIABLE = "SM_WORKSPACE_DIR"
START_TIMEOUT_VARIABLE = "SM_START_TIMEOUT"

ABORT_SIGNAL = signal.SIGUSR1
"""SIGTERM asks a model to save. This one it never handles, so it ends even inside a collective."""


class Workspace(NamedTuple):
    """A temporary folder for one host's workers, which `train` removes after them."""

    folder: Path

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    def step_file(self, rank: int) -> Path:
        """Holds the number of the last step that the rank finished."""
        return self.folder / f"rank-{rank}.step"

    def failure_file(self, rank: int) -> Path:
        """Holds the rank's own account of why it failed."""
        return self.folder / f"rank-{rank}.failure"

    def refusal_file(self, rank: int) -> Path:
        """The same, where the job itself is at fault and a restart would not help."""
        return self.folder / f"rank-{rank}.refusal"

    def warnings_file(self, rank: int) -> Path:
        """Holds the rank's warnings for the job record, one to a line. It is only appended to."""
        return self.folder / f"rank-{rank}.warnings"

    def times_file(self, rank: int) -> Path:
        """Holds the seconds that the rank has spent on each activity, as a JSON object."""
        return self.folder / f"rank-{rank}.times"
