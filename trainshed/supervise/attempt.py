"""One try at this host's share of the job, from getting ready until its processes have gone."""

import enum
import math
import signal
import time
from collections.abc import Callable

from ..contract.errors import JobError
from ..contract.verdict import STOPPED, has_model
from ..dispatch.plan import Worker
from .aftermath import Aftermath, warn_of_host
from .diagnose.failure import Failure
from .events import LaunchEvent, NamesAwaited, Signalled
from .journal import Journal
from .link.messages import Finished, LeastBlocked, Left, Message, Notice, Sampled, Saved, Start
from .process.child import Process, Role
from .process.stop_styles import stop_style
from .process.tree import send
from .process.worker import ScriptWorker, WorkerProcess
from .workers import Workers

_STATUSES_OF_AN_ABORT = (-signal.SIGTERM, -signal.SIGUSR1, STOPPED)


class Phase(enum.IntEnum):
    """An attempt may skip phases, but never goes back."""

    CLEARING = 0  # The last attempt's processes are ending.
    PREPARING = 1  # The code is being fetched and installed.
    READY = 2  # The leader is waiting for the other hosts.
    RESOLVING = 3  # The other hosts' names do not yet resolve here.
    RUNNING = 4
    ENDING = 5  # The workers have been told to stop or abort.
    FINISHED = 6  # They have gone. What served them stays, for the other hosts' workers.
    RELEASED = 7  # That too has been told to end.


class Ending(enum.Flag):
    """What the attempt has been told. An abort may follow a stop."""

    NONE = 0
    STOP = 1
    ABORT = 2


