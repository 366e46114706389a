"""How the ranks of a fit agree on the step at which they save or stop."""

import contextlib
import math
import os
import signal
import sys
import time
from typing import Any

from . import worker
from .teams import Ranks

_VOTING_SHARE = 0.0005
_LONGEST_BETWEEN_VOTES = 2.0


class Ballot:
    """The ranks vote after so many steps that it takes a tiny share of their time."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._gap = self._left = 1
        self._cost = 0.0
        self._ended = time.monotonic()

    @property
    def is_next(self) -> bool:
        return self._left <= 1

    def is_due(self) -> bool:
        self._left -= 1
        return self._left <= 0

    def vote(self, stops: bool, saves: bool) -> tuple[bool, bool]:
        if self._ranks.size == 1:
            return stops, saves
        began = time.monotonic()
        step_time = (began - self._ended) / self._gap
        votes = self._ranks.gather((stops, saves, self._cost, step_time))
        all_stops, all_saves, costs, step_times = zip(*votes, strict=True)
        # The last rank to arrive has waited for nobody, so its time is the vote's own.
        seconds = min(min(costs) / _VOTING_SHARE, _LONGEST_BETWEEN_VOTES)
        steps = math.ceil(seconds / max(*step_times, 1e-6))
        self._gap = self._left = max(1, min(steps, 4 * self._gap))
        self._ended = time.monotonic()
        self._cost = self._ended - began
        return any(all_stops), any(all_saves)


class Sigterm:
    """Notes the signal, which the ranks hear at different moments, until they can vote on it."""

    def __init__(self) -> None:
        self.is_taken = self.was_heard = False
        self._theirs: Any = signal.SIG_DFL
        self._promise = worker.own_file(f"{os.getpid()}.agrees")

    @property
    def has_theirs(self) -> bool:
        return callable(self._theirs)

    def take(self) -> None:
        """Again, if the script has since set a handler."""
        if signal.getsignal(signal.SIGTERM) != self._note:
            self._theirs = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
            self.is_taken = True
            with contextlib.suppress(OSError):
                self._promise.touch()

    def pass_on(self) -> bool:
        """Calls the script's own handler, if it has one."""
        if self.has_theirs:
            self._theirs(signal.SIGTERM, sys._getframe())
        return self.has_theirs

    def hand_back(self) -> None:
        if self.is_taken:
            self._promise.unlink(missing_ok=True)
            self.restore()
            if self.was_heard:
                signal.raise_signal(signal.SIGTERM)

    def restore(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._theirs)

    def _note(self, *_: object) -> None:
        self.was_heard = True
