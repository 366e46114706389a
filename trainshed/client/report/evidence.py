"""What a job left behind, read with suspicion: a script can write anything to these files."""

import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any

from pydantic import BaseModel, Field, ValidationError

from ...contract.layout import Layout
from ...contract.record import FORMAT as RECORD_FORMAT
from ...contract.values import as_float
from ..handle import LogLine, Status
from ..script_metrics import LogReader
from .curves import FrameworkCurves, Series

MAX_FILE_BYTES = 256 * 2**20
LOG_LINES = 60
_MAX_LINE_LENGTH = 2000
_RECORDS = PurePosixPath(Layout().record("host").parent.relative_to(Layout().output_data))
_HISTORY, _RESULTS = "metrics.jsonl", "results.json"
_METRICS_LINE = re.compile(r"metrics: (step=.*)")


class Event(BaseModel):
    time: float = Field(ge=0, lt=1e11)
    event: str


class Failure(BaseModel):
    attempt: int
    reason: str
    detail: str


class Worker(BaseModel):
    rank: int | None
    status: int | None
    step: int | None
    peak_memory_kib: int = Field(ge=0, lt=2**60)


class Record(BaseModel):
    """The parts of docs/outcomes.md's job record that the page shows."""

    format: int = Field(ge=RECORD_FORMAT, le=RECORD_FORMAT)
    host: str
    plan: dict[str, Any]
    versions: dict[str, str]
    timeline: list[Event]
    warnings: list[str]
    failures: list[Failure]
    stacks: str
    workers: list[Worker]
    peak_memory_kib: dict[str, int]


@dataclass
class Evidence:
    status: Status
    facts: dict[str, str] = field(default_factory=dict)
    phases: list[Event] = field(default_factory=list)
    """SageMaker's own, around the hosts' events."""
    records: dict[str, Record] = field(default_factory=dict)
    results: dict[str, float] = field(default_factory=dict)
    by_step: dict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    by_line: dict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    """What a regex found in the log, where only its turn is known."""
    from_frameworks: FrameworkCurves = field(default_factory=FrameworkCurves)
    log_ends: dict[str, deque[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def read_output(self, name: str, size: int, content: IO[bytes]) -> None:
        """One file of output/data, for which `is_wanted` holds."""
        try:
            if size > MAX_FILE_BYTES:
                self.notes.append(f"{name} is left out: it is larger than 256 MiB.")
            elif name == _HISTORY:
                self._read_history(content)
            elif name == _RESULTS:
                self.results = _numbers(json.load(content))
            else:
                record = Record.model_validate_json(content.read())
                self.records[record.host] = record
        except (ValueError, RecursionError, ValidationError):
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


def is_wanted(name: str) -> bool:
    path = PurePosixPath(name)
    return name in (_HISTORY, _RESULTS) or (path.parent == _RECORDS and path.suffix == ".json")


def _numbers(row: object) -> dict[str, float]:
    """Far larger ones would overflow a chart's arithmetic."""
    items = row.items() if isinstance(row, dict) else ()
    return {name: v for name, v in items if type(v) in (int, float) and abs(v) < 1e100}


def _number(text: str) -> float:
    return value if abs(value := as_float(text)) < 1e100 else math.nan
