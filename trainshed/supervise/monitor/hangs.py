"""The leader's watch for a job in which nothing moves on any host."""

import enum
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...contract.settings import Settings
from ..diagnose.failure import name_ranks
from ..link.messages import Sampled

if TYPE_CHECKING:
    from .collectives import Blockage

DEFAULT_TIMEOUT = 3600.0
DEADLOCK_TIMEOUT = 60.0
"""For collectives that can never end."""
ABSENCE_TIMEOUT = 300.0
"""For a rank that does nothing at all, while the others wait for it in a collective."""
_TORCH_TIMEOUT = 1800
"""A script that gives its collectives longer than torch would expects long waits."""
SPINNING = "(it keeps a core busy without moving on)"
_LEAST_STILL_SAMPLES = 3
_IN_COLLECTIVE = (
    r"(?i)distributed|horovod|barrier|all_?(reduce|gather)|bcast|broadcast|recv|\.backward\("
)


class Sign(str, enum.Enum):
    """Of life, on a host where no stack has moved."""

    WORK = "work"
    """Computing, reading or writing, clearly outside any collective."""
    DOUBT = "doubt"
    """The same where it may be a wait that spins, or traffic on the network."""
    SLEEP = "sleep"
    POLLING = "polling"
    """Waking between sleeps."""
    DISK = "disk"


class State(str, enum.Enum):
    """Of a rank whose stack stands still."""

    WAITING = "in a collective"
    RECEIVING = "reading from a socket"
    ELSEWHERE = "elsewhere"
    UNKNOWN = "without a stack"


class Hang(NamedTuple):
    seconds: float
    places: str
    """A line for each group of ranks, with the one that the others wait for first."""
    stacks: str
    must_end: bool
    outlook: str
    """For a warning: what will become of the job."""


def is_in_collective(stack: str) -> bool:
    return re.search(_IN_COLLECTIVE, stack) is not None


def check_interval(settings: Settings) -> float:
    """How often the hosts look for movement."""
    timeout = DEFAULT_TIMEOUT if settings.hang_timeout is None else settings.hang_timeout
    intervals = [limit / 20 for limit in (settings.hang_warning, timeout) if limit]
    return max(0.1, min(DEADLOCK_TIMEOUT / 6, *intervals)) if intervals else math.inf


