"""A script's worker that has exited without failing may have left work or trouble behind."""

import math
import time
from collections.abc import Sequence

from .diagnose.failure import Failure, clip, failure_at, name_ranks
from .journal import Journal
from .process.worker import ScriptWorker, WorkerProcess
from .workers import Workers

_QUIET_WAIT = 1.0
"""Most leftovers end at once, and are not worth a line in the log."""
_ENGINES_THAT_JOIN = ("torch", "mpi", "mirrored")


class Aftermath:
    """Diagnosis is imported only where there is trouble, since a clean job must end quickly."""

    def __init__(self, workers: Workers, worker: ScriptWorker, journal: Journal) -> None:
        self.worker = worker
        self._workers = workers
        self._journal = journal
        self._has_told_of_wait = False

    def background_failure(self) -> tuple[Failure, str] | None:
        """What a script has left at work is part of its job."""
        workers, worker, background = self._workers, self.worker, self.worker.background
        if not background:
            return None
        if background.failed:
            from .diagnose.explain import diagnose

            command, status = background.failed.pop(0)
            name = f"`{clip(command, 200)}`, left in the background,"
            return diagnose(workers.remains(worker, status)._replace(name=name))
        waited = time.monotonic() - background.began
        if not background.awaited or waited < _QUIET_WAIT:
            return None
        commands = clip(", ".join(f"`{each}`" for each in background.awaited.values()), 300)
        if not self._has_told_of_wait:
            self._has_told_of_wait = True
            self._journal.tell(f"{worker.name} has exited. Waiting for what it left: {commands}.")
        if waited < workers.job.settings.background_timeout:
            return None
        problem = (
            f"{worker.name} exited, but left {commands} running for longer than "
            "trainshed_background_timeout.\nMake the script wait for it, or end it."
        )
        return failure_at(f"{workers.job.cluster.current_host}, {worker.title}", problem), ""

    def warn_after_success(self) -> None:
        worker, files = self.worker, self.worker.files
        has_traceback = "Traceback" in worker.relays[0].tail
        if has_traceback or files.exit_reports() or files.crash(within=math.inf):
            for failure in self._unreported_failures(since=0):
                self._journal.warn(
                    f"{worker.name} exited with 0 on {worker.title}, although {failure}"
                )
        for command in worker.background.idle if worker.background else []:
            self._journal.warn(
                f"{worker.name} left `{clip(command, 200)}` running. It seems idle, so the job "
                "does not wait for it. If it has work to finish, make the script wait for it."
            )

    def warn_after_stop(self, stopped_at: float) -> None:
        """`stopped_at` is a Unix time."""
        from .diagnose.causes import is_echo

        who = self.worker.title.capitalize()
        for failure in self._unreported_failures(since=stopped_at):
            # A handler may turn the signal into a KeyboardInterrupt.
            if "KeyboardInterrupt" not in failure and not is_echo(failure):
                self._journal.warn(f"{who} may not have saved. During the stop, {failure}")

    def _unreported_failures(self, since: float) -> list[str]:
        from .diagnose.explain import unreported_failures

        remains = self._workers.remains(self.worker, status=0)
        crash = self.worker.files.crash(within=time.time() - since)
        return unreported_failures(remains._replace(crash=crash), since)


def warn_of_host(workers: Workers, started: Sequence[WorkerProcess], journal: Journal) -> None:
    """For a host on which every worker has succeeded."""
    plan, distribution = workers.plan, workers.plan.program.distribution
    if not workers.job.script or not plan.trains:
        return
    if workers.has_oom_kill:
        journal.warn("The kernel killed a process for lack of memory, but the script went on.")
    must_join = distribution.engine in _ENGINES_THAT_JOIN and not distribution.has_coordinator
    if plan.world_size == 1 or not must_join:
        return
    if alone := [worker.rank for worker in started if worker.files.stayed_alone(worker.pid)]:
        journal.warn(
            f"{name_ranks(alone)} of {plan.world_size} never joined the other ranks, through "
            "torch.distributed, MPI, Horovod or a TensorFlow strategy. So each process worked "
            "alone, and any model is not the result of distributed training."
        )
