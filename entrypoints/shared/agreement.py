"""What the ranks settle among themselves, whichever engine carries it."""

from trainshed.checkpoints.team import Team
from trainshed.contract.errors import JobError

from .run import Run, Stopped


class Agreement(Team):
    """Every rank must make the same calls, in the same order."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.rank, run.local_rank)
        self._run = run

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank raised it."""
        return [any(column) for column in zip(*self.gather(flags), strict=True)]

    def stop_if_asked(self) -> None:
        if self.any(self._run.stop_requested)[0]:
            raise Stopped

    def require_same(self, value: object, what: str) -> None:
        values = self.gather(value)
        for rank in (rank for rank, other in enumerate(values) if other != values[0]):
            raise JobError(f"Rank {rank} has other {what} than rank 0.")

    def _require_equal_digests(self, digest: str, part: int = 0) -> None:
        """Ranks that drift apart raise no error by themselves; they only train a worse model.

        Only ranks that have the same `part` of the model are compared.
        """
        firsts: dict[int, tuple[int, str]] = {}
        for rank, (its_part, its_digest) in enumerate(self.gather((part, digest))):
            first, expected = firsts.setdefault(its_part, (rank, its_digest))
            if its_digest != expected:
                raise JobError(f"Rank {rank} ended with other weights than rank {first}.")
        scope = " for their stage" * (len(firsts) > 1)
        self._run.say(f"All {self._run.world_size} ranks hold equal weights{scope}.")
