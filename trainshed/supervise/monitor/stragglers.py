"""Finds a slow rank, a slow host or a slow data loader in the ranks' last minute of samples.

Whole steps take equally long on all ranks, so a slow rank is one that waits least.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from ..diagnose.failure import name_ranks
from ..link.messages import Finding
from .activities import WAITS, Activity, Place

LEAST_LAG = 0.2
"""Of the wall time. NVIDIA's detector calls a rank slow at 0.25, and samples are not exact."""
LEAST_DATA_WAIT = 0.3
_WORK = (Activity.COMPUTING, Activity.DATA)
_LEAST_SAME_PROGRAM = 0.5
_FLAT_OUT = 0.85
_TRACE = 0.01

Shares = Mapping[Place, float]


class Slice(NamedTuple):
    """Ten seconds or more of one rank."""

    shares: Shares
    loader_shares: Shares
    """Of its loader's workers' time. What is missing from the whole was idle."""
    is_gpu_bound: bool = False
    """Then the host runs ahead of its GPUs, and what it spends time on costs nothing."""

    def share(self, *activities: Activity) -> float:
        return sum(share for place, share in self.shares.items() if place.activity in activities)


class Rank(NamedTuple):
    number: int
    host: str
    slices: Sequence[Slice]
    """Oldest first. All ranks have as many."""


def merged(slices: Sequence[Slice]) -> Slice:
    return Slice(
        _mean([each.shares for each in slices]),
        _mean([each.loader_shares for each in slices]),
        any(each.is_gpu_bound for each in slices),
    )


def find_slow_ranks(ranks: Sequence[Rank]) -> Finding | None:
    """`ranks` have joined each other."""
    if len(ranks) < 2:
        return None
    work = {rank.number: fmean(each.share(*_WORK) for each in rank.slices) for rank in ranks}
    usual = median_low(work.values())
    others = [rank for rank in ranks if work[rank.number] < usual + LEAST_LAG / 2]
    suspects = [rank for rank in ranks if work[rank.number] >= usual + LEAST_LAG]
    if not suspects:
        return None
    turns = zip(*(rank.slices for rank in others), strict=True)
    theirs = [_mean([each.shares for each in turn]) for turn in turns]
    typical = [Slice(shares, {}) for shares in theirs]
    # What the first rank does and the others never do, such as logging, is the script's design.
    known = {place for shares in theirs for place in shares}
    chores = {
        place
        for rank in suspects
        if rank.number == 0
        for each in rank.slices
        for place in each.shares.keys() - known
    }
    slow = [rank for rank in suspects if _holds_back(rank, others, typical, chores)]
    return _describe_slow(slow, others, ranks, typical, chores) if slow else None


def find_slow_loader(ranks: Sequence[Rank]) -> Finding | None:
    affected = starved = [rank for rank in ranks if _is_starved(rank, LEAST_DATA_WAIT)]
    if len(starved) <= len(ranks) / 2:
        # Of loaders that are equally slow, the one that began last has all the waiting. The other
        # ranks' batches arrive while they wait for that rank.
        affected = [r for r in ranks if sum(merged(r.slices).loader_shares.values()) >= _FLAT_OUT]
        starved = [rank for rank in affected if _is_starved(rank, LEAST_LAG)]
    if not starved or len(affected) <= len(ranks) / 2:
        return None
    slices = [each for rank in starved for each in rank.slices]
    wait = fmean(each.share(Activity.DATA) for each in slices)
    text = f"Training waits for data {wait:.0%} of the time."
    if len(ranks) > 1:
        text += f" Loading cannot keep up on {len(affected)} of {len(ranks)} ranks."
    if workers := _mean([each.loader_shares for each in slices]):
        place, share = _busiest(workers)
        share /= sum(workers.values())
        text += f" The loader's workers spend {share:.0%} of their working time in {place}."
        text += " Raise num_workers if there are idle cores, or prepare the data beforehand."
    else:
        shares = _mean([each.shares for each in slices])
        place, _ = _busiest({p: s for p, s in shares.items() if p.activity is Activity.DATA})
        text += f" The largest part is in {place}."
        text += " Load batches ahead, as a DataLoader with num_workers does, or prepare the data"
        text += " beforehand."
    return Finding("slow_data", text, "", [rank.number for rank in affected], place.function)


def _holds_back(
    rank: Rank, others: Sequence[Rank], typical: Sequence[Slice], chores: set[Place]
) -> bool:
    """Whether the others wait for it step after step, and not only now and then."""
    lags = []
    for turn, (own, usual) in enumerate(zip(rank.slices, typical, strict=True)):
        work = sum(_work(own.shares, but=chores).values())
        lag = min(work - usual.share(*_WORK), usual.share(*WAITS) - own.share(*WAITS))
        is_training = any(len(other.slices[turn].shares) > 1 for other in others) or any(
            place.activity in WAITS and place in usual.shares for place in own.shares
        )
        lags.append(lag if is_training and not own.is_gpu_bound else 0.0)
    return _is_steady(lags, LEAST_LAG) and _runs_the_same(rank, typical)


