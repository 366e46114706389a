"""One host's loop. It runs the workers on the leader's word, and ends with the verdict."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from queue import Empty
from typing import Any

from ..contract.errors import JobError
from ..contract.settings import Settings
from ..contract.verdict import STOPPED, Verdict
from .attempt import Attempt
from .diagnose.failure import Failure, failure_at, signal_name
from .events import Event, Inbox, Joined, Lost, Message, Received, Sampled, Signalled
from .journal import Journal
from .leader import LATECOMER_WAIT, STOPPED_LATECOMER_WAIT, Leader
from .link.connection import Link
from .monitor.hangs import check_interval
from .workers import Workers


class Host:
    def __init__(
        self,
        link: Link,
        inbox: Inbox,
        settings: Settings,
        journal: Journal,
        work: Workers | Failure,
    ):
        """`work` is a failure if the job was refused here, and only the others need telling."""
        self.journal = journal
        self._link = link
        self._inbox = inbox
        self._settings = settings
        self._work = work
        self._workers = work if isinstance(work, Workers) else None
        self._attempt = Attempt(self._workers, self.journal, self._report)
        self._leader = Leader(link, settings, self.journal) if link.me == link.leader else None
        self._is_connected = self._is_restart_due = False
        self._outbox: list[Message] = []
        self._verdict: Verdict | None = None
        self._join_deadline = time.monotonic() + settings.start_timeout
        self._tick_interval = min(link.heartbeat_interval, check_interval(settings))
        self._next_tick = time.monotonic() + self._tick_interval

    def run(self) -> Verdict:
        with self._sharing_errors():
            if isinstance(self._work, Failure):
                self._attempt.fail(self._work)
            elif self._work.prepare():
                self._report("ready", **self._work.offer())
        while self._verdict is None or self._has_processes:
            with self._sharing_errors(), contextlib.suppress(Empty):
                self._handle(self._inbox.get(timeout=max(0, self._deadline() - time.monotonic())))
            with self._sharing_errors():
                self._review()
        return self._verdict

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            self._attempt.fail(failure_at(self._link.me, str(error)))
            self._inbox.put(Signalled(signal.SIGCHLD))  # The error may have cut a review short.

    @property
    def _has_processes(self) -> bool:
        return bool(self._workers and self._workers.children.running())

    def _deadline(self) -> float:
        return min(
            self._next_tick,
            self._leader.deadline if self._leader else math.inf,
            math.inf if self._is_connected else self._join_deadline,
            self._workers.deadline if self._workers else math.inf,
        )

    def _handle(self, event: Event) -> None:
        match event:
            case Signalled(signal.SIGCHLD):
                self._attempt.check_children()
            case Signalled(number):
                self._report("stop")
                self._attempt.stop(f"Received {signal_name(number)}")
            case Joined(host):
                self._joined(host)
            case Received(host, message):
                if self._leader:
                    self._leader.received(host, message)
                if host == self._link.leader:
                    self._obey(message)
            case Lost(host, why) if self._leader:
                self._leader.lost(host, why)
            case Lost(host, why):
                self._attempt.failures.add_loss(host, why)
                self._decide_alone()
            case Sampled():
                self._attempt.sampled(event)
            case _ if self._workers:
                self._workers.handle(event)

    def _joined(self, host: str) -> None:
        if self._leader:
            self._leader.joined(host)
        if host == self._link.leader:
            self._is_connected = True
            self._flush()
        if host != self._link.me:
            self.journal.tell(f"Connected to {host}.")

    def _obey(self, message: Message) -> None:
        match message["kind"]:
            case "start":
                self._attempt.start(message["port"], message["key"])
            case "sample" if self._workers:
                plan = self._workers.plan
                self._workers.observer.sample(plan.program.folder, plan.trains, self._inbox)
            case "stop":
                self._attempt.stop("Another host was told to stop")
            case "abort":
                self._attempt.abort()
            case "restart":
                self._restart(message["reason"])
            case "verdict":
                self._conclude(Verdict(message["exit_code"], message["reason"]))

    def _restart(self, reason: str) -> None:
        self.journal.restarts += 1
        count = f"{self.journal.restarts} of {self._settings.max_restarts}"
        self.journal.warn(f"Restarting every rank ({count}), after: {reason.splitlines()[0]}")
        if self._workers:
            self._workers.release(is_final=False)
        self._attempt = Attempt(self._workers, self.journal, self._report)
        self._is_restart_due = True
        self._report("restarting")

    def _conclude(self, verdict: Verdict) -> None:
        self._verdict = self._verdict or verdict
        if not self._attempt.is_stopping:  # Otherwise whatever still runs keeps its time to save.
            self._attempt.abort()

    def _decide_alone(self) -> None:
        """For a follower that has no leader to ask."""
        cause = self._attempt.failures.cause
        is_stopping = self._attempt.is_stopping
        if is_stopping and self._verdict is None:
            self._attempt.abort()
        self._conclude(Verdict(STOPPED) if is_stopping else Verdict(cause.exit_code, cause.reason))

    def _review(self) -> None:
        now, workers, attempt = time.monotonic(), self._workers, self._attempt
        if now >= self._next_tick:
            self._next_tick = now + self._tick_interval
            self._link.send_heartbeats()
            attempt.check_progress()
            attempt.free_launchers()
        if not self._is_connected and not self._leader and now >= self._join_deadline:
            self._join_deadline = math.inf
            attempt.failures.add(self._link.leader_unreachable())
            self._decide_alone()
        attempt.review()
        if workers and self._is_restart_due and workers.is_clear and not attempt.is_ending:
            self._is_restart_due = False
            workers.reset(self.journal.restarts)
            self._report("ready", **workers.offer())
        if workers and self._verdict and not attempt.is_busy:
            workers.release(is_final=True)
        if self._leader:
            self._leader.review()

    def _report(self, kind: str, **fields: Any) -> None:
        if wait := {"failed": LATECOMER_WAIT, "stop": STOPPED_LATECOMER_WAIT}.get(kind):
            self._join_deadline = min(self._join_deadline, time.monotonic() + wait)
        self._outbox.append({"kind": kind, **fields})
        self._flush()

    def _flush(self) -> None:
        while self._is_connected and self._outbox:
            self._link.send(self._link.leader, **self._outbox.pop(0))
