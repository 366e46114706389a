"""Lays the evidence out as a page."""

import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from ... import __version__
from ...contract.cluster import in_rank_order
from ...contract.errors import JobError
from ...contract.record import Event
from ..handle import JobHandle
from ..terminal import billable_time, clock_time, plain
from .charts import COLOURS, MAX_CHARTS, Chart, charts
from .evidence import Evidence, gather

FORMAT = 1
_MAX_EVENTS = 200
_STYLES = {"failure": "bad", "warning": "warning"}


class Mark(NamedTuple):
    percent: float
    elapsed: str
    text: str
    kind: str


def report_on(job: JobHandle, path: Path) -> Path:
    return write_report(gather(job), path)


def write_report(evidence: Evidence, path: Path) -> Path:
    try:
        path.write_text(_render(evidence), "utf-8", "replace")
    except OSError as error:
        raise JobError(f"{path} cannot be written: {error.strerror}.") from None
    return path


def _render(evidence: Evidence) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda v: plain(v) if isinstance(v, str) and not isinstance(v, Markup) else v,
    )
    templates.filters["number"] = lambda v: f"{v:,}" if isinstance(v, int) else f"{v:,.6g}"
    records = [evidence.records[host] for host in in_rank_order(evidence.records)]
    all_charts = _all_charts(evidence)
    shown = list(itertools.islice(all_charts, MAX_CHARTS))
    too_many = [f"Only {MAX_CHARTS} charts are drawn."] if next(all_charts, None) else []
    lanes = {"SageMaker": evidence.phases, **{record.host: record.timeline for record in records}}
    times = [event.time for events in lanes.values() for event in events]
    start, end = min(times, default=0), max(times, default=0)
    peaks = [worker.peak_memory_kib for record in records for worker in record.workers]
    return templates.get_template("page.html").render(
        format=FORMAT,
        version=__version__,
        status=evidence.status,
        facts=_facts(evidence, start, end),
        notes=evidence.notes + too_many,
        records=records,
        results=evidence.results or evidence.status.metrics or evidence.from_frameworks.results,
        curves=[chart for chart in shown if not chart.is_throughput],
        throughput=[chart for chart in shown if chart.is_throughput],
        colours=COLOURS,
        lanes={name: _marks(events, start, end) for name, events in lanes.items() if events},
        duration=clock_time(end - start),
        most_memory=max(peaks, default=0) or 1,
        log_ends={host: evidence.log_ends[host] for host in in_rank_order(evidence.log_ends)},
    )


def _all_charts(evidence: Evidence) -> Iterator[Chart]:
    """Each name is drawn once, and what the user has defined comes before what we recognise."""
    found = evidence.from_frameworks.by_axis.items()
    drawn = {"step"}
    for axis, metrics in (("step", evidence.by_step), ("log line", evidence.by_line), *found):
        yield from charts({name: metrics[name] for name in metrics if name not in drawn}, axis)
        drawn.update(metrics)


def _facts(evidence: Evidence, start: float, end: float) -> dict[str, object]:
    facts: dict[str, object] = {"Hosts": evidence.status.hosts}
    for record in itertools.islice(evidence.records.values(), 1):
        facts["Program"] = record.plan.get("program")
        facts["Processes"] = record.plan.get("world_size")
        facts["Versions"] = ", ".join(map(" ".join, record.versions.items()))
    if start:
        facts["Started"] = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(start))
        facts["Duration"] = clock_time(end - start)
    facts.update(evidence.hardware)
    facts["Billable time"] = billable_time(evidence.status)
    facts["Model"] = evidence.status.model
    return facts


def _marks(events: Sequence[Event], start: float, end: float) -> list[Mark]:
    if len(events) > _MAX_EVENTS:
        half = _MAX_EVENTS // 2
        gap = f"{len(events) - _MAX_EVENTS:,} events are left out here."
        events = [*events[:half], Event(time=events[half].time, event=gap), *events[-half:]]
    return [
        Mark(
            percent=round(100 * (event.time - start) / ((end - start) or 1), 2),
            elapsed=clock_time(event.time - start),
            text=event.event,
            kind=_STYLES.get(event.kind, ""),
        )
        for event in events
    ]
