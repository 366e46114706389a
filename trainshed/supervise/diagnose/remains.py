"""How a process ended, as plain data. It is all that diagnosis knows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

STALE_AFTER = 45.0
"""A launcher may take this long to exit after its worker: torchrun gives the others 30 s."""

Kind = Literal["script", "model", "setup", "mpirun", "service"]


class ExitReport(NamedTuple):
    """A Python process's own word that it is failing."""

    pid: int
    exit_code: int
    parent: int
    started: float
    time: float
    rank: int | None
    program: str
    text: str
    """Its traceback or message, if there is one."""


class Output(NamedTuple):
    tail: str
    last_heard: float = 0.0


class Remains(NamedTuple):
    """Secrets are masked in its texts."""

    kind: Kind
    name: str
    status: int
    """The exit code, or minus the signal that killed it."""
    host: str = ""
    pid: int = 0
    time: float = 0.0
    rank: int | None = None
    step: int | None = None
    outputs: Sequence[Output] = ()
    """Its standard error comes first."""
    reports: Sequence[ExitReport] = ()
    """Of its Python processes, oldest first."""
    crash: str = ""
    own_account: str = ""
    """The reason that it gave itself."""
    is_refusal: bool = False
    """Whether that says that the job itself is at fault."""
    code: Path = Path()
    is_built_in: bool = False
    channels: Sequence[str] = ()
    """The names of the job's."""
    was_overdue: bool = False
    awaits_ranks: bool = False
    """Whether some of the host's workers had yet to start."""
    has_oom_kill: bool = False
    full_disks: Sequence[str] = ()
    """Of the folders that the job writes to."""
    is_shared_memory_full: bool = False
