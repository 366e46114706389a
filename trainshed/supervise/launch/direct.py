"""The launch for every engine but MPI: the plan has all that a rank needs, so it starts at once."""

import math
from collections.abc import Sequence

from ...dispatch.plan import Plan, Worker
from ..events import LaunchEvent


class Direct:
    """Mpi has the same members."""

    public_key = ""
    """For the other hosts to trust."""
    deadline = math.inf
    """By when every worker must have been given its place."""
    why_late = ""

    def begin(
        self, plan: Plan, environment: dict[str, str], leaders_key: str, attempt: int
    ) -> Sequence[Worker]:
        """The workers that are to start now."""
        return plan.workers

    def handle(self, event: LaunchEvent, environment: dict[str, str]) -> Worker | None:
        """A worker that is to start now."""
        return None

    def release(self) -> None:
        """Ends what the launch itself has started for an attempt."""
