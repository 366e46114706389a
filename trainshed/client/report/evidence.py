"""What a job left behind, read with suspicion: a script can write anything to these files."""

import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO

from pydantic import TypeAdapter

from ...contract.layout import Layout
from ...contract.record import FORMAT, Event, Record
from ...contract.values import as_float
from ..handle import JobHandle, LogLine, Status, Unavailable
from ..script_metrics import LogReader, Point

MAX_FILE_BYTES = 256 * 2**20
LOG_LINES = 60
_MAX_LINE_LENGTH = 2000
_RECORDS = PurePosixPath(Layout().record("host").parent.relative_to(Layout().output_data))
_HISTORY, _RESULTS = "metrics.jsonl", "results.json"
_GENERATIONS = "generations.json"
_MOST_GENERATIONS = 100
_METRICS_LINE = re.compile(r"metrics: (step=.*)")
_RECORD = TypeAdapter(Record)

Series = dict[float, float]
"""A metric's value at each step. A step that is repeated after a restart keeps its last."""


class FrameworkCurves:
    """Joins the points that a framework's log lines give into curves."""

    def __init__(self) -> None:
        self.by_axis: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(dict))
        self.results: dict[str, float] = {}
        self._last_positions: dict[str, float] = {}

    def add(self, point: Point) -> None:
        if not (abs(point.value) < 1e100 and abs(point.position) < 1e100):
            return
        if point.axis is None:
            self.results[point.name] = point.value
            return
        series = self.by_axis[point.axis][point.name]
        position = point.position
        if position < self._last_positions.get(point.name, position):
            # A restart repeats what followed its checkpoint.
            while series and next(reversed(series)) >= position:
                series.popitem()
        elif series:
            # A Trainer rounds its epoch, so that many lines share one. Each keeps its point.
            position = max(position, math.nextafter(next(reversed(series)), math.inf))
        series[position], self._last_positions[point.name] = point.value, point.position


@dataclass
class Answer:
    text: str
    has_ended: bool


@dataclass
class Generation:
    """A language model's answers to one prompt, before and after its training."""

    prompt: str
    expected: str
    before: Answer
    after: Answer


@dataclass
class Evidence:
    status: Status
    hardware: Mapping[str, str] = field(default_factory=dict)
    phases: Sequence[Event] = ()
    """SageMaker's own, around the hosts' events."""
    hyperparameters: Mapping[str, str] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    results: dict[str, float] = field(default_factory=dict)
    by_step: dict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    by_line: dict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    """What a regex found in the log, where only its turn is known."""
    from_frameworks: FrameworkCurves = field(default_factory=FrameworkCurves)
    generations: list[Generation] = field(default_factory=list)
    log_ends: dict[str, deque[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def read_output(self, name: str, size: int, content: IO[bytes]) -> None:
        """One file of output/data, for which `_is_wanted` holds."""
        try:
            if size > MAX_FILE_BYTES:
                self.notes.append(f"{name} is left out: it is larger than 256 MiB.")
            elif name == _HISTORY:
                self._read_history(content)
            elif name == _GENERATIONS:
                entries = TypeAdapter(list[Generation]).validate_json(content.read())
                self.generations = entries[:_MOST_GENERATIONS]
            elif name == _RESULTS:
                self.results = _numbers(json.load(content))
            else:
                record = _read_record(content.read())
                self.records[record.host] = record
        except (ValueError, RecursionError):
            self.notes.append(f"{name} is left out: it is not in a form that this version reads.")

    def read_logs(self, lines: Iterable[LogLine], regexes: Mapping[str, str]) -> None:
        """After the output files, which the log stands in for where they are missing."""
        patterns = {}
        for name, regex in regexes.items():
            try:
                patterns[name] = re.compile(regex)
            except re.error:
                self.notes.append(f"The metric {name} is left out: Python cannot read its regex.")
        has_history, reporters = bool(self.by_step), dict[str, str]()
        readers: dict[str, LogReader] = defaultdict(LogReader)
        first_to_report: dict[str, str] = {}
        for host, text in lines:
            for point in readers[host].read(text):
                if first_to_report.setdefault(point.name, host) == host:
                    self.from_frameworks.add(point)
            text = text[:_MAX_LINE_LENGTH]
            self.log_ends.setdefault(host, deque(maxlen=LOG_LINES)).append(text)
            if not has_history and (found := _METRICS_LINE.match(text)):
                pairs = (word.partition("=") for word in found[1].split())
                self._add_row({name: _number(value) for name, _, value in pairs})
            for name, pattern in patterns.items():
                found = pattern.search(text) if pattern.groups else None
                value = _number(found[1] or "") if found else math.nan
                # One host's values make a curve. Several hosts' would make a zigzag.
                if math.isfinite(value) and reporters.setdefault(name, host) == host:
                    self.by_line[name][len(self.by_line[name]) + 1] = value

    def _read_history(self, content: IO[bytes]) -> None:
        skipped = 0
        for line in filter(bytes.strip, content):
            try:
                skipped += not self._add_row(json.loads(line))
            except (ValueError, RecursionError):
                skipped += 1
        if skipped:
            self.notes.append(f"Lines of {_HISTORY} that are not JSON with a step: {skipped:,}.")

    def _add_row(self, row: object) -> bool:
        values = _numbers(row)
        if (step := values.pop("step", None)) is not None:
            for name, value in values.items():
                self.by_step[name][step] = value
        return step is not None


def gather(job: JobHandle) -> Evidence:
    details = job.details()
    evidence = Evidence(details.status, details.hardware, details.phases, details.hyperparameters)
    try:
        job.read_output(_is_wanted, evidence.read_output)
    except Unavailable as error:
        evidence.notes.append(str(error))
    try:
        evidence.read_logs(job.logs(), details.metric_regexes)
    except Unavailable as error:
        evidence.notes.append(str(error))
    return evidence


def _read_record(content: bytes) -> Record:
    record = _RECORD.validate_json(content)
    has_real_times = all(0 <= event.time < 1e11 for event in record.timeline)
    has_real_sizes = all(0 <= worker.peak_memory_kib < 2**60 for worker in record.workers)
    amounts = [*record.profile.values(), *(each.time for each in record.findings)]
    amounts += [value for column in record.usage.values() for value in column if value is not None]
    if account := record.account:
        amounts += [account.seconds, account.mfu or 0, *account.parts.values()]
    has_real_amounts = all(0 <= amount < 1e15 for amount in amounts)
    if not (record.format == FORMAT and has_real_times and has_real_sizes and has_real_amounts):
        raise ValueError("not a record that can be drawn")
    return record


def _is_wanted(name: str) -> bool:
    path = PurePosixPath(name)
    is_record = path.parent == _RECORDS and path.suffix == ".json"
    return is_record or name in (_HISTORY, _RESULTS, _GENERATIONS)


def _numbers(row: object) -> dict[str, float]:
    """Far larger ones would overflow a chart's arithmetic."""
    items = row.items() if isinstance(row, dict) else ()
    return {name: v for name, v in items if type(v) in (int, float) and abs(v) < 1e100}


def _number(text: str) -> float:
    return value if abs(value := as_float(text)) < 1e100 else math.nan
