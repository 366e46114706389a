"""What happened on this host, for the log, the file of events and the job record."""

import contextlib
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..contract.record import Event, EventKind, FailureEntry, FindingEntry
from .diagnose.failure import Failure
from .link.messages import Finding
from .log import masked, say

_MOST_EVENTS = 5000
_MOST_FAILURES = 64


class Journal:
    def __init__(self, events_file: Path) -> None:
        self.timeline: list[Event] = []
        self.failures: dict[str, FailureEntry] = {}
        self.warnings: list[str] = []
        self.findings: list[FindingEntry] = []
        self.stacks = ""
        self.restarts = 0
        self._events_file = events_file

    def remember(self, text: str, kind: EventKind = "note", pids: Sequence[int] = ()) -> None:
        """Adds an event, and leaves the log alone."""
        event = Event(round(time.time(), 3), masked(text), kind, list(pids))
        self.timeline.append(event)
        del self.timeline[_MOST_EVENTS // 2 : -_MOST_EVENTS // 2]
        # A full disk is the workers' trouble to report.
        with contextlib.suppress(OSError), self._events_file.open("a") as file:
            file.write(json.dumps(vars(event)) + "\n")

    def tell(self, text: str, kind: EventKind = "note", pids: Sequence[int] = ()) -> None:
        self.remember(text, kind, pids)
        say(text)

    def warn(self, warning: str) -> None:
        self.warnings.append(masked(warning))
        self.tell(f"Warning: {warning}", "warning")

    def keep_warnings(self, warnings: Iterable[str]) -> None:
        """For those that are already in the log."""
        for warning in map(masked, warnings):
            if warning not in self.warnings:
                self.warnings.append(warning)

    def add_finding(self, finding: Finding, is_logged: bool) -> None:
        """Every host's record has it, and one host's log."""
        topic, text, host, ranks, function = finding
        now = round(time.time(), 3)
        self.findings.append(FindingEntry(now, topic, masked(text), host, ranks, masked(function)))
        (self.tell if is_logged else self.remember)(f"Finding: {text}", "finding")

    def add_failure(self, failure: Failure, detail: str) -> bool:
        """Whether this is the first that is heard from its source."""
        source = failure.source or failure.reason
        is_new = source not in self.failures
        self.failures[source] = FailureEntry(self.restarts, failure.reason, detail)
        if len(self.failures) > _MOST_FAILURES:
            del self.failures[next(iter(self.failures))]
        return is_new
