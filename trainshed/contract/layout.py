"""Where things are under /opt/ml."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

DEFAULT_ROOT = Path("/opt/ml")
ROOT_VARIABLE = "SAGEMAKER_BASE_DIR"


@dataclass(frozen=True)
class Layout:
    root: Path = DEFAULT_ROOT

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Layout":
        return cls(Path(os.path.abspath(environment.get(ROOT_VARIABLE) or DEFAULT_ROOT)))

    @property
    def input(self) -> Path:
        return self.root / "input"

    @property
    def config(self) -> Path:
        return self.input / "config"

    @property
    def hyperparameters(self) -> Path:
        return self.config / "hyperparameters.json"

    @property
    def input_data_config(self) -> Path:
        return self.config / "inputdataconfig.json"

    @property
    def resource_config(self) -> Path:
        return self.config / "resourceconfig.json"

    @property
    def checkpoint_config(self) -> Path:
        return self.config / "checkpointconfig.json"

    @property
    def data(self) -> Path:
        return self.input / "data"

    @property
    def drivers(self) -> Path:
        """The channel that SDK v3 adds."""
        return self.data / "sm_drivers"

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def output(self) -> Path:
        return self.root / "output"

    @property
    def output_data(self) -> Path:
        return self.output / "data"

    @property
    def intermediate(self) -> Path:
        return self.output / "intermediate"

    @property
    def tensorboard(self) -> Path:
        """Exists when the request has a TensorBoardOutputConfig with the default path."""
        return self.output / "tensorboard"

    @property
    def failure(self) -> Path:
        return self.output / "failure"

    @property
    def success(self) -> Path:
        return self.output / "success"

    @property
    def reserve(self) -> Path:
        return self.output / ".reserve"

    @property
    def events(self) -> Path:
        """For whoever follows the job. It is outside output/data, so SageMaker uploads none."""
        return self.output / "events.jsonl"

    def record(self, host: str) -> Path:
        return self.output_data / "trainshed" / f"{host}.json"
