"""The last value of each of a job's metrics, wherever it has reported them."""

import re
from collections.abc import Iterable

from ..handle import JobHandle
from .evidence import Evidence, Series, gather

_VALUE = r"""['"]?(?:=|: ?)['"]?[-+]?(nan|inf|[\d.])"""


def final_metrics(job: JobHandle) -> dict[str, float]:
    return last_values(gather(job))


def last_values(evidence: Evidence) -> dict[str, float]:
    """A curve keeps only finite points, so one that has ended in NaN has no last value."""
    frameworks = evidence.from_frameworks
    values: dict[str, float] = {}
    for curves in frameworks.by_axis.values():
        values |= _ends(curves)
    values |= frameworks.results | _ends(evidence.by_line) | _ends(evidence.by_step)
    lines = [line for end in evidence.log_ends.values() for line in end]
    values = {name: value for name, value in values.items() if not _has_diverged(name, lines)}
    values.pop("percent_done", None)
    values.pop("seconds_left", None)
    return values | evidence.results


def _ends(curves: dict[str, Series]) -> dict[str, float]:
    return {name: series[max(series)] for name, series in curves.items() if series}


def _has_diverged(name: str, lines: Iterable[str]) -> bool:
    mentions = re.findall(rf"(?i)(?<![\w/]){re.escape(name)}{_VALUE}", "\n".join(lines))
    return bool(mentions) and mentions[-1].isalpha()