def _runs_the_same(rank: Rank, typical: Sequence[Slice]) -> bool:
    """A rank with another role, such as an actor beside a learner, is not to be compared."""
    own, usual = merged(rank.slices).shares, merged(typical).shares
    if any(place.activity in WAITS and place in usual for place in own):
        return True
    # The slowest rank may pass through the collectives too quickly to be seen there.
    visited, work = {(place.function, place.file) for place in own}, _work(usual)
    common = sum(share for place, share in work.items() if (place.function, place.file) in visited)
    return common > _LEAST_SAME_PROGRAM * sum(work.values())


def _is_starved(rank: Rank, least: float) -> bool:
    waits = []
    for each in rank.slices:  # A first pass that only reads the data is no training.
        is_training = each.share(Activity.COMPUTING, *WAITS) >= _TRACE
        waits.append(each.share(Activity.DATA) if is_training and not each.is_gpu_bound else 0.0)
    return _is_steady(waits, least)


def _is_steady(losses: Sequence[float], least: float) -> bool:
    """One slice in six may be spent on something else, such as a save."""
    misses = sum(loss < least / 2 for loss in losses)
    return fmean(losses) >= least and misses <= len(losses) // 6


def _describe_slow(
    slow: Sequence[Rank],
    others: Sequence[Rank],
    ranks: Sequence[Rank],
    typical: Sequence[Slice],
    chores: set[Place],
) -> Finding:
    slices = [each for rank in slow for each in rank.slices]
    own = _work(_mean([each.shares for each in slices]), but=chores)
    usual = _work(_mean([each.shares for each in typical]))
    place, excess = _busiest({p: own.get(p, 0) - usual.get(p, 0) for p in {*own, *usual}})
    lag = sum(own.values()) - sum(usual.values())

    numbers, hosts = [rank.number for rank in slow], sorted({rank.host for rank in slow})
    is_one = len(slow) == 1
    is_host = len(hosts) == 1 and not is_one and all(rank.host != hosts[0] for rank in others)
    who = name_ranks(numbers) + (f" on {', '.join(hosts)}" if len(hosts) <= 3 else "")
    takes, spends = ("takes", "spends") if is_one else ("take", "spend")
    mine, theirs = _in_function(own, place), _in_function(usual, place)
    workers = _mean([each.loader_shares for each in slices])
    advice = "Look for larger inputs there, a slow disk, or another program on the same cores."
    if place.activity is Activity.DATA and workers:
        place, _ = _busiest(workers)
        evidence = (
            f"{'waits' if is_one else 'wait'} for data {mine:.0%} of the time, and the others "
            f"{theirs:.0%}. The loader's workers there are busiest in {place}"
        )
    elif excess < lag / 2:
        ratio = sum(own.values()) / max(sum(usual.values()), _TRACE)
        evidence = (
            f"{takes} {ratio:.1f} times as long as the others all over, most of all in {place}"
        )
        advice = "Look for another program on the same cores, or start the job on other machines."
    elif theirs >= _TRACE:
        evidence = f"{takes} {mine / theirs:.1f} times as long as the others in {place}"
    else:
        evidence = f"{spends} {mine:.0%} of the time in {place}, and the others almost none"
    waiters = "rank waits" if len(others) == 1 else f"{len(others)} ranks wait"
    the = "The other" if len(slow) + len(others) == len(ranks) else "Another"
    wait = f"{the} {waiters} for {'it' if is_one else 'them'} {lag:.0%} of the time."
    text = f"{who} {evidence}. {wait} {advice}"
    topic = "slow_host" if is_host else "slow_rank"
    if is_host:
        text = f"{hosts[0]} is slow. {text}"
    return Finding(topic, text, hosts[0] if len(hosts) == 1 else "", numbers, place.function)


def _work(shares: Shares, but: Container[Place] = ()) -> Shares:
    return {p: share for p, share in shares.items() if p.activity in _WORK and p not in but}


def _mean(all_shares: Sequence[Shares]) -> dict[Place, float]:
    mean: dict[Place, float] = defaultdict(float)
    for shares in all_shares:
        for place, share in shares.items():
            mean[place] += share / len(all_shares)
    return dict(mean)


def _in_function(shares: Shares, place: Place) -> float:
    return sum(shares[each] for each in _same_function(shares, place))


def _same_function(places: Iterable[Place], place: Place) -> list[Place]:
    return [each for each in places if each[:3] == place[:3]]


def _busiest(shares: Shares) -> tuple[Place, float]:
    """The busiest line of the busiest function, and that function's share."""
    function = max(shares, key=lambda place: _in_function(shares, place))
    place = max(_same_function(shares, function), key=shares.__getitem__)
    return place, _in_function(shares, place)
