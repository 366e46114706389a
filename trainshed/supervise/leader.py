"""The leader's view of the whole job: when it starts, when it ends, and with what verdict."""

import math
import time
from dataclasses import replace
from typing import Any

from ..contract.efa import find_efa_devices
from ..contract.settings import Settings
from ..contract.verdict import MAX_REASON_LENGTH, STOPPED, Verdict
from .diagnose.failure import Failure, Failures, clip, name_hosts, name_ranks
from .events import Message
from .journal import Journal
from .link.connection import Link
from .log import say
from .monitor.hangs import HangWatch

LATECOMER_WAIT = 30.0
"""How long a job that has already failed waits to tell the hosts that have not yet arrived."""
STOPPED_LATECOMER_WAIT = 2.0
REPORT_MARGIN = 5.0
"""What a host gets, beyond its workers' grace, to kill them and report."""
ECHO_WAIT = 1.0
"""After only a broken connection, the rank that broke it gets this long to say why."""


class Leader:
    def __init__(self, link: Link, settings: Settings, journal: Journal) -> None:
        self._link = link
        self._settings = settings
        self._journal = journal
        self._absent = set(link.hosts)
        self._arrival_deadline = time.monotonic() + settings.start_timeout
        self._restarts_left = settings.max_restarts
        self._restarting: set[str] = set()
        """Until one of these acknowledges the restart, it speaks of the last attempt."""
        self._decided = self._has_model = False
        self._begin_attempt(set())

    def _begin_attempt(self, hosts: set[str]) -> None:
        self._unfinished = hosts
        self._ready: dict[str, Message] = {}
        self._failures = Failures()
        self._left: dict[str, list[int]] = {}
        """Each host's ranks that ended well before anyone was told to end."""
        self._orders: list[str] = []
        """Of "stop" and "abort", those that were given. The first decides the verdict."""
        self._hang_watch: HangWatch | None = None
        self._abort_at = self._ending_deadline = math.inf

    @property
    def deadline(self) -> float:
        if self._decided:
            return math.inf
        return min(
            self._arrival_deadline if self._absent else self._ending_deadline,
            self._abort_at,
            self._hang_watch.deadline if self._hang_watch else math.inf,
        )

    def joined(self, host: str) -> None:
        self._absent.discard(host)
        self._unfinished.add(host)
        for order in self._orders:
            self._link.send(host, order)

    def lost(self, host: str, why: str) -> None:
        self._unfinished.discard(host)
        if not self._decided:
            self._restarts_left = 0
            self._failures.add_loss(host, why)
            self._abort()

    def received(self, host: str, message: Message) -> None:
        match message["kind"]:
            case "stop":
                self._restarts_left = 0
                self._order("stop", self._settings.stop_grace, STOPPED_LATECOMER_WAIT)
            case "restarting":
                self._restarting.discard(host)
            case _ if host in self._restarting:
                pass
            case "ready":
                self._ready[host] = message
                if len(self._ready) == len(self._link.hosts) and not self._orders:
                    self._start()
            case "moved" if self._hang_watch:
                self._hang_watch.moved()
            case "sampled" if self._hang_watch:
                if found := self._hang_watch.sampled(host, message):
                    self._hung(*found)
            case "failed":
                self._fail(Failure(**{key: message[key] for key in message.keys() - {"kind"}}))
            case "left":
                self._left.setdefault(host, []).extend(message["ranks"])
            case "finished":
                self._unfinished.discard(host)
                self._has_model |= message["has_model"]

    def review(self) -> None:
        """Acts on deadlines, and gives the verdict once nobody is left to wait for."""
        now = time.monotonic()
        if self._absent and now >= self._arrival_deadline:
            absent, self._absent, self._restarts_left = self._absent, set(), 0
            if not self._orders:
                self._fail(self._never_arrived(absent))
        if now >= self._abort_at:
            self._abort()
        if self._decided or self._absent:
            return
        if self._hang_watch:
            self._hang_watch.review()
        if self._unfinished and now < self._ending_deadline:
            return
        if self._restarts_left and self._failures and self._failures.cause.can_retry:
            self._restart()
        else:
            self._decide()

    def _start(self) -> None:
        """Each host gets the port and the key that the first host of its team has offered."""
        firsts = {host: self._ready.get(own["team"], own) for host, own in self._ready.items()}
        for host, own in self._ready.items():
            if own["gpus"] not in (-1, firsts[host]["gpus"]):
                problem = (
                    f"The training hosts have different numbers of GPUs: {firsts[host]['gpus']} "
                    f"on {own['team']}, {own['gpus']} on {host}.\nTrain on one instance type. If "
                    "they are of one type, a GPU has failed: start the job again."
                )
                self._fail(Failure(problem))
                return
            if own["processes"] not in (0, firsts[host]["processes"]):
                problem = (
                    f"The hosts would run different numbers of processes: "
                    f"{firsts[host]['processes']} on {own['team']}, {own['processes']} on {host}. "
                    "Set trainshed_processes_per_host."
                )
                self._fail(Failure(problem))
                return
        for host, first in firsts.items():
            self._link.send(host, "start", port=first["port"], key=first["key"])
        hosts = self._link.hosts
        self._hang_watch = HangWatch(hosts, self._settings, lambda: self._tell_all("sample"))

    def _hung(self, failure: Failure, stacks: str, must_end: bool) -> None:
        self._journal.stacks = stacks
        failure = replace(failure, reason=self._with_network_remedy(failure.reason))
        if must_end:
            self._journal.add_failure(failure, stacks)
            self._fail(failure)
        else:
            advice = "" if self._settings.hang_timeout else "\ntrainshed_hang_timeout would end it."
            self._journal.warn(failure.reason.replace("hung", "seems to hang", 1) + advice)
        say(f"The ranks' stacks, innermost call last:\n{stacks}")

    def _fail(self, failure: Failure) -> None:
        self._failures.add(failure)
        if not failure.is_echo:
            self._abort()
        elif not self._orders:
            self._abort_at = min(self._abort_at, time.monotonic() + ECHO_WAIT)

    def _abort(self) -> None:
        self._order("abort", self._settings.failure_grace, LATECOMER_WAIT)

    def _order(self, order: str, grace: float, latecomer_wait: float) -> None:
        now = time.monotonic()
        self._hang_watch, self._abort_at = None, math.inf
        self._arrival_deadline = min(self._arrival_deadline, now + latecomer_wait)
        if order in self._orders or "abort" in self._orders:
            return
        if not self._orders:
            self._ending_deadline = now + grace + REPORT_MARGIN
        self._orders.append(order)
        self._tell_all(order)

    def _restart(self) -> None:
        self._restarts_left -= 1
        self._restarting = set(self._link.hosts)
        self._tell_all("restart", reason=self._reason())
        self._begin_attempt(set(self._link.hosts))

    def _decide(self) -> None:
        self._decided, self._hang_watch, verdict = True, None, Verdict(0)
        if self._orders[:1] == ["stop"]:
            verdict = Verdict(STOPPED)
        elif self._failures:
            verdict = Verdict(self._failures.cause.exit_code, self._reason())
        elif not self._has_model:
            self._journal.warn("No host wrote to its model folder, so the job leaves no model.")
        self._tell_all("verdict", exit_code=verdict.exit_code, reason=verdict.reason)

    def _reason(self) -> str:
        cause = self._failures.cause
        if not cause.is_echo or not self._left:
            return self._with_network_remedy(cause.reason)
        from .diagnose.remedies import LEFT_EARLY, UNEVEN_RANKS

        ranks = name_ranks(rank for own in self._left.values() for rank in own)
        hosts = name_hosts(self._left).partition(" ")[2]
        headline = f"{ranks} on {hosts} finished while another rank still waited in a collective."
        echo = cause.reason.replace(f"\n{LEFT_EARLY}", "")
        return clip(f"{headline}\n{UNEVEN_RANKS}\n{echo}", MAX_REASON_LENGTH)

    def _with_network_remedy(self, reason: str) -> str:
        if len(self._link.hosts) == 1 or not find_efa_devices():
            return reason
        from .diagnose.remedies import with_efa_remedy

        return with_efa_remedy(reason)

    def _never_arrived(self, absent: set[str]) -> Failure:
        return Failure(
            f"{name_hosts(absent)} did not join the job within "
            f"{self._settings.start_timeout:g} s (trainshed_start_timeout).\n"
            "The likely cause is a security group that does not let the job's hosts reach each "
            f"other, here {self._link.leader} on port {self._settings.link_port}."
        )

    def _tell_all(self, kind: str, **fields: Any) -> None:
        for host in self._link.hosts:
            self._link.send(host, kind, **fields)
