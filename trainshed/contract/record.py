"""What a host tells of its job as data: events as they happen, and the job record at the end.

docs/outcomes.md describes both files. Their readers get them from these types.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1

PARTS = {
    "hosts": "waiting for hosts",
    "installing": "fetching and installing",
    "starting": "start-up",
    "computing": "computing",
    "data": "waiting for data",
    "ranks": "waiting for other ranks",
    "saving": "saving",
    "repeated": "repeated after a restart",
    "unknown": "unknown",
}
"""Of a host's time, with their names for people."""

EventKind = Literal[
    "note", "ready", "started", "exited", "stopping", "restart", "failure", "warning", "finding"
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


@dataclass(eq=False, repr=False)  # Each method that it makes slows every job's start.
class FindingEntry:
    time: float
    kind: str
    text: str
    """The evidence, and what to do."""
    host: str
    ranks: list[int]
    function: str
    """Each of these three is empty where it does not apply."""


@dataclass(eq=False, repr=False)
class Account:
    seconds: float
    parts: dict[str, float]
    """Seconds under each key of PARTS. They add up to `seconds`."""
    is_exact: bool
    """Whether the ranks timed themselves. Otherwise they were sampled."""
    mfu: float | None


@dataclass(eq=False, repr=False)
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
    # Version 0.1.0 stored none of what follows.
    account: Account | None = None
    findings: list[FindingEntry] = field(default_factory=list)
    usage: dict[str, list[float | None]] = field(default_factory=dict)
    """Columns of readings, one of which is `time`."""
    profile: dict[str, float] = field(default_factory=dict)
    """The seconds in each stack, summed over this host's ranks."""
