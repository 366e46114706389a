"""Names the hosts that are slower than the others. This imports no framework."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Measured(NamedTuple):
    rank: int
    host: str
    device: str
    checked_bytes: int
    gflops: float
    links_gb_per_second: list[float]


def slow_hosts(ranks: Sequence[Measured], ratio: float) -> dict[str, str]:
    """Each with what is slow about it, the slowest first."""
    speeds = {f"{each.device} of rank {each.rank}": (each.host, each.gflops) for each in ranks}
    # A slow host drags down one link of each neighbour, but both of its own.
    links = {
        f"network of rank {each.rank}": (each.host, max(each.links_gb_per_second))
        for each in ranks
        if len(each.links_gb_per_second) > 1
    }
    found: dict[str, str] = {}
    for share, host, what in sorted([*_shares(speeds), *_shares(links)]):
        if share < ratio:
            found.setdefault(host, f"the {what} has {share:.0%} of the others' speed")
    return found


def _shares(figures: Mapping[str, tuple[str, float]]) -> list[tuple[float, str, str]]:
    shares = []
    for what, (host, figure) in figures.items():
        others = [value for name, (_, value) in figures.items() if name != what]
        if others:
            shares.append((figure / statistics.median(others), host, what))
    return shares