class HangWatch:
    """Hosts report output and steps unasked. Stacks cost more, so they wait for a silence."""

    def __init__(self, hosts: Sequence[str], settings: Settings, now: float) -> None:
        self._hosts = hosts
        self._settings = settings
        self._interval = check_interval(settings)
        self._awaited: set[str] = set()
        self._answers: dict[str, Sampled] = {}
        self.last_blockage = (-math.inf, "")
        """When a collective was last seen to wait, and for whom."""
        self.moved(now)

    @property
    def deadline(self) -> float:
        """When the next round of samples is due."""
        return math.inf if self._awaited else self._next_round

    def moved(self, now: float) -> None:
        self._still_since = now
        self._next_round = now + 2 * self._interval
        self._still_samples = 0
        self._last_signs = dict.fromkeys(Sign, now)
        self._has_warned = False

    def begin_round(self) -> None:
        self._awaited = set(self._hosts)

    def sampled(self, host: str, answer: Sampled, now: float) -> Hang | None:
        """Each hang is found once for a warning, and once more when it must end the job."""
        if host not in self._awaited:
            return None
        self._awaited.remove(host)
        self._answers[host] = answer
        if answer.has_moved:
            self.moved(now)
        self._last_signs |= {sign: now for sign in Sign if sign in answer.signs}
        if self._awaited:
            return None
        # The reason's wording must not depend on which host answered first.
        self._answers = {name: self._answers[name] for name in self._hosts}
        self._next_round = max(self._next_round, now + self._interval)
        self._still_samples += 1
        if blockage := self._blockage():
            self.last_blockage = now, blockage.text
        has_stacks = any(each.stacks for each in self._answers.values())
        if self._still_samples <= _LEAST_STILL_SAMPLES or not has_stacks:
            return None
        still = now - self._still_since
        must_end = self._must_end(blockage, now)
        must_warn = 0 < self._settings.hang_warning <= still and not self._has_warned
        if not must_end and not must_warn:
            return None
        self._has_warned = True
        stacks = self._describe_groups()
        places = [stack.partition("\n")[0] for stack in stacks]
        if blockage:
            places[0] = f"{blockage.text} {places[0]}"
        return Hang(still, "\n".join(places), "\n".join(stacks), must_end, self._outlook())

    def _must_end(self, blockage: "Blockage | None", now: float) -> bool:
        """To end a healthy job is worse than to miss a hang."""

        def without(*signs: Sign) -> float:
            return now - max(self._last_signs[sign] for sign in signs)

        timeout, states = self._settings.hang_timeout, self._states()
        if timeout == 0:
            return False
        holding_up = {rank for rank, state in states.items() if state != State.WAITING}
        is_deadlock = blockage and (blockage.is_mismatch or (blockage.absent and not holding_up))
        if is_deadlock and without(Sign.WORK, Sign.DOUBT) >= DEADLOCK_TIMEOUT:
            return True
        if timeout is not None:
            return without(Sign.WORK) >= timeout
        is_idle = without(Sign.WORK, Sign.DOUBT, Sign.DISK) >= ABSENCE_TIMEOUT
        if is_idle and blockage and blockage.absent and not self._is_planned(blockage, holding_up):
            return True
        # A program that sleeps with nobody waiting for it has asked for just that.
        may_sleep = State.UNKNOWN in states.values() or without(Sign.SLEEP) < 2 * self._interval
        if may_sleep and State.WAITING not in states.values():
            return False
        allowed = max(DEFAULT_TIMEOUT, blockage.call.timeout if blockage else 0)
        return without(Sign.WORK, Sign.DOUBT, Sign.POLLING) >= allowed

    def _is_planned(self, blockage: "Blockage", holding_up: set[int]) -> bool:
        """It may be. Scripts leave chores to rank 0, or behind a barrier to each host's first."""
        firsts = {0}
        if "barrier" in blockage.call.operation or "broadcast" in blockage.call.operation:
            firsts |= {min(ranks) for ranks in self._ranks_by_host().values() if ranks}
        states = {state for rank, state in self._states().items() if rank in holding_up}
        return (
            bool(holding_up & firsts)
            or State.RECEIVING in states
            or blockage.call.timeout > _TORCH_TIMEOUT
        )

    def _blockage(self) -> "Blockage | None":
        from .collectives import Call, find_blockage

        pairs = [(rank, host) for host, own in self._ranks_by_host().items() for rank in own]
        if len(dict(pairs)) < len(pairs):  # Several teams, each with its own numbers.
            return None
        calls = [Call(*row) for answer in self._answers.values() for row in answer.calls]
        return find_blockage(calls, dict(pairs))

    def _states(self) -> dict[int, State]:
        return {
            rank: state
            for answer in self._answers.values()
            for state in State
            for rank in answer.states.get(state, [])
        }

    def _ranks_by_host(self) -> dict[str, list[int]]:
        return {
            host: [rank for ranks in answer.states.values() for rank in ranks]
            for host, answer in self._answers.items()
        }

    def _outlook(self) -> str:
        match self._settings.hang_timeout:
            case None:
                return (
                    f"It is ended after {DEFAULT_TIMEOUT:g} s, unless it may be working or "
                    "sleeping on purpose. trainshed_hang_timeout sets a limit of your own."
                )
            case 0:
                return "trainshed_hang_timeout would end it."
        return ""

    def _describe_groups(self) -> list[str]:
        groups: dict[str, list[int]] = {}
        host_of: dict[int, str] = {}
        for host, answer in self._answers.items():
            for stack, ranks in answer.stacks.items():
                groups.setdefault(stack, []).extend(ranks)
                host_of |= dict.fromkeys(ranks, host)

        def innocence(stack: str) -> tuple[bool, int, bool]:
            # An MPI collective has no frame, so among equals a rank that spins counts as in one.
            return is_in_collective(stack), len(groups[stack]), SPINNING in stack

        texts = []
        for stack in sorted(groups, key=innocence):
            ranks = groups[stack]
            verb = f"on {host_of[ranks[0]]} is" if len(ranks) == 1 else "are"
            texts.append(f"{name_ranks(ranks)} {verb} in {stack}")
        return texts
