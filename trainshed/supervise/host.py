"""One host's loop. It passes events to the attempt and the leader, and ends with the verdict."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from queue import Empty

from ..contract.efa import find_efa_devices
from ..contract.errors import JobError
from ..contract.settings import Settings
from ..contract.verdict import STOPPED, Verdict
from .attempt import Attempt, Ending
from .diagnose.failure import Failure, Failures, failure_at, signal_name
from .events import Event, Inbox, Signalled
from .journal import Journal
from .leader import (
    LATECOMER_WAIT,
    STOPPED_LATECOMER_WAIT,
    Announce,
    Effect,
    KeepStacks,
    Leader,
    Send,
    Warn,
)
from .link.connection import Joined, Link, LinkEvent, Lost, Received
from .link.messages import Finding, Finished, Message, Notice, Restart
from .log import say
from .monitor.hangs import check_interval
from .workers import Workers


class Host:
    def __init__(self, link: Link, inbox: Inbox, settings: Settings, journal: Journal) -> None:
        now = time.monotonic()
        self._link = link
        self._inbox = inbox
        self._settings = settings
        self._journal = journal
        self._attempt: Attempt | None = None
        """There is none if the job was refused here."""
        self._failures = Failures()
        """This host's own, for a verdict without the leader."""
        self._verdict: Verdict | None = None
        self._leader: Leader | None = None
        self._join_deadline = math.inf
        """For a follower that has not yet reached the leader."""
        if link.me == link.leader:
            has_efa = len(link.hosts) > 1 and bool(find_efa_devices())
            self._leader = Leader(link.hosts, settings, has_efa, now)
        else:
            self._join_deadline = now + settings.start_timeout
        self._tick_interval = min(link.heartbeat_interval, check_interval(settings))
        self._next_tick = now + self._tick_interval

    def run(self, workers: Workers) -> Verdict:
        self._attempt = Attempt(workers, self._journal, self._report)
        with self._sharing_errors():
            self._attempt.prepare()
        while self._verdict is None or workers.children.running():
            self._turn()
        return self._verdict

    def refuse(self, failure: Failure) -> Verdict:
        """Runs nothing, and only tells the others why."""
        self._journal.tell(f"Failure: {failure.headline}", "failure")
        self._report(failure)
        self._report(Finished(has_model=False))
        while self._verdict is None:
            self._turn()
        return self._verdict

    def _turn(self) -> None:
        deadline = min(
            self._next_tick,
            self._join_deadline,
            self._leader.deadline if self._leader else math.inf,
            self._attempt.deadline if self._attempt else math.inf,
        )
        event = None
        with self._sharing_errors(), contextlib.suppress(Empty):
            event = self._inbox.get(timeout=max(0, deadline - time.monotonic()))
            self._handle(event)
        with self._sharing_errors():
            self._review()
        if self._leader:
            heard = event if isinstance(event, LinkEvent) else None
            for effect in self._leader.step(heard, time.monotonic()):
                self._apply(effect)

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            assert self._attempt, "nothing else raises one"
            self._attempt.fail(failure_at(self._link.me, str(error)))
            self._inbox.put(Signalled(signal.SIGCHLD))  # The error may have cut a review short.

    def _handle(self, event: Event) -> None:
        match event:
            case Signalled(number) if number != signal.SIGCHLD:
                self._report(Notice.STOP)
                if self._attempt:
                    self._attempt.stop(f"Received {signal_name(number)}")
            case Joined(host) if host != self._link.me:
                self._join_deadline = math.inf
                self._journal.tell(f"Connected to {host}.")
            case Received(host, message) if host == self._link.leader:
                self._obey(message)
            case Lost(host, why) if not self._leader:
                self._failures.add_loss(host, why, time.monotonic())
                self._decide_alone()
            case Joined() | Received() | Lost():
                pass  # These are the leader's.
            case _ if self._attempt:
                self._attempt.handle(event)

    def _obey(self, message: Message) -> None:
        match message:
            case Verdict():
                self._conclude(message)
            case Finding() if not self._leader:
                self._journal.add_finding(message, is_logged=False)
            case Restart(reason) if self._attempt:
                self._journal.restarts += 1
                count = f"{self._journal.restarts} of {self._settings.max_restarts}"
                headline = reason.splitlines()[0]
                self._journal.warn(f"Restarting every rank ({count}), after: {headline}")
                self._attempt = self._attempt.make_way()
                self._failures = Failures()
                self._report(Notice.RESTARTING)
            case _ if self._attempt:
                self._attempt.obey(message)

    def _review(self) -> None:
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + self._tick_interval
            self._link.send_heartbeats()
            if self._attempt:
                self._attempt.tick()
        if now >= self._join_deadline:
            self._join_deadline = math.inf
            self._failures.add(self._link.leader_unreachable(), now)
            self._decide_alone()
        if self._attempt:
            self._attempt.review()
            if self._verdict:
                self._attempt.wind_up()

    def _apply(self, effect: Effect) -> None:
        match effect:
            case Send(host, message):
                self._link.send(host, message)
            case Warn(text):
                self._journal.warn(text)
            case Announce(finding):
                self._journal.add_finding(finding, is_logged=True)
            case KeepStacks(stacks, failure):
                self._journal.stacks = stacks
                if failure:
                    self._journal.add_failure(failure, stacks)
                say(f"The ranks' stacks, innermost call last:\n{stacks}")

    def _conclude(self, verdict: Verdict) -> None:
        self._verdict = self._verdict or verdict
        # During a stop, whatever still runs keeps its time to save.
        if self._attempt and Ending.STOP not in self._attempt.ending:
            self._attempt.abort()

    def _decide_alone(self) -> None:
        """For a follower that has no leader to ask."""
        if self._verdict:
            return
        if self._attempt and Ending.STOP in self._attempt.ending:
            self._attempt.abort()
            self._conclude(Verdict(STOPPED))
        else:
            cause = self._failures.cause
            self._conclude(Verdict(cause.exit_code, cause.reason))

    def _report(self, message: Message) -> None:
        now, patience = time.monotonic(), math.inf
        if isinstance(message, Failure):
            self._failures.add(message, now)
            patience = LATECOMER_WAIT
        elif message is Notice.STOP:
            patience = STOPPED_LATECOMER_WAIT
        if self._join_deadline < math.inf:
            self._join_deadline = min(self._join_deadline, now + patience)
        self._link.report(message)
