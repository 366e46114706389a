"""The first host's view of the whole job: when it starts, when it ends, and with what verdict.

The leader reads no clock and touches nothing. It is given each event with the time, and returns
what is to be done, so the same events always lead to the same end.
"""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..contract.settings import Settings
from ..contract.verdict import MAX_REASON_LENGTH, STOPPED, Verdict
from .diagnose.failure import Failure, Failures, clip, name_hosts, name_ranks
from .link.connection import Joined, LinkEvent, Lost, Received
from .link.messages import (
    Finding,
    Finished,
    LeastBlocked,
    Left,
    Message,
    Notice,
    RankSlice,
    Ready,
    Restart,
    Sampled,
    Saved,
    Start,
    Unfit,
)
from .monitor.hangs import Hang, HangWatch

if TYPE_CHECKING:
    from .monitor.review import Review

LATECOMER_WAIT = 30.0
"""How long a job that has already failed waits to tell the hosts that have not yet arrived."""
STOPPED_LATECOMER_WAIT = 2.0
REPORT_MARGIN = 5.0
"""What a host gets, beyond its workers' grace, to kill them and report."""
ECHO_WAIT = 1.0
"""After only a broken connection, the rank that broke it gets this long to say why."""
BLOCKAGE_HOLDS = 60.0
"""If torch gives up on a collective this soon after it was seen to wait, it is the same one."""
_TIMED_OUT = "A collective timed out"


class Send(NamedTuple):
    host: str
    message: Message


class Warn(NamedTuple):
    text: str


class KeepStacks(NamedTuple):
    stacks: str
    failure: Failure | None
    """If the hang ends the attempt."""


class Announce(NamedTuple):
    finding: Finding


Effect = Send | Warn | KeepStacks | Announce


class Phase(enum.Enum):
    GATHERING = "waits until every host is ready"
    RUNNING = "has told the hosts to start"
    ENDING = "has told them to stop or abort, and waits for them to finish"
    DECIDED = "has given the verdict"


