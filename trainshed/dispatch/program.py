"""What one worker runs, and how many of them a host needs."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..contract.team import Team
from .declaration import MemoryEstimate
from .distribution import Distribution


class Program(NamedTuple):
    name: str
    is_built_in: bool
    distribution: Distribution
    team: Team
    processes: int
    """On each host of the team."""
    python: str
    command: tuple[str, ...]
    folder: Path
    variables: Mapping[str, str]
    notes: tuple[str, ...]
    awaits_imports: bool = False
    """Whether `python` is a guess until the code is there."""
    estimate_memory: Callable[[Mapping[str, Path]], MemoryEstimate | None] | None = None
    """Given the channels that are at hand."""