class Attempt:
    def __init__(
        self, workers: Workers, journal: Journal, report: Callable[[Message], None]
    ) -> None:
        """`report` sends to the leader."""
        self.phase = Phase.CLEARING
        self.ending = Ending.NONE
        self._workers = workers
        self._children = workers.children
        self._settings = workers.job.settings
        self._journal = journal
        self._report = report
        self._start = Start(port=0, key="")
        self._environment: dict[str, str] = {}
        self._early_events: list[LaunchEvent] = []
        self._started: list[WorkerProcess] = []
        self._failing: dict[WorkerProcess, int] = {}
        """Workers that are on their way out, with the exit codes that they announced."""
        self._aftermaths: list[Aftermath] = []
        self._stopped_at = 0.0
        self._progress: object = None

    @property
    def deadline(self) -> float:
        return min(self._children.deadline, self._launch_deadline)

    @property
    def _launch_deadline(self) -> float:
        is_launching = self.phase is Phase.RUNNING and self._awaited
        return self._workers.launch.deadline if is_launching else math.inf

    @property
    def _awaited(self) -> int:
        """How many workers are due, but not yet started."""
        if self.phase not in (Phase.RESOLVING, Phase.RUNNING):
            return 0
        return len(self._workers.plan.workers) - len(self._started)

    @property
    def _running(self) -> list[WorkerProcess]:
        return [worker for worker in self._started if worker.is_running]

    @property
    def _is_busy(self) -> bool:
        return bool(self._awaited or self._children.running(Role.SETUP, Role.WORKER))

    # What the host's loop calls

    def prepare(self) -> None:
        self.phase = Phase.PREPARING
        if self._workers.prepare():
            self._become_ready()

    def obey(self, order: Message) -> None:
        match order:
            case Start() if self.phase is Phase.READY:
                self._begin(order)
            case Notice.SAMPLE:
                self._workers.sample(self._running)
            case LeastBlocked() | Saved():
                self._workers.watch.hear(order)
            case Notice.STOP:
                self.stop("Another host was told to stop")
            case Notice.ABORT:
                self.abort()

    def handle(self, event: Signalled | Sampled | NamesAwaited | LaunchEvent) -> None:
        match event:
            case Signalled():
                self._check_children()
            case Sampled():
                self._check_progress()
                self._report(event)
            case NamesAwaited() if self.phase is not Phase.RESOLVING:
                pass
            case NamesAwaited(None):
                self._launch()
            case NamesAwaited(host):
                raise JobError(f"The name {host} did not resolve within trainshed_start_timeout.")
            case _ if self.ending or self.phase is Phase.CLEARING:
                pass
            case _ if self.phase < Phase.RUNNING:
                self._early_events.append(event)  # The leader's mpirun can be ahead of this host.
            case _:
                worker = self._workers.launch.handle(event, self._environment)
                if worker and self._awaited:
                    self._start_worker(worker)

    def tick(self) -> None:
        """At each heartbeat."""
        self._check_progress()
        self._report_news()
        if self.ending:
            return
        # A trainer that has failed but cannot exit would keep its launcher waiting for ever.
        for worker in self._running:
            for pid in worker.stuck_after_failing(self._settings.failure_grace):
                self._journal.tell(f"Process {pid} has failed, and does not exit. Killing it.")
                send(pid, signal.SIGKILL)

    def review(self) -> None:
        """After each event, and at the deadline."""
        if self._children.is_look_due:
            self._check_children()
        if self._workers.nccl:
            self._workers.nccl.check(self._children.all, self._journal)
        if time.monotonic() >= self._launch_deadline:
            raise JobError(self._workers.launch.why_late)
        for process in self._children.kill_overdue():
            killing = f"Its time is up. Killing {process.title}"
            if Ending.STOP in self.ending and process.role is Role.WORKER:
                self._journal.warn(f"{killing}, which may not have saved.")
            else:
                self._journal.tell(f"{killing}.")
        match self.phase:
            case Phase.CLEARING if self._children.are_gone:
                self._workers.sweep()
                self._become_ready()
            case Phase.RUNNING | Phase.ENDING if not self._is_busy:
                self.phase = Phase.FINISHED
                self._workers.watch.end(has_succeeded=not self.ending and not self._failing)
                self._report_news()
                if not self.ending and not self._failing:
                    warn_of_host(self._workers, self._started, self._journal)
                self._report_finished()

    def stop(self, why: str) -> None:
        if self.ending:
            return
        self._end(Ending.STOP)
        self._stopped_at = time.time()
        grace = self._settings.stop_grace
        self._journal.tell(f"{why}. The workers have {grace:g} s to save and exit.", "stopping")
        for worker in self._unfinished():
            stop_style(worker).ask(grace)
        self._children.look()

    def abort(self) -> None:
        if Ending.ABORT in self.ending:
            return
        is_news = not self.ending and self.phase < Phase.RELEASED
        self._end(Ending.ABORT)
        if is_news:
            for worker in self._running:
                self._take_last_look(worker)
        grace = self._settings.failure_grace
        for worker in self._unfinished():
            style = stop_style(worker)
            if Ending.STOP in self.ending and not style.needs_peers:
                continue
            if worker in self._failing:
                worker.allow(grace)  # It may be saving on its way out.
            else:
                style.abort(grace)
        self._children.look()

    def fail(self, failure: Failure, detail: str = "") -> None:
        self._report(failure)
        if self._journal.add_failure(failure, detail):
            if Ending.STOP not in self.ending:
                self._journal.tell(f"Failure: {failure.headline}", "failure")
            elif not failure.is_echo:
                self._journal.warn(f"A failure during the stop: {failure.headline}")
        if not failure.is_echo:  # After an echo, the leader waits a moment for the cause.
            self.abort()

    def make_way(self) -> "Attempt":
        """Returns the next attempt, which gets ready once nothing of this one is left."""
        self._release()
        self._workers.watch.end(has_succeeded=False)
        self._journal.remember(f"Restart {self._journal.restarts} begins.", "restart")
        return Attempt(self._workers, self._journal, self._report)

    def wind_up(self) -> None:
        """After the verdict, ends all else as soon as the workers have gone."""
        if self._is_busy:
            return
        for process in self._children.running(Role.COMPANION):
            if process.kill_at == math.inf:
                process.signal_group(signal.SIGTERM, self._settings.stop_grace)
        self._release()

    # From one phase to the next

    def _become_ready(self) -> None:
        self.phase = Phase.READY
        self._report(self._workers.offer())
        self._journal.remember("Ready to start.", "ready")

    def _begin(self, start: Start) -> None:
        self.phase = Phase.RESOLVING
        self._start = start
        plan = self._workers.plan
        self._journal.tell(f"Starting {plan.program.name}: {plan.shape}.")
        if self._workers.resolve_names():
            self._launch()
        if not plan.trains:
            self._report_finished()  # The job does not wait for this host's workers.

    def _launch(self) -> None:
        self.phase = Phase.RUNNING
        workers, restarts = self._workers, self._journal.restarts
        self._environment = workers.start_services(self._start.port)
        due = workers.launch.begin(workers.plan, self._environment, self._start.key, restarts)
        for worker in due:
            self._start_worker(worker)
        while self._early_events:
            self.handle(self._early_events.pop(0))

    def _start_worker(self, worker: Worker) -> None:
        self._started.append(self._workers.start(worker, self._environment))
        if not self._awaited:
            self._started.sort(key=lambda each: each.rank)
            listed = ", ".join(f"{each.title} as process {each.pid}" for each in self._started)
            pids = [each.pid for each in self._started]
            self._journal.tell(f"Started {listed}.", "started", pids)

    def _end(self, ending: Ending) -> None:
        self.ending |= ending
        self.phase = max(self.phase, Phase.ENDING)
        for process in self._children.running(Role.SETUP):
            process.signal_group(signal.SIGTERM, self._settings.failure_grace)

    def _report_news(self) -> None:
        for message in self._workers.watch.news():
            self._report(message)

    def _report_finished(self) -> None:
        self._report(Finished(has_model(self._workers.job.layout)))

    def _release(self) -> None:
        if self.phase is Phase.RELEASED:
            return
        self.phase = Phase.RELEASED
        if not self.ending:
            self.abort()
        self._workers.launch.release()
        for process in self._children.running(Role.SERVICE, Role.MPIRUN, Role.BYSTANDER):
            process.signal_group(signal.SIGTERM, self._settings.failure_grace)

    def _unfinished(self) -> list[WorkerProcess]:
        return [worker for worker in self._started if worker.is_running or worker.has_leftovers]

    # What the processes' doings mean

    def _check_progress(self) -> None:
        if self._workers.plan.trains and self.phase is Phase.RUNNING:
            before, self._progress = self._progress, [each.progress for each in self._running]
            if before != self._progress:
                self._report(Notice.MOVED)

    def _check_children(self) -> None:
        for process in self._children.reap():
            self._ended(process)
        for aftermath in list(self._aftermaths):
            self._follow(aftermath)
        if Ending.STOP not in self.ending and self.phase < Phase.RELEASED:
            for worker in self._running:
                self._check_announcement(worker)

    def _ended(self, process: Process) -> None:
        status = process.status
        assert status is not None
        text = f"{process.title.capitalize()} ended with {status}."
        self._journal.remember(text, "exited", [process.pid])
        if isinstance(process, WorkerProcess):
            self._journal.keep_warnings(process.files.warnings())
            if process in self._started and self.phase < Phase.RELEASED:
                self._worker_ended(process, status)
        elif self.ending or self.phase is Phase.CLEARING:
            pass
        elif process.role is Role.SETUP and status == 0:
            self._become_ready()
        elif process.role not in (Role.BYSTANDER, Role.COMPANION) and (status or self._awaited):
            self._diagnose(process, status)

    def _worker_ended(self, worker: WorkerProcess, status: int) -> None:
        if worker in self._failing:
            # Its exit hooks may have added to what is known.
            self._diagnose(worker, self._failing[worker])
            return
        if stop_style(worker).means_stop(status):
            self._join_stop(worker)
        elif code := self._failure_code(worker, status):
            self._failing[worker] = code
            self._diagnose(worker, code)
            return
        if isinstance(worker, ScriptWorker):
            self._aftermaths.append(Aftermath(self._workers, worker, self._journal))
            if not self.ending:
                self._report_departures(worker)

    def _failure_code(self, worker: WorkerProcess, status: int) -> int:
        """Zero, unless the worker failed by itself."""
        if Ending.STOP in self.ending and not stop_style(worker).needs_peers:
            return 0  # Its peers may still be saving.
        if announced := worker.announced_exit_code:
            return announced
        if worker.was_killed:
            return 0
        if Ending.ABORT in self.ending and status in _STATUSES_OF_AN_ABORT:
            # The first rank to fail may be slow to exit, and be overtaken by the abort it caused.
            return status if worker.files.refusal() or worker.files.failure() else 0
        return status

    def _check_announcement(self, worker: WorkerProcess) -> None:
        if worker in self._failing or not (code := worker.announced_exit_code):
            return
        if stop_style(worker).means_stop(code):
            self._join_stop(worker)
        else:
            self._failing[worker] = code
            self._diagnose(worker, code)

    def _join_stop(self, worker: WorkerProcess) -> None:
        """For ranks that have heard of a stop before `train` has."""
        if not self.ending:
            self._report(Notice.STOP)
            self.stop(f"Rank {worker.rank} was told to stop")

    def _follow(self, aftermath: Aftermath) -> None:
        if not self.ending and (found := aftermath.background_failure()):
            self.fail(*found)
        if aftermath.worker.is_running:
            return
        self._aftermaths.remove(aftermath)
        if Ending.STOP in self.ending:
            aftermath.warn_after_stop(self._stopped_at)
        elif not self.ending:
            aftermath.warn_after_success()

    def _take_last_look(self, worker: WorkerProcess) -> None:
        """What a worker does after the abort says nothing of the cause."""
        self._check_announcement(worker)
        if worker in self._failing or worker.status is not None:
            return
        self._report_departures(worker)
        if reports := worker.files.exit_reports():
            from .diagnose.causes import failure_under_way

            if code := failure_under_way(reports, time.time()):
                self._diagnose(worker, code)

    def _report_departures(self, worker: WorkerProcess) -> None:
        ranks = worker.files.departures()
        if not ranks and worker.status == 0:
            ranks = [worker.rank]
        if ranks:
            self._report(Left(ranks))

    def _diagnose(self, process: Process, status: int) -> None:
        from .diagnose.explain import diagnose  # Only a failing job pays for this import.

        remains = self._workers.remains(process, status)
        self.fail(*diagnose(remains._replace(awaits_ranks=self._awaited > 0)))
