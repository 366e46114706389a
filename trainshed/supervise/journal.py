"""What happened on this host, as the log tells it and the job record keeps it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .diagnose.failure import Failure
from .log import masked, say

_MOST_ENTRIES = 5000
_MOST_FAILURES = 64


@dataclass
class Story:
    timeline: list[dict[str, Any]] = field(default_factory=list)
    failures: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    stacks: str = ""
    """Every rank's, from when the job was last found hung. Only the leader has them."""
    restarts: int = 0
    network: dict[str, Any] | None = None

    def remember(self, event: str) -> None:
        self.timeline.append({"time": round(time.time(), 3), "event": masked(event)})
        del self.timeline[_MOST_ENTRIES // 2 : -_MOST_ENTRIES // 2]

    def tell(self, event: str) -> None:
        self.remember(event)
        say(event)

    def warn(self, warning: str) -> None:
        self.warnings.append(masked(warning))
        self.tell(f"Warning: {warning}")

    def keep_warnings(self, warnings: Iterable[str]) -> None:
        """For those that are already in the log."""
        for warning in map(masked, warnings):
            if warning not in self.warnings:
                self.warnings.append(warning)

    def add_failure(self, failure: Failure, detail: str) -> bool:
        """Whether this is the first that is heard from its source."""
        source = failure.source or failure.reason
        is_new = source not in self.failures
        self.failures[source] = {
            "attempt": self.restarts,
            "reason": failure.reason,
            "detail": detail,
        }
        if len(self.failures) > _MOST_FAILURES:
            del self.failures[next(iter(self.failures))]
        return is_new
