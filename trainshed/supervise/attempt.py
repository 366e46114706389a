"""One try at this host's share of the job: what its processes' ends mean, and when it is over."""

import signal
import time
from collections.abc import Callable
from dataclasses import asdict

from ..contract.verdict import STOPPED, has_model
from .aftermath import Aftermath, warn_of_host
from .diagnose.failure import Failure, Failures, failure_at
from .events import Sampled
from .journal import Journal
from .monitor.hangs import group_stacks
from .process.child import Process, Role
from .process.tree import send
from .workers import Workers


class Attempt:
    def __init__(
        self, workers: Workers | None, journal: Journal, report: Callable[..., None]
    ) -> None:
        """There are no workers if the job was refused here. `report` sends to the leader."""
        self.failures = Failures()
        self.is_stopping = False
        self._workers = workers
        self._journal = journal
        self._report = report
        self._is_started = self._is_aborting = self._is_finished = False
        self._failing: dict[Process, int] = {}
        """Workers that are on their way out, with the exit codes that they announced."""
        self._aftermaths: list[Aftermath] = []
        self._stopped_at = 0.0
        self._progress: object = None

    @property
    def is_ending(self) -> bool:
        return self.is_stopping or self._is_aborting

    @property
    def is_busy(self) -> bool:
        workers = self._workers
        return bool(
            workers and (workers.awaited or workers.children.running(Role.SETUP, Role.WORKER))
        )

    def start(self, port: int, key: str) -> None:
        if self._workers and not self.is_ending:
            self._is_started = True
            plan = self._workers.plan
            self._journal.tell(f"Starting {plan.program.name}: {plan.shape}.")
            self._workers.start(port, key)

    def stop(self, why: str) -> None:
        if not self.is_ending:
            self.is_stopping, self._stopped_at = True, time.time()
            if self._workers:
                grace = self._workers.job.settings.stop_grace
                self._journal.tell(
                    f"{why}. The workers have {grace:g} s to save and exit.", "stopping"
                )
                self._workers.ask_to_stop()

    def abort(self) -> None:
        if self._is_aborting:
            return
        was_ending, self._is_aborting = self.is_ending, True
        if workers := self._workers:
            for process in [] if was_ending else workers.children.running(Role.WORKER):
                self._take_last_look(workers, process)
            workers.abort(spared=list(self._failing))

    def fail(self, failure: Failure, detail: str = "") -> None:
        self.failures.add(failure)
        self._report("failed", **asdict(failure))
        headline = failure.reason.splitlines()[0]
        if self._journal.add_failure(failure, detail):
            if not self.is_stopping:
                self._journal.tell(f"Failure: {headline}", "failure")
            elif not failure.is_echo:
                self._journal.warn(f"A failure during the stop: {headline}")
        if not failure.is_echo:  # After an echo, the leader waits a moment for the cause.
            self.abort()

    def check_children(self) -> None:
        if not (workers := self._workers):
            return
        for process in workers.children.reap():
            self._journal.remember(
                f"{process.title.capitalize()} ended with {process.status}.",
                "exited",
                [process.pid],
            )
            self._journal.keep_warnings(workers.observer.warnings(process))
            self._judge(workers, process)
        for aftermath in list(self._aftermaths):
            self._follow(aftermath)
        if not self.is_stopping and not workers.is_released:
            for process in workers.children.running(Role.WORKER):
                self._check_announcement(workers, process)

    def free_launchers(self) -> None:
        """A trainer that has failed but cannot exit would keep its launcher waiting for ever."""
        if not (workers := self._workers) or self.is_ending:
            return
        grace = workers.job.settings.failure_grace
        for process in workers.children.running(Role.WORKER):
            if not process.descendants:
                continue
            for pid in process.descendants.stuck_after_failing(grace):
                self._journal.tell(f"Process {pid} has failed, and does not exit. Killing it.")
                send(pid, signal.SIGKILL)

    def check_progress(self) -> None:
        if self._workers and self._workers.plan.trains and self._is_started:
            before, self._progress = self._progress, self._workers.observer.progress()
            if before != self._progress:
                self._report("moved")

    def sampled(self, event: Sampled) -> None:
        self.check_progress()
        self._report("sampled", has_moved=event.has_moved, stacks=group_stacks(event.stacks))

    def review(self) -> None:
        workers = self._workers
        if workers and workers.children.is_look_due:
            self.check_children()
        if workers and workers.transport:
            workers.transport.check(workers.children.all, self._journal)
        if workers and time.monotonic() >= workers.launch_deadline:
            problem = (
                "mpirun did not start this host's ranks in time.\nCheck that the security group "
                "lets the job's hosts reach each other on all ports."
            )
            self.fail(failure_at(workers.job.cluster.current_host, problem))
        for process in workers.children.kill_overdue() if workers else []:
            if self.is_stopping and process.role is Role.WORKER:
                self._journal.warn(
                    f"Its time is up. Killing {process.title}, which may not have saved."
                )
            else:
                self._journal.tell(f"Its time is up. Killing {process.title}.")
        is_needed = self.is_ending or (workers is not None and workers.plan.trains)
        is_over = (self._is_started or self.is_ending) and not (self.is_busy and is_needed)
        if is_over and not self._is_finished:
            self._is_finished = True
            if workers and not self.is_ending and not self.failures:
                warn_of_host(workers, self._journal)
            self._report("finished", has_model=bool(workers and has_model(workers.job.layout)))

    def _judge(self, workers: Workers, process: Process) -> None:
        status = process.status
        assert status is not None
        if workers.is_released or process.role in (Role.BYSTANDER, Role.COMPANION):
            return
        if process.role is not Role.WORKER:
            if self.is_ending:
                return
            if process.role is Role.SETUP and status == 0:
                self._report("ready", **workers.offer())
            elif status or workers.awaited:
                self._diagnose(workers, process, status)
        elif process in self._failing:
            # Its exit hooks may have added to what is known.
            self._diagnose(workers, process, self._failing[process])
        elif workers.plan.program.is_built_in and status == STOPPED:
            self._report("stop")
            self.stop(f"Rank {process.rank} was told to stop")
        elif code := self._failure_code(workers, process, status):
            self._failing[process] = code
            self._diagnose(workers, process, code)
        elif process.descendants:
            self._aftermaths.append(Aftermath(workers, process, self._journal))
            if not self.is_ending:
                self._report_departures(workers, process)

    def _follow(self, aftermath: Aftermath) -> None:
        if not self.is_ending and (failure := aftermath.background_failure()):
            self.fail(*failure)
        if aftermath.process.is_running:
            return
        self._aftermaths.remove(aftermath)
        if self.is_stopping:
            aftermath.warn_after_stop(self._stopped_at)
        elif not self.is_ending:
            aftermath.warn_after_success()

    def _check_announcement(self, workers: Workers, process: Process) -> None:
        if process in self._failing:
            return
        if code := workers.observer.announced_exit_code(process):
            self._failing[process] = code
            self._diagnose(workers, process, code)

    def _take_last_look(self, workers: Workers, process: Process) -> None:
        """What a worker does after the abort says nothing of the cause."""
        self._check_announcement(workers, process)
        if process in self._failing or process.status is not None or process.rank is None:
            return
        self._report_departures(workers, process)
        if workers.observer.evidence(process.rank).endings():
            from .diagnose.explain import failure_under_way

            if code := failure_under_way(workers, process):
                self._diagnose(workers, process, code)

    def _report_departures(self, workers: Workers, process: Process) -> None:
        ranks = workers.observer.departures(process)
        if process.status == 0 and process.rank is not None:
            ranks = ranks or [process.rank]
        if ranks:
            self._report("left", ranks=ranks)

    def _failure_code(self, workers: Workers, process: Process, status: int) -> int:
        """Zero, unless the worker failed by itself."""
        is_built_in = workers.plan.program.is_built_in
        if self.is_stopping and not is_built_in:
            return 0  # Its peers may still be saving.
        if announced := workers.observer.announced_exit_code(process):
            return announced
        if process.was_killed:
            return 0
        # The first rank to fail may be slow to exit, and be overtaken by the abort it caused.
        ours = (-signal.SIGTERM, -signal.SIGUSR1, STOPPED)
        was_aborted = self._is_aborting and status in ours
        return (
            0
            if was_aborted and not (is_built_in and workers.observer.own_account(process)[0])
            else status
        )

    def _diagnose(self, workers: Workers, process: Process, status: int) -> None:
        from .diagnose.explain import diagnose  # Only a failing job pays for this import.

        self.fail(*diagnose(workers, process, status))
