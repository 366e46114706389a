"""The leader's watch for a job in which nothing moves on any host."""

import math
import re
import time
from collections.abc import Callable, Sequence

from ...contract.settings import Settings
from ...contract.verdict import MAX_REASON_LENGTH
from ..diagnose.failure import Failure, clip, name_ranks
from ..events import Message

SPINNING = "(it keeps a core busy without moving on)"
_LEAST_STILL_SAMPLES = 3
_MOST_GROUPS = 12
_MOST_STACK_LENGTH = 700
"""With the number of groups, this keeps a host's answer within one message."""
IN_COLLECTIVE = re.compile(
    r"(?i)distributed|horovod|barrier|all_?(reduce|gather)|bcast|broadcast|recv|\.backward\("
)

Groups = dict[str, list[int]]
"""The ranks that have each stack."""


def check_interval(settings: Settings) -> float:
    """How often the hosts look for movement."""
    limits = [limit for limit in (settings.hang_warning, settings.hang_timeout) if limit]
    return min(30.0, max(0.1, min(limits) / 20)) if limits else math.inf


def group_stacks(stacks: dict[int, str]) -> Groups:
    groups: Groups = {}
    for rank, stack in sorted(stacks.items()):
        headline, _, frames = stack.partition("\n")
        inner = (
            frames[-_MOST_STACK_LENGTH:].partition("\n")[2]
            if frames[_MOST_STACK_LENGTH:]
            else frames
        )
        groups.setdefault(f"{clip(headline, 200)}\n{inner}".strip(), []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: len(group[1]))[:_MOST_GROUPS])


class HangWatch:
    """Hosts report output and steps unasked. Stacks cost more, so they wait for a silence."""

    def __init__(
        self, hosts: Sequence[str], settings: Settings, ask_for_samples: Callable[[], None]
    ) -> None:
        self._hosts = hosts
        self._settings = settings
        self._ask_for_samples = ask_for_samples
        self._interval = check_interval(settings)
        self._awaited: set[str] = set()
        self._answers: dict[str, Groups] = {}
        self.moved()

    @property
    def deadline(self) -> float:
        return math.inf if self._awaited else self._next_round

    def moved(self) -> None:
        self._still_since = time.monotonic()
        self._next_round = self._still_since + 2 * self._interval
        self._still_samples = 0
        self._has_warned = False

    def review(self) -> None:
        if time.monotonic() >= self.deadline:
            self._awaited = set(self._hosts)
            self._ask_for_samples()

    def sampled(self, host: str, message: Message) -> tuple[Failure, str, bool] | None:
        """If the job is newly found hung: the reason, all the stacks, and whether it must end."""
        if host not in self._awaited:
            return None
        self._awaited.remove(host)
        self._answers[host] = message["stacks"]
        if message["has_moved"]:
            self.moved()
        if self._awaited:
            return None
        now, settings = time.monotonic(), self._settings
        self._next_round = max(self._next_round, now + self._interval)
        self._still_samples += 1
        still = now - self._still_since
        if self._still_samples <= _LEAST_STILL_SAMPLES or not any(self._answers.values()):
            return None
        must_end = 0 < settings.hang_timeout <= still
        if not must_end and (self._has_warned or not 0 < settings.hang_warning <= still):
            return None
        self._has_warned = True
        return (*self._describe(still), must_end)

    def _describe(self, still: float) -> tuple[Failure, str]:
        groups: Groups = {}
        host_of: dict[int, str] = {}
        for host, own in self._answers.items():
            for stack, ranks in own.items():
                groups.setdefault(stack, []).extend(ranks)
                host_of |= dict.fromkeys(ranks, host)
        # The odd rank is the one that the others wait for.
        # An MPI collective has no frame of its own, so among equals one that spins counts as one.
        order = sorted(
            groups, key=lambda s: (bool(IN_COLLECTIVE.search(s)), len(groups[s]), SPINNING in s)
        )
        lines = []
        for stack in order:
            ranks = groups[stack]
            verb = f"on {host_of[ranks[0]]} is" if len(ranks) == 1 else "are"
            lines.append(f"{name_ranks(ranks)} {verb} in {stack}")
        places = "\n".join(line.partition("\n")[0] for line in lines)
        reason = f"The job hung: nothing has moved for {still:.0f} s. {places}"
        return Failure(clip(reason, MAX_REASON_LENGTH), can_retry=True), "\n".join(lines)
