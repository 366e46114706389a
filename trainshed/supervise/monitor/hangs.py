"""The leader's watch for a job in which nothing moves on any host."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...contract.settings import Settings
from ..diagnose.failure import name_ranks
from ..link.messages import Sampled

SPINNING = "(it keeps a core busy without moving on)"
_LEAST_STILL_SAMPLES = 3
_IN_COLLECTIVE = (
    r"(?i)distributed|horovod|barrier|all_?(reduce|gather)|bcast|broadcast|recv|\.backward\("
)


class Hang(NamedTuple):
    seconds: float
    places: str
    """A line for each group of ranks, with the one that the others wait for first."""
    stacks: str
    must_end: bool


def is_in_collective(stack: str) -> bool:
    return re.search(_IN_COLLECTIVE, stack) is not None


def check_interval(settings: Settings) -> float:
    """How often the hosts look for movement."""
    limits = [limit for limit in (settings.hang_warning, settings.hang_timeout) if limit]
    return min(30.0, max(0.1, min(limits) / 20)) if limits else math.inf


class HangWatch:
    """Hosts report output and steps unasked. Stacks cost more, so they wait for a silence."""

    def __init__(self, hosts: Sequence[str], settings: Settings, now: float) -> None:
        self._hosts = hosts
        self._settings = settings
        self._interval = check_interval(settings)
        self._awaited: set[str] = set()
        self._answers: dict[str, Sampled] = {}
        self.moved(now)

    @property
    def deadline(self) -> float:
        """When the next round of samples is due."""
        return math.inf if self._awaited else self._next_round

    def moved(self, now: float) -> None:
        self._still_since = now
        self._next_round = now + 2 * self._interval
        self._still_samples = 0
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
        if self._awaited:
            return None
        self._next_round = max(self._next_round, now + self._interval)
        self._still_samples += 1
        has_stacks = any(each.stacks for each in self._answers.values())
        if self._still_samples <= _LEAST_STILL_SAMPLES or not has_stacks:
            return None
        still = now - self._still_since
        must_end = 0 < self._settings.hang_timeout <= still
        must_warn = 0 < self._settings.hang_warning <= still and not self._has_warned
        if not must_end and not must_warn:
            return None
        self._has_warned = True
        stacks = self._describe_groups()
        places = [stack.partition("\n")[0] for stack in stacks]
        return Hang(still, "\n".join(places), "\n".join(stacks), must_end)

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
