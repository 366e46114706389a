"""Gathers the probes' samples into what each rank on this host has been doing."""

import contextlib
import math
import os
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..diagnose.tracebacks import Frame
from ..process.tree import is_alive
from . import activities
from .activities import Activity, Place
from .profile import Profile

_MOST_BYTES = 2**20
_LEAST_GAP_BETWEEN_SAVES = 0.25
_MOST_SAVES = 200


class Sample(NamedTuple):
    seconds: float
    stack: tuple[Frame, ...]
    """Outermost first."""
    place: Place
    is_step: bool


class Batch(NamedTuple):
    """A few seconds of one process."""

    pid: int
    rank: int
    has_joined: bool
    end: float
    samples: list[Sample]


class Save(NamedTuple):
    begin: float
    end: float
    place: Place


@dataclass
class RankHistory:
    has_joined: bool = False
    first_step: float | None = None
    """The Unix time at which it was first seen to train."""
    last_step: float = 0.0
    seconds: dict[Activity, float] = field(default_factory=lambda: defaultdict(float))
    """Since the first step, if there has been one."""
    saves: deque[Save] = field(default_factory=lambda: deque(maxlen=_MOST_SAVES))
    places: dict[Place, float] = field(default_factory=lambda: defaultdict(float))
    loader_places: dict[Place, float] = field(default_factory=lambda: defaultdict(float))
    loader_seconds: float = 0.0
    """These three are of the slice that is under way. The last includes the workers' idle time."""
    seen_until: float = 0.0

    @property
    def blocked(self) -> float:
        """The share of its time in calls that may compute, or may wait for the other ranks."""
        total = sum(self.seconds.values())
        return self.seconds.get(Activity.BLOCKED, 0) / total if total and self.has_joined else 0.0

    def seconds_in_training(self, now: float) -> float:
        return now - self.first_step if self.first_step else 0.0

    def take_slice(self) -> tuple[dict[Place, float], dict[Place, float]]:
        """Its own places and its loader's since the last call, each as shares."""
        own = _as_shares(self.places, sum(self.places.values()))
        loader = _as_shares(self.loader_places, self.loader_seconds)
        self.places.clear()
        self.loader_places.clear()
        self.loader_seconds = 0.0
        return own, loader

    def add(self, sample: Sample, end: float) -> None:
        seconds = min(sample.seconds, end - self.seen_until)
        place = sample.place
        if seconds <= 0 or place.activity is Activity.DELEGATING:
            return
        self.seen_until = end
        if sample.is_step:
            self.last_step = end
            if self.first_step is None:
                self.first_step = end - seconds
                self.seconds.clear()
                self.saves.clear()
        self.seconds[place.activity] += seconds
        self.places[place] += seconds
        if place.activity is Activity.SAVING:
            begin = end - seconds
            if self.saves and begin - self.saves[-1].end < _LEAST_GAP_BETWEEN_SAVES:
                begin = self.saves.pop().begin
            self.saves.append(Save(begin, end, place))


@dataclass
class _Process:
    rank: int
    seen_until: float = 0.0
    has_stepped: bool = False
    is_delegating: bool = False

    @property
    def standing(self) -> tuple[bool, bool]:
        return self.has_stepped and not self.is_delegating, not self.is_delegating


