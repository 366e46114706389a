"""What a local run and a SageMaker job both say of themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Status:
    name: str
    state: str
    """InProgress, Stopping, Completed, Failed or Stopped."""
    exit_code: int | None
    """None until the job has ended."""
    hosts: int
    phase: str = ""
    """SageMaker's secondary status, such as Downloading or MaxRuntimeExceeded."""
    reason: str = ""
    training_seconds: int | None = None
    billable_seconds: int | None = None
    """For each host."""
    model: str | None = None
    """The path or S3 URI of model.tar.gz."""
    metrics: Mapping[str, float] = field(default_factory=dict)


class LogLine(NamedTuple):
    host: str
    text: str
