"""The leader's part in findings: it compares all hosts' ranks, and lets each finding out once."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..link.messages import Finding, LeastBlocked, RankSlice
from .activities import Activity, Place
from .stragglers import Rank, Slice, find_slow_loader, find_slow_ranks, merged

_SLICES = 6
_SLICES_OF_A_SHORT_JOB = 3
_STALE_AFTER = 25.0
_STARTING = 0.25
_MOST_OF_A_TOPIC = 3
_OF_THE_SCRIPT = ("slow_data", "slow_saves", "unused_gpus", "idle_gpus")
"""Every host would say the same."""
_MOST_KNOWN_PLACES = 5000


@dataclass
class _Heard:
    at: float = 0.0
    turn: int = 0
    has_joined: bool = False
    blocked: float = 0.0
    slices: deque[Slice] = field(default_factory=lambda: deque(maxlen=_SLICES))
    long_slices: deque[Slice] = field(default_factory=lambda: deque(maxlen=_SLICES))
    """For a job whose steps do not fit in a short one."""


class Review:
    def __init__(self) -> None:
        self._ranks: dict[tuple[int, str], _Heard] = {}
        self._places: dict[Place, Place] = {}
        """So that the ranks share one copy of each."""
        self._reviewed_turn = 0
        self._admitted: list[Finding] = []

    def restart(self) -> None:
        self._ranks.clear()
        self._reviewed_turn = 0

    def add(self, host: str, message: RankSlice, now: float) -> Iterator[Finding | LeastBlocked]:
        heard = self._ranks.setdefault((message.rank, host), _Heard())
        heard.at, heard.turn = now, message.turn
        heard.has_joined, heard.blocked = message.has_joined, message.blocked
        shares = self._shares(message.places)
        own = Slice(shares, self._shares(message.loader_places), message.is_gpu_bound)
        if heard.slices or (shares and own.share(Activity.STARTING) < _STARTING):
            heard.slices.append(own)
        if message.turn % _SLICES == 0 and len(heard.slices) == _SLICES:
            heard.long_slices.append(merged(heard.slices))
        turn = min(each.turn for each in self._live().values())
        if turn > self._reviewed_turn:
            self._reviewed_turn = turn
            yield from self._review(_SLICES)

    def conclude(self) -> Iterator[Finding | LeastBlocked]:
        """A job may be over before a whole minute of it has been seen."""
        return self._review(_SLICES_OF_A_SHORT_JOB)

    def admit(self, finding: Finding) -> bool:
        """Whether it is news."""
        if Counter(each.topic for each in self._admitted)[finding.topic] >= _MOST_OF_A_TOPIC:
            return False
        if any(_is_same(finding, each) for each in self._admitted):
            return False
        self._admitted.append(finding)
        return True

    def _live(self) -> dict[tuple[int, str], _Heard]:
        latest = max((each.at for each in self._ranks.values()), default=0)
        return {key: each for key, each in self._ranks.items() if latest - each.at < _STALE_AFTER}

    def _review(self, least_slices: int) -> Iterator[Finding | LeastBlocked]:
        live = self._live()
        if blocked := [each.blocked for each in live.values() if each.blocked]:
            # The slowest rank may be blocked too briefly to be seen there at all.
            has_all = all(each.blocked or not each.has_joined for each in live.values())
            yield LeastBlocked(min(blocked) if has_all else 0.0)
        joined = {key for key, each in live.items() if each.has_joined}
        if len({rank for rank, _ in joined}) < len(joined):
            joined.clear()  # There are several teams, and no telling who waits for whom.
        minutes = {key: each.slices for key, each in live.items()}
        longer = {key: each.long_slices for key, each in live.items()}
        for slices, least in ((minutes, least_slices), (longer, _SLICES)):
            count = min(map(len, slices.values()), default=0)
            if count < least:
                continue
            ranks = [Rank(*key, list(slices[key])[-count:]) for key in sorted(slices)]
            team = [rank for rank in ranks if (rank.number, rank.host) in joined]
            if finding := find_slow_loader(ranks) or find_slow_ranks(team):
                yield finding
                return

    def _shares(self, rows: Sequence[Sequence[Any]]) -> dict[Place, float]:
        if len(self._places) > _MOST_KNOWN_PLACES:
            self._places.clear()
        shares = {}
        for activity, function, file, line, callers, share in rows:
            if activity in Activity._value2member_map_:
                place = Place(Activity(activity), function, file, line, callers)
                shares[self._places.setdefault(place, place)] = share
        return shares


def _is_same(one: Finding, other: Finding) -> bool:
    if {one.topic, other.topic} <= {"slow_rank", "slow_host"}:
        return bool({*one.ranks} & {*other.ranks})
    return one.topic == other.topic and (one.topic in _OF_THE_SCRIPT or one.host == other.host)
