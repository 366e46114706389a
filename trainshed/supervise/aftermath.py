"""A script's worker that has exited without failing may have left work or trouble behind."""

import math
import time

from .diagnose.failure import Failure, clip, failure_at, name_ranks
from .journal import Journal
from .machine_signs import count_oom_kills
from .process.child import Process
from .workers import Workers

_QUIET_WAIT = 1.0
"""Most leftovers end at once, and are not worth a line in the log."""
_ENGINES_THAT_JOIN = ("torch", "mpi", "mirrored")


class Aftermath:
    """Diagnosis is imported only where there is trouble, since a clean job must end quickly."""

    def __init__(self, workers: Workers, process: Process, journal: Journal) -> None:
        assert process.descendants and process.rank is not None
        self.process = process
        self._workers = workers
        self._journal = journal
        self._descendants = process.descendants
        self._evidence = workers.observer.evidence(process.rank)
        self._has_told_of_wait = False

    def background_failure(self) -> tuple[Failure, str] | None:
        """What a script has left at work is part of its job."""
        workers, process, background = self._workers, self.process, self._descendants.background
        if not background:
            return None
        for pid, command in background.working.items():
            if status := workers.children.orphan_statuses.pop(pid, 0):
                from .diagnose.explain import diagnose

                return diagnose(workers, process, status, command)
        waited = time.monotonic() - background.began
        if not background.awaited or waited < _QUIET_WAIT:
            return None
        commands = clip(", ".join(f"`{each}`" for each in background.awaited.values()), 300)
        if not self._has_told_of_wait:
            self._has_told_of_wait = True
            self._journal.tell(f"{process.name} has exited. Waiting for what it left: {commands}.")
        if waited < workers.job.settings.background_timeout:
            return None
        problem = (
            f"{process.name} exited, but left {commands} running for longer than "
            "trainshed_background_timeout.\nMake the script wait for it, or end it."
        )
        return failure_at(f"{workers.job.cluster.current_host}, {process.title}", problem), ""

    def warn_after_success(self) -> None:
        process, background = self.process, self._descendants.background
        has_traceback = "Traceback" in process.relays[0].tail
        if has_traceback or self._evidence.endings() or self._evidence.crash(within=math.inf):
            from .diagnose.explain import unreported_failures

            for failure in unreported_failures(self._workers, process):
                self._journal.warn(
                    f"{process.name} exited with 0 on {process.title}, although {failure}"
                )
        for command in background.idle if background else []:
            self._journal.warn(
                f"{process.name} left `{clip(command, 200)}` running. It seems idle, so the job "
                "does not wait for it. If it has work to finish, make the script wait for it."
            )

    def warn_after_stop(self, stopped_at: float) -> None:
        """`stopped_at` is a Unix time."""
        from .diagnose.causes import is_echo
        from .diagnose.explain import unreported_failures

        who = self.process.title.capitalize()
        for failure in unreported_failures(self._workers, self.process, since=stopped_at):
            # A handler may turn the signal into a KeyboardInterrupt.
            if "KeyboardInterrupt" not in failure and not is_echo(failure):
                self._journal.warn(f"{who} may not have saved. During the stop, {failure}")


def warn_of_host(workers: Workers, journal: Journal) -> None:
    """For a host on which every worker has succeeded."""
    plan, distribution = workers.plan, workers.plan.program.distribution
    if plan.program.is_built_in or not plan.trains:
        return
    if count_oom_kills() > workers.oom_kills_before:
        journal.warn("The kernel killed a process for lack of memory, but the script went on.")
    must_join = distribution.engine in _ENGINES_THAT_JOIN and not distribution.has_coordinator
    if plan.world_size == 1 or not must_join:
        return
    alone = []
    for process in workers.children.all:
        rank = process.rank
        if rank is not None and workers.observer.evidence(rank).stayed_alone(process.pid):
            alone.append(rank)
    if alone:
        journal.warn(
            f"{name_ranks(alone)} of {plan.world_size} never joined the other ranks, through "
            "torch.distributed, MPI, Horovod or a TensorFlow strategy. So each process worked "
            "alone, and any model is not the result of distributed training."
        )
