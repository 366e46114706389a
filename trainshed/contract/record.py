"""What a host tells of its job as data: events as they happen, and the job record at the end.

docs/outcomes.md describes both files. Their readers get them from these types.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1

EventKind = Literal[
    "note", "ready", "started", "exited", "stopping", "restart", "failure", "warning"
]


@dataclass
class Event:
    time: float
    """A Unix time."""
    event: str
    """What happened, in words for people. Programs go by `kind`."""
    kind: str = ""
    """An EventKind, or one that a later version has added."""
    pids: list[int] = field(default_factory=list)
    """The workers that have started, in rank order, or the one process that has exited."""

    def __post_init__(self) -> None:
        if not self.kind:  # Version 0.1.0 stored none, and marked two kinds in the text.
            marks = {"Failure": "failure", "Warning": "warning"}
            self.kind = marks.get(self.event.partition(":")[0], "note")


@dataclass
class FailureEntry:
    attempt: int
    reason: str
    detail: str
    """The whole traceback or crash dump."""


@dataclass
class WorkerEntry:
    rank: int
    status: int | None
    """Its exit code, or minus the signal that killed it."""
    step: int | None
    peak_memory_kib: int


@dataclass
class Record:
    format: int
    host: str
    hosts: list[str]
    plan: dict[str, Any]
    versions: dict[str, str]
    timeline: list[Event]
    restarts: int
    warnings: list[str]
    failures: list[FailureEntry]
    stacks: str
    """Every rank's, from when the job was last found hung. Only the first host has them."""
    network: dict[str, Any] | None
    workers: list[WorkerEntry]
    peak_memory_kib: dict[str, int]
    verdict: dict[str, Any]
