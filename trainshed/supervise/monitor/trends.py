"""Findings from one host's course over time: what will run out, and saves that take too long."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..link.messages import Finding
from .account import duration
from .samples import Save
from .usage import Level

LEAST_SAVING = 0.2
_LEAST_SECONDS = 60.0
_QUARTERS = 4


class _Outlook(NamedTuple):
    watched: float
    """For how many seconds the growth must have been steady."""
    horizon: float
    least_full: float


# Growth often ends by itself: a data set is loaded, a cache is warm, old checkpoints are deleted.
# So the further off the end is, the more evidence it takes.
_BEFORE_TRAINING = [_Outlook(60, 120, 0)]
_IN_TRAINING = [_Outlook(60, 900, 0), _Outlook(600, 3600, 0.5), _Outlook(6000, 6 * 3600, 0.5)]
LONGEST_WATCH = _IN_TRAINING[-1].watched
_FIRST_STEPS = 40.0
"""Seconds in which training makes its activations, gradients and optimizer state, once."""


def find_memory_running_out(host: str, levels: Sequence[Level], trained: float) -> Finding | None:
    """`trained` is for how many seconds the ranks have been training."""
    if not (evidence := _running_out(levels, trained)):
        return None
    advice = (
        "Look for something that each step keeps, such as a list of tensors, or use an instance "
        "with more memory."
    )
    return Finding("memory", f"Memory on {host} {evidence} {advice}", host)


def find_disk_running_out(
    host: str, folder: str, levels: Sequence[Level], trained: float
) -> Finding | None:
    if not (evidence := _running_out(levels, trained)):
        return None
    advice = "Keep fewer checkpoints, or give the job a larger volume (sagemaker.volume_gb)."
    return Finding("disk", f"The disk of {folder} on {host} {evidence} {advice}", host)


def find_slow_saves(
    host: str, rank: int, saves: Sequence[Save], began: float, now: float
) -> Finding | None:
    """`began` is when the rank began to train. Only saves that training has followed are given."""
    if len(saves) < 2 or now - began < _LEAST_SECONDS:
        return None
    # At least the last three, each with the training before it.
    since = min(now - _LEAST_SECONDS, saves[-4].end if len(saves) > 3 else began)
    recent = [save for save in saves if save.begin >= since]
    lengths = sorted(save.end - save.begin for save in recent)
    if len(recent) < 2:
        return None
    usual = lengths[(len(lengths) - 1) // 2]  # One that was slow by chance must not decide.
    share = min(sum(lengths), 2 * usual * len(lengths)) / (now - since)
    if share < LEAST_SAVING:
        return None
    place, interval = recent[-1].place, (recent[-1].end - recent[0].end) / (len(recent) - 1)
    text = (
        f"Rank {rank} on {host} spends {share:.0%} of the time saving, in {place}: about "
        f"{duration(usual)} every {duration(interval)}. Save less often, or in the background."
    )
    return Finding("slow_saves", text, host, [rank], place.function)


def _running_out(levels: Sequence[Level], trained: float) -> str | None:
    last = levels[-1]
    fullness = last.used / ((last.used + last.free) or 1)
    settled = trained - _FIRST_STEPS
    outlooks = _BEFORE_TRAINING + [each for each in _IN_TRAINING if each.watched <= settled]
    for outlook in outlooks:
        rate = _steady_growth(levels, outlook.watched)
        if rate and fullness >= outlook.least_full and last.free / rate <= outlook.horizon:
            return (
                f"will run out in about {duration(last.free / rate)} at the present rate: its use "
                f"has grown by {_size(60 * rate)} a minute for {duration(outlook.watched)}, and "
                f"{_size(last.free)} are left."
            )
    return None


def _steady_growth(levels: Sequence[Level], seconds: float) -> float:
    """In bytes a second, or zero. It goes by each quarter's lowest, since use rises and falls."""
    start = levels[-1].time - seconds
    if levels[0].time > start:
        return 0.0
    watched = [level for level in levels if level.time > start]
    turns = itertools.groupby(
        watched, lambda level: min(_QUARTERS - 1, _QUARTERS * (level.time - start) // seconds)
    )
    floors = [min(quarter, key=lambda level: level.used) for _, quarter in turns]
    if len(floors) < _QUARTERS:
        return 0.0
    growth = floors[-1].used - floors[0].used
    # The last reading shows whether it has levelled off within the last quarter.
    rises = [b.used - a.used for a, b in itertools.pairwise([*floors, levels[-1]])]
    is_steady = growth > 0 and min(rises) >= growth / (_QUARTERS - 1) / 3
    is_own = watched[-1].own - watched[0].own >= growth / 2
    return growth / (floors[-1].time - floors[0].time) if is_steady and is_own else 0.0


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
