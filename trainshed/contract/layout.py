"""Where things are under /opt/ml."""

import os
from collections.abc import Mapping
from pathlib import Path

DEFAULT_ROOT = Path("/opt/ml")
ROOT_VARIABLE = "SAGEMAKER_BASE_DIR"


class Layout:
    def __init__(self, root: Path = DEFAULT_ROOT) -> None:
        self.root = root
        self.input = root / "input"
        self.config = self.input / "config"
        self.hyperparameters = self.config / "hyperparameters.json"
        self.input_data_config = self.config / "inputdataconfig.json"
        self.resource_config = self.config / "resourceconfig.json"
        self.checkpoint_config = self.config / "checkpointconfig.json"
        self.data = self.input / "data"
        self.drivers = self.data / "sm_drivers"
        """The channel that SDK v3 adds."""
        self.code = root / "code"
        self.model = root / "model"
        self.checkpoints = root / "checkpoints"
        self.output = root / "output"
        self.output_data = self.output / "data"
        self.intermediate = self.output / "intermediate"
        self.tensorboard = self.output / "tensorboard"
        """Exists when the request has a TensorBoardOutputConfig with the default path."""
        self.failure = self.output / "failure"
        self.success = self.output / "success"
        self.reserve = self.output / ".reserve"
        self.events = self.output / "events.jsonl"
        """For whoever follows the job. It is outside output/data, so SageMaker uploads none."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Layout":
        return cls(Path(os.path.abspath(environment.get(ROOT_VARIABLE) or DEFAULT_ROOT)))

    def record(self, host: str) -> Path:
        return self.output_data / "trainshed" / f"{host}.json"
