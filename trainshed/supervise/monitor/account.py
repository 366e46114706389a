"""Splits a host's wall time into parts that add up to it."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...contract.record import PARTS, Account
from ..process.tree import read_text

Parts = dict[str, float]
"""Seconds, under the keys of PARTS."""

_TRAINING = ("computing", "data", "ranks")
_NOISE = 0.05
"""Ranks that do the same differ by up to this share of their samples."""
_OF_MODELS = {
    "starting": "starting",
    "computing": "computing",
    "evaluating": "computing",
    "data": "data",
    "waiting": "ranks",
    "saving": "saving",
}
_PEAK_TERAFLOPS = {
    # Dense, in 16 bits. The first name that fits counts.
    "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989,
    "A100": 312, "A10G": 70, "L40S": 362, "L4": 121, "V100": 125, "T4": 65,
}  # fmt: skip


class RankTime(NamedTuple):
    parts: Parts
    blocked: float = 0.0
    """The share of `sampled` in calls that may compute, or may wait for other ranks."""
    sampled: float = 0.0
    flops: float = 0.0
    step_seconds: float = 0.0
    """Only a built-in model knows these two."""

    def with_waits_in(self, seen: "RankTime | None") -> "RankTime":
        """A model cannot time the waits that its GPU does for it, but samples show them."""
        if not seen or not seen.sampled:
            return self
        untimed = seen.blocked - self.parts["ranks"] / seen.sampled
        return self._replace(blocked=untimed, sampled=seen.sampled)


class Stint:
    """The time in which one attempt's workers ran, in Unix times."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.ended = math.inf
        self.ranks: list[RankTime] = []
        self.least_blocked = 1.0
        """Of all the job's ranks. Whoever is blocked for longer was waiting for that one."""
        self.saved_at = 0.0
        """When any host last wrote a checkpoint."""


def make_account(
    start: float, ready: float | None, stints: Sequence[Stint], end: float, gpu: str
) -> Account:
    """`ready` is when the code had been fetched and installed, if it ever was."""
    parts = dict.fromkeys(PARTS, 0.0)
    ready = ready or end
    parts["installing"] = ready - start
    parts["hosts"] = (stints[0].began if stints else end) - ready
    for stint, following in zip(stints, [*stints[1:], None], strict=False):
        ended = min(stint.ended, end)
        own = _mean_parts(stint, ended - stint.began)
        if following:
            _mark_repeated(own, ended - stint.saved_at)
            own["starting"] += following.began - ended
        else:
            own["ranks"] += end - ended  # The other hosts were still at work.
        parts = {name: parts[name] + own[name] for name in PARTS}
    # The clock may have been set back meanwhile.
    rounded = {name: round(max(0.0, seconds), 3) for name, seconds in parts.items()}
    ranks = [rank for stint in stints for rank in stint.ranks]
    is_exact = bool(ranks) and all(rank.step_seconds for rank in ranks)
    return Account(round(sum(rounded.values()), 3), rounded, is_exact, _utilisation(ranks, gpu))


def read_model_times(path: Path, began: float) -> RankTime | None:
    """A built-in model's own clock, unless it has taken no step."""
    for _ in range(3):  # It is rewritten in place.
        try:
            times = json.loads(read_text(path))
        except ValueError:
            continue
        parts = dict.fromkeys(PARTS, 0.0)
        parts["starting"] = max(0.0, times["began"] - began)
        for name, part in _OF_MODELS.items():
            parts[part] += times[name]
        steps = times["computing"] + times["data"] + times["waiting"]
        return RankTime(parts, flops=times["flops"], step_seconds=steps) if steps else None
    return None


def describe(account: Account) -> str:
    """For the log."""
    largest_first = sorted(account.parts.items(), key=lambda part: -part[1])
    shares = [
        f"{seconds / account.seconds:.0%} {PARTS[name]}"
        for name, seconds in largest_first
        if seconds >= account.seconds / 200 > 0
    ]
    text = f"Where this host's {duration(account.seconds)} went: {', '.join(shares)}."
    return f"{text} MFU {account.mfu:.1%}." if account.mfu else text


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _mean_parts(stint: Stint, seconds: float) -> Parts:
    mean = dict.fromkeys(PARTS, 0.0)
    for rank in stint.ranks:
        own = dict.fromkeys(PARTS, 0.0) | rank.parts
        if (excess := rank.blocked - stint.least_blocked) > _NOISE:
            _move(own, "computing", "ranks", excess * rank.sampled)
        scale = min(1.0, seconds / (sum(own.values()) or 1))
        for name in own:
            mean[name] += scale * own[name] / len(stint.ranks)
    mean["unknown"] += max(0.0, seconds - sum(mean.values()))
    return mean


def _mark_repeated(parts: Parts, unsaved: float) -> None:
    """The next attempt does again what was done since the last checkpoint."""
    after_start = sum(parts.values()) - parts["starting"]
    lost = min(1.0, max(0.0, unsaved) / after_start) if after_start > 0 else 0.0
    for name in (*_TRAINING, "unknown"):
        _move(parts, name, "repeated", lost * parts[name])


def _move(parts: Parts, source: str, target: str, seconds: float) -> None:
    seconds = min(seconds, parts[source])
    parts[source] -= seconds
    parts[target] += seconds


def _utilisation(ranks: Sequence[RankTime], gpu: str) -> float | None:
    """MFU: the model's FLOPs in each second of its steps, as a share of the GPU's peak."""
    peak, flops = _peak_flops(gpu), sum(rank.flops for rank in ranks)
    if not peak or not flops:
        return None
    return round(flops / sum(rank.step_seconds for rank in ranks) / peak, 4)


def _peak_flops(gpu: str) -> float:
    words = f" {gpu.replace('-', ' ')} "
    return next((1e12 * peak for name, peak in _PEAK_TERAFLOPS.items() if f" {name} " in words), 0)
