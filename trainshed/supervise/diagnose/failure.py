"""Failures as the hosts tell each other of them, and which of several is the cause."""

import math
import signal
from collections.abc import Iterable
from typing import NamedTuple

from ...contract.cluster import in_rank_order
from ...contract.verdict import FAILED, MAX_REASON_LENGTH
from ..log import masked

MAX_HEADLINE_LENGTH = 500
_LOSS_OUTRANKS = 1.0
"""Ranks may notice that a host is gone this many seconds before the link does."""


class Failure(NamedTuple):
    reason: str
    exit_code: int = FAILED
    is_echo: bool = False
    """Set when the error only shows that some other process had already failed."""
    can_retry: bool = False
    source: str = ""
    """A later account from the same source replaces this one, and keeps its place."""

    @property
    def headline(self) -> str:
        return self.reason.splitlines()[0]


class Failures:
    def __init__(self) -> None:
        self._by_source: dict[str, Failure] = {}
        self._first_heard = math.inf
        self._loss: Failure | None = None

    def __bool__(self) -> bool:
        return bool(self._by_source)

    def add(self, failure: Failure, now: float) -> None:
        self._first_heard = min(self._first_heard, now)
        self._by_source[failure.source or failure.reason] = failure

    def add_loss(self, host: str, why: str, now: float) -> None:
        loss = Failure(f"Host {host} was lost: {why}.")
        if now - self._first_heard < _LOSS_OUTRANKS:
            self._loss = self._loss or loss
        self.add(loss, now)

    @property
    def cause(self) -> Failure:
        failures = list(self._by_source.values())
        return self._loss or next((each for each in failures if not each.is_echo), failures[0])


def failure_at(place: str, account: str) -> Failure:
    """The account's first line and the place come first; the rest is cut to fit."""
    headline, _, detail = masked(account).strip().partition("\n")
    reason = f"{clip(headline, MAX_HEADLINE_LENGTH)} [{place}]\n{detail}".strip()
    return Failure(clip(reason, MAX_REASON_LENGTH))


def name_hosts(hosts: Iterable[str], most: int = 8) -> str:
    names = in_rank_order(hosts)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "Rank 2" and "Ranks 0-1, 3"."""
    numbers = sorted(set(ranks))
    spans: list[list[int]] = []
    for rank in numbers:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    texts = (str(first) if first == last else f"{first}-{last}" for first, last in spans)
    return f"{'Ranks' if len(numbers) > 1 else 'Rank'} {', '.join(texts)}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
