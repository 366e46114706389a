"""What a host tells of its job as data: events as they happen, and the job record at the end.

Their readers get them from these types, and docs/record.md gets its tables from the docstrings.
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
    """What happened, in words for people."""
    kind: str = ""
    """What happened, for programs. A later version may add kinds."""
    pids: list[int] = field(default_factory=list)
    """The workers that have started, in rank order, or the one process that has exited."""

    def __post_init__(self) -> None:
        if not self.kind:  # Version 0.1.0 stored none, and marked two kinds in the text.
            marks = {"Failure": "failure", "Warning": "warning"}
            self.kind = marks.get(self.event.partition(":")[0], "note")


@dataclass
class FailureEntry:
    attempt: int
    """Which try of the job it was. Each restart begins another."""
    reason: str
    """As in the failure file."""
    detail: str
    """The whole traceback or crash dump."""


@dataclass
class WorkerEntry:
    rank: int
    """Its rank in the job."""
    status: int | None
    """Its exit code, or minus the signal that killed it."""
    step: int | None
    """A built-in model's last step."""
    peak_memory_kib: int
    """Its largest use of the host's memory."""


@dataclass(eq=False, repr=False)  # Each method that it makes slows every job's start.
class FindingEntry:
    time: float
    """A Unix time."""
    kind: str
    """Such as `slow_rank`. See docs/goodput.md#findings."""
    text: str
    """The evidence, and what to do."""
    host: str
    """The host that it names, if any."""
    ranks: list[int]
    """The ranks that it names, if any."""
    function: str
    """The function that it names, if any."""


@dataclass(eq=False, repr=False)
class Account:
    seconds: float
    """From the start of `train` to the verdict."""
    parts: dict[str, float]
    """The seconds of each part, which add up to `seconds`. See docs/goodput.md#the-account."""
    is_exact: bool
    """Whether the ranks timed themselves. Otherwise they were sampled."""
    mfu: float | None
    """The share of the GPU's peak that the steps used, from 0 to 1, where it is known."""


@dataclass(eq=False, repr=False)
class Record:
    format: int
    """The version of this format, which is 1."""
    host: str
    """This host's name."""
    hosts: list[str]
    """All hosts, in rank order."""
    plan: dict[str, Any]
    """The `program`, `engine`, `command`, `world_size`, this host's `ranks`, and `notes`."""
    versions: dict[str, str]
    """Of trainshed, Python and the frameworks."""
    timeline: list[Event]
    """This host's events. Of more than 5,000, the first and the last 2,500."""
    restarts: int
    """How often the ranks were started again."""
    warnings: list[str]
    """Their texts."""
    failures: list[FailureEntry]
    """This host's last 64."""
    stacks: str
    """Every rank's, from when the job was last found hung. Only the first host has them."""
    network: dict[str, Any] | None
    """On several hosts with GPUs: NCCL's networks, the number of EFA devices, and what their
    counters gained."""
    workers: list[WorkerEntry]
    """How each of this host's ranks ended."""
    peak_memory_kib: dict[str, int]
    """Of the `dispatcher`, which is `train`, and of the `largest_worker`."""
    verdict: dict[str, Any]
    """The job's `outcome`, `exit_code` and `reason`."""
    # Version 0.1.0 stored none of what follows.
    account: Account | None = None
    """Where this host's time went."""
    findings: list[FindingEntry] = field(default_factory=list)
    """What slowed the whole job. A healthy job has none."""
    usage: dict[str, list[float | None]] = field(default_factory=dict)
    """Columns of up to 240 readings: `time`, `cpu_cores`, `memory_gib`, `disk_gib`, and with GPUs
    `gpu_percent`, `gpu_memory_gib` of the fullest, `gpu_watts` and `gpu_mhz`."""
    profile: dict[str, float] = field(default_factory=dict)
    """The seconds of this host's ranks in up to 250 stacks, whose frames are joined by
    semicolons."""
