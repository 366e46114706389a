"""Puts short examples together, so that every step has about as many tokens."""

import bisect

import numpy as np

_WINDOW = 20_000
"""Examples are fitted together only among this many, which keeps the search quick."""


def pack(lengths: "np.ndarray", room: int, seed: int) -> list["np.ndarray"]:
    """The examples of each row. They are drawn from the whole data set, which may be sorted."""
    order = np.random.default_rng(seed).permutation(len(lengths))
    rows = []
    for start in range(0, len(order), _WINDOW):
        window = order[start : start + _WINDOW]
        rows += [window[row] for row in _best_fit_decreasing(lengths[window], room)]
    return rows


def _best_fit_decreasing(lengths: "np.ndarray", room: int) -> list[list[int]]:
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # Each row's free room and its number, in order.
    for example in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[example])
        tightest = bisect.bisect_left(gaps, (length, 0))
        if tightest < len(gaps):
            free, row = gaps.pop(tightest)
        else:
            free, row = room, len(rows)
            rows.append([])
        rows[row].append(example)
        bisect.insort(gaps, (free - length, row))
    return rows
