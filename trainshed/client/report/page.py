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
from ...contract.record import PARTS, Event, FindingEntry, Record
from ..handle import JobHandle
from ..scores import is_quality, main_metric, prominence
from ..terminal import billable_time, clock_time, plain
from .charts import COLOURS, MAX_CHARTS, Chart, charts
from .evidence import Evidence, gather
from .time_use import flame_graph, usage_charts

FORMAT = 1
_MAX_EVENTS = 200
_MAX_HOST_FLAMES = 8
_STYLES = {"failure": "bad", "warning": "warning", "finding": "warning"}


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
    templates.filters["clock"] = clock_time
    records = [evidence.records[host] for host in in_rank_order(evidence.records)]
    all_charts = _all_charts(evidence)
    shown = list(itertools.islice(all_charts, MAX_CHARTS))
    too_many = [f"Only {MAX_CHARTS} charts are drawn."] if next(all_charts, None) else []
    lanes = {"SageMaker": evidence.phases, **{record.host: record.timeline for record in records}}
    times = [event.time for events in lanes.values() for event in events]
    start, end = min(times, default=0), max(times, default=0)
    peaks = [worker.peak_memory_kib for record in records for worker in record.workers]
    curves = sorted(shown, key=lambda chart: min(map(prominence, chart.figures)))
    results = _results(evidence, curves)
    accounts = {record.host: record.account for record in records if record.account}
    sampled = [record for record in records if record.profile]
    flames = {each.host: flame_graph([each]) for each in sampled[:_MAX_HOST_FLAMES]}
    return templates.get_template("page.html").render(
        format=FORMAT,
        version=__version__,
        status=evidence.status,
        facts=_facts(evidence, start, end),
        notes=evidence.notes + too_many,
        records=records,
        findings=_findings(records),
        start=start,
        hyperparameters=evidence.hyperparameters,
        results=results,
        generations=evidence.generations,
        lead=main_metric(results),
        curves=[chart for chart in curves if chart.svg and not chart.is_throughput],
        throughput=[chart for chart in curves if chart.svg and chart.is_throughput],
        accounts=accounts,
        longest=max((account.seconds for account in accounts.values()), default=0) or 1,
        parts=_mean_parts(records),
        part_names=PARTS,
        usage=list(usage_charts(records, start)),
        flame=flame_graph(records),
        host_flames=flames if len(flames) > 1 else {},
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


def _results(evidence: Evidence, shown: Sequence[Chart]) -> dict[str, float]:
    """The job's own final figures, with whatever has no drawing, the most telling first."""
    final = evidence.results or evidence.status.metrics or evidence.from_frameworks.results
    results = {
        name: value
        for chart in shown
        for name, value in chart.figures.items()
        if not chart.svg or (not final and is_quality(name))
    }
    results.update(final)
    return {name: results[name] for name in sorted(results, key=prominence)}


def _findings(records: Sequence[Record]) -> list[FindingEntry]:
    """Each host has them all, unless it was lost."""
    by_text = {each.text: each for record in reversed(records) for each in record.findings}
    return sorted(by_text.values(), key=lambda each: each.time)


def _mean_parts(records: Sequence[Record]) -> dict[str, float]:
    """Each part's share of all the hosts' time, if it is large enough to see."""
    accounts = [record.account for record in records if record.account]
    total = sum(account.seconds for account in accounts) or 1
    shares = {name: sum(each.parts.get(name, 0) for each in accounts) / total for name in PARTS}
    return {name: share for name, share in shares.items() if share >= 0.005}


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