class Samples:
    """Of one attempt. A rank may have many processes, of which one at a time speaks for it."""

    def __init__(self, workspace: Path, code: Path, profile: Profile) -> None:
        self.ranks: dict[int, RankHistory] = defaultdict(RankHistory)
        self._workspace = workspace
        self._code = code
        self._profile = profile
        self._processes: dict[int, _Process] = {}
        """Oldest first."""

    def collect(self) -> None:
        """Reads the files that are waiting, and deletes them."""
        for path in sorted(self._workspace.glob("*.samples"), key=_order):
            with contextlib.suppress(OSError, ValueError, IndexError):  # A script can write here.
                try:
                    batch = read_batch(path, self._code)
                finally:
                    path.unlink()
                if batch.samples:
                    self._add(batch)
        self._processes = {pid: each for pid, each in self._processes.items() if is_alive(pid)}

    def _add(self, batch: Batch) -> None:
        if activities.is_loader_worker(batch.samples[-1].stack):
            history = self.ranks[batch.rank]
            for sample in batch.samples:
                history.loader_seconds += sample.seconds
                if not activities.awaits_orders(sample.stack):
                    history.loader_places[sample.place] += sample.seconds
            return
        process = self._processes.setdefault(batch.pid, _Process(batch.rank))
        process.rank, process.seen_until = batch.rank, batch.end
        process.has_stepped |= any(sample.is_step for sample in batch.samples)
        process.is_delegating = all(
            sample.place.activity is Activity.DELEGATING for sample in batch.samples
        )
        if not self._speaks_for_rank(batch):
            return
        history = self.ranks[batch.rank]
        history.has_joined = batch.has_joined
        moment = batch.end - sum(sample.seconds for sample in batch.samples)
        for sample in batch.samples:
            moment += sample.seconds
            history.add(sample, moment)
        totals = Counter[tuple[Activity, tuple[Frame, ...]]]()
        for sample in batch.samples:
            totals[sample.place.activity, sample.stack] += round(1000 * sample.seconds)
        for (activity, stack), milliseconds in totals.items():
            self._profile.add(activity, stack, milliseconds / 1000)

    def _speaks_for_rank(self, batch: Batch) -> bool:
        """One that trains comes first, then one that is no launcher, and then the oldest."""
        rivals = [
            pid
            for pid, process in self._processes.items()
            if process.rank == batch.rank and (process.seen_until >= batch.end or is_alive(pid))
        ]
        return max(rivals, key=lambda pid: self._processes[pid].standing) == batch.pid


def read_batch(path: Path, code: Path) -> Batch:
    """The file is rank-WORKER.PID.NUMBER.samples, from launchers/probe/_trainshed_samples.py."""
    worker, pid = path.name.removeprefix("rank-").split(".")[:2]
    with path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        heading, sample_lines, frame_lines = file.read(_MOST_BYTES).split("\n\n")
    rank, has_joined, end = heading.split("\t")
    frames = []
    for text in filter(None, frame_lines.split("\n")):
        line, function, name = text.split("\t", 2)
        frames.append(Frame(name, int(line), function))
    known: dict[str, Sample] = {}
    samples = []
    for text in filter(None, sample_lines.split("\n")):
        seconds, numbers = text.split(" ", 1)
        if numbers == "[]":  # Python was starting, or the main thread has ended.
            continue
        if numbers not in known:
            stack = tuple(frames[int(number)] for number in reversed(numbers[1:-1].split(",")))
            known[numbers] = _interpret(stack, code)
        samples.append(known[numbers]._replace(seconds=_amount(seconds)))
    own_rank = int(rank if rank.isdecimal() else worker)
    return Batch(int(pid), own_rank, has_joined == "1", _amount(end), samples)


def _interpret(stack: tuple[Frame, ...], code: Path) -> Sample:
    innermost = stack[-1]
    source = activities.source_line(os.path.join(code, innermost.file), innermost.line)
    activity = activities.classify(stack, source)
    is_step = activity not in (Activity.STARTING, Activity.EVALUATING) and activities.is_step(stack)
    return Sample(0.0, stack, activities.place_of(stack, activity, str(code)), is_step)


def _as_shares(seconds: dict[Place, float], total: float) -> dict[Place, float]:
    return {place: each / total for place, each in seconds.items() if each}


def _amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _order(path: Path) -> tuple[int, int, str]:
    """By time, and then by number."""
    try:
        return path.stat().st_mtime_ns, len(path.name), path.name
    except OSError:
        return 0, 0, ""