class Leader:
    def __init__(self, hosts: Sequence[str], settings: Settings, has_efa: bool, now: float) -> None:
        self._hosts = hosts
        self._settings = settings
        self._has_efa = has_efa
        self._now = now
        self._effects: list[Effect] = []
        self._absent = set(hosts)
        self._arrival_deadline = now + settings.start_timeout
        self._restarts_left = settings.max_restarts
        self._restarting: set[str] = set()
        """Until one of these acknowledges the restart, it speaks of the last attempt."""
        self._has_model = False
        self._reviewer: Review | None = None
        self._saved_at = 0.0
        self._broken_gpu = ""
        self._verdict = Verdict(0)
        self._begin_attempt(unfinished=set())

    def _begin_attempt(self, unfinished: set[str]) -> None:
        self.phase = Phase.GATHERING
        self._unfinished = unfinished
        self._ready: dict[str, Ready] = {}
        self._failures = Failures()
        self._left: dict[str, list[int]] = {}
        self._orders: list[Notice] = []
        """Of STOP and ABORT, those that were given. The first decides the verdict."""
        self._hangs = HangWatch(self._hosts, self._settings, self._now)
        self._abort_at = self._ending_deadline = math.inf

    @property
    def deadline(self) -> float:
        """When `step` must be called, even with no event."""
        if self.phase is Phase.DECIDED:
            return math.inf
        if self._absent:
            return min(self._abort_at, self._arrival_deadline)
        if self.phase is Phase.RUNNING:
            return min(self._abort_at, self._hangs.deadline)
        return min(self._abort_at, self._ending_deadline)

    def step(self, event: LinkEvent | None, now: float) -> list[Effect]:
        if self.phase is Phase.DECIDED:
            return [Send(event.host, self._verdict)] if isinstance(event, Joined) else []
        self._now, self._effects = now, []
        match event:
            case Joined(host):
                self._absent.discard(host)
                self._unfinished.add(host)
                self._effects += [Send(host, order) for order in self._orders]
            case Lost(host, why):
                self._unfinished.discard(host)
                self._restarts_left = 0
                self._failures.add_loss(host, why, now)
                self._abort()
            case Received(host, message):
                self._received(host, message)
        self._review()
        return self._effects

    def _received(self, host: str, message: Message) -> None:
        match message:
            case Notice.STOP:
                self._restarts_left = 0
                self._order(Notice.STOP, self._settings.stop_grace, STOPPED_LATECOMER_WAIT)
            case Notice.RESTARTING:
                self._restarting.discard(host)
            case Finding():
                self._pass_on([message])
            case Saved(moment) if moment > self._saved_at:
                self._saved_at = moment
                self._tell_all(message)
            case Unfit(text, must_end):
                self._restarts_left = 0
                self._broken_gpu = self._broken_gpu or text
                if must_end:
                    self._fail(Failure(text))
            case _ if host in self._restarting:
                pass
            case RankSlice():
                self._pass_on(self._findings().add(host, message, self._now))
            case Ready() if self.phase is Phase.GATHERING:
                self._ready[host] = message
                if len(self._ready) == len(self._hosts):
                    self._start()
            case Notice.MOVED:
                self._hangs.moved(self._now)
            case Sampled() if self.phase is Phase.RUNNING:
                if hang := self._hangs.sampled(host, message, self._now):
                    self._hung(hang)
            case Failure():
                self._fail(message)
            case Left(ranks):
                self._left.setdefault(host, []).extend(ranks)
            case Finished(has_model):
                self._unfinished.discard(host)
                self._has_model |= has_model

    def _review(self) -> None:
        """Acts on deadlines, and ends the attempt once nobody is left to wait for."""
        if self._absent and self._now >= self._arrival_deadline:
            if self.phase is Phase.GATHERING:
                self._fail(self._never_arrived())
            self._absent.clear()
            self._restarts_left = 0
        if self._now >= self._abort_at:
            self._abort()
        if self.phase is Phase.RUNNING and self._now >= self._hangs.deadline:
            self._hangs.begin_round()
            self._tell_all(Notice.SAMPLE)
        if self._absent or (self._unfinished and self._now < self._ending_deadline):
            return
        if self._restarts_left and self._failures and self._failures.cause.can_retry:
            self._restart()
        else:
            self._decide()

    def _start(self) -> None:
        """Each host gets the port and the key that the first host of its team has offered."""
        firsts = {host: self._ready.get(own.team, own) for host, own in self._ready.items()}
        for host, first in firsts.items():
            if problem := _mismatch(host, self._ready[host], first):
                self._fail(Failure(problem))
                return
        self.phase = Phase.RUNNING
        self._hangs.moved(self._now)
        self._effects += [Send(host, Start(each.port, each.key)) for host, each in firsts.items()]

    def _findings(self) -> "Review":
        from .monitor.review import Review  # A job that ends at once does not pay for it.

        self._reviewer = self._reviewer or Review()
        return self._reviewer

    def _pass_on(self, messages: Iterable[Finding | LeastBlocked]) -> None:
        for message in messages:
            if isinstance(message, LeastBlocked):
                self._tell_all(message)
            elif self._findings().admit(message):
                self._effects += [Announce(message), *(Send(h, message) for h in self._hosts[1:])]

    def _hung(self, hang: Hang) -> None:
        state = "hung" if hang.must_end else "seems to hang"
        reason = f"The job {state}: nothing has moved for {hang.seconds:.0f} s. {hang.places}"
        reason = clip(reason, MAX_REASON_LENGTH)
        if self._has_efa:
            from .diagnose.remedies import with_efa_remedy

            reason = with_efa_remedy(reason)
        failure = None
        if hang.must_end:
            failure = Failure(reason, can_retry=True)
            self._fail(failure)
        else:
            self._effects.append(Warn(f"{reason}\n{hang.outlook}".strip()))
        self._effects.append(KeepStacks(hang.stacks, failure))

    def _fail(self, failure: Failure) -> None:
        seen_at, blockage = self._hangs.last_blockage
        if self._now - seen_at < BLOCKAGE_HOLDS and _TIMED_OUT in failure.reason:
            reason = clip(f"{blockage}\n{failure.reason}", MAX_REASON_LENGTH)
            failure = failure._replace(reason=reason)
        self._failures.add(failure, self._now)
        if not failure.is_echo:
            self._abort()
        elif self.phase is not Phase.ENDING:
            self._abort_at = min(self._abort_at, self._now + ECHO_WAIT)

    def _abort(self) -> None:
        self._order(Notice.ABORT, self._settings.failure_grace, LATECOMER_WAIT)

    def _order(self, order: Notice, grace: float, latecomer_wait: float) -> None:
        self._arrival_deadline = min(self._arrival_deadline, self._now + latecomer_wait)
        if self.phase is not Phase.ENDING:
            self.phase = Phase.ENDING
            self._abort_at = math.inf
            self._ending_deadline = self._now + grace + REPORT_MARGIN
        if order not in self._orders and Notice.ABORT not in self._orders:
            self._orders.append(order)
            self._tell_all(order)

    def _restart(self) -> None:
        self._restarts_left -= 1
        self._restarting = set(self._hosts)
        if self._reviewer:
            self._reviewer.restart()
        self._tell_all(Restart(self._reason()))
        self._begin_attempt(unfinished=set(self._hosts))

    def _decide(self) -> None:
        self.phase = Phase.DECIDED
        if self._reviewer:
            self._pass_on(self._reviewer.conclude())
        if self._orders and self._orders[0] is Notice.STOP:
            self._verdict = Verdict(STOPPED)
        elif self._failures:
            self._verdict = Verdict(self._failures.cause.exit_code, self._reason())
        elif not self._has_model:
            warning = "The job leaves no model, since no host wrote to the folder in SM_MODEL_DIR."
            self._effects.append(Warn(warning))
        self._tell_all(self._verdict)

    def _reason(self) -> str:
        """The cause, with what only the view of the whole job can add to it."""
        from .diagnose import remedies

        cause = self._failures.cause
        if self._broken_gpu and cause.reason != self._broken_gpu:
            return clip(f"{self._broken_gpu}\n{cause.reason}", MAX_REASON_LENGTH)
        if cause.is_echo and self._left:
            ranks = name_ranks(rank for own in self._left.values() for rank in own)
            who = f"{ranks} on {name_hosts(self._left)}"
            return remedies.with_early_leavers(cause.reason, who)
        if self._has_efa and remedies.suggests_blocked_efa(cause.reason):
            return remedies.with_efa_remedy(cause.reason)
        return cause.reason

    def _never_arrived(self) -> Failure:
        return Failure(
            f"{'Hosts' if len(self._absent) > 1 else 'Host'} {name_hosts(self._absent)} did not "
            f"join the job within {self._settings.start_timeout:g} s (trainshed_start_timeout).\n"
            "The likely cause is a security group that does not let the job's hosts reach each "
            f"other, here {self._hosts[0]} on port {self._settings.link_port}."
        )

    def _tell_all(self, message: Message) -> None:
        self._effects += [Send(host, message) for host in self._hosts]


def _mismatch(host: str, own: Ready, first: Ready) -> str | None:
    """Why the host cannot train with the first of its team."""
    if own.gpus not in (-1, first.gpus):
        return (
            f"The training hosts have different numbers of GPUs: {first.gpus} on {own.team}, "
            f"{own.gpus} on {host}.\nTrain on one instance type. If they are of one type, a GPU "
            "has failed: start the job again."
        )
    if own.processes not in (0, first.processes):
        return (
            f"The hosts would run different numbers of processes: {first.processes} on "
            f"{own.team}, {own.processes} on {host}. Set trainshed_processes_per_host."
        )
    return None
