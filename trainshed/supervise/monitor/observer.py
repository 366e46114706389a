"""Looks at one attempt's ranks and at their host every few seconds, and says what it sees."""

import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean

from ...contract.job import Job
from ..link.messages import Finding, Message, RankSlice
from . import gpus, trends
from .account import RankTime
from .activities import Activity, Place
from .profile import Profile
from .samples import RankHistory, Samples
from .usage import History, Level, Meter

INTERVAL = 5.0
_LOOKS_PER_SLICE = 2
_MINUTE = 60.0
_MOST_PLACES = 40
_UNUSED_GPU_PATIENCE = 600.0
_LONGEST_PAUSE = 20.0
"""A rank that has not been seen in a step for longer is doing something else."""
_IN_A_STEP = (Activity.COMPUTING, Activity.BLOCKED)
_MOSTLY = 0.7
_PARTS = {
    Activity.STARTING: "starting",
    Activity.DATA: "data",
    Activity.SAVING: "saving",
    Activity.COLLECTIVE: "ranks",
}


class Observer:
    """It outlasts restarts."""

    def __init__(
        self, job: Job, code: Path, workspace: Path, gpu_file: Path, tell: Callable[[Message], None]
    ) -> None:
        self.profile = Profile(code)
        self.usage = History()
        self.used_gpus: set[int] = set()
        self._host = job.cluster.current_host
        self._code = code
        self._workspace = workspace
        self._gpu_file = gpu_file
        self._tell = tell
        temporary = Path(tempfile.gettempdir())
        self._meter = Meter([job.checkpoints, job.layout.model, job.layout.output, temporary])
        self._found: set[str] = set()
        self.begin(time.time())

    def begin(self, began: float) -> None:
        self._began = began
        self._samples = Samples(self._workspace, self._code, self.profile)
        self._looks = 0
        self._computing: deque[float] = deque(maxlen=round(_MINUTE / INTERVAL / _LOOKS_PER_SLICE))
        """The ranks' share of each slice in their steps, and not waiting or saving."""
        self._gpus: deque[list[gpus.GpuState]] = deque(maxlen=round(_MINUTE / INTERVAL))
        kept = round(trends.LONGEST_WATCH / INTERVAL) + 2
        self._memory: deque[Level] = deque(maxlen=kept)
        self._disks: dict[str, deque[Level]] = defaultdict(lambda: deque(maxlen=kept))

    def look(self) -> None:
        self._samples.collect()
        self._measure()
        self._looks += 1
        if self._looks % _LOOKS_PER_SLICE == 0:
            self._cut_slices()
            for finding in filter(None, self._findings()):
                self._report(finding)

    def conclude(self, has_succeeded: bool) -> dict[int, RankTime]:
        """Each rank's time, as sampled."""
        self._samples.collect()
        seconds = time.time() - self._began
        if has_succeeded and seconds >= _MINUTE and (finding := self._never_used(seconds)):
            self._report(finding)
        return {rank: self._time_of(history) for rank, history in self._ranks().items()}

    def _ranks(self) -> dict[int, RankHistory]:
        """A launcher has a number too, but does not train."""
        seen = {rank: each for rank, each in self._samples.ranks.items() if each.seconds}
        training = {rank: each for rank, each in seen.items() if each.first_step or each.has_joined}
        return training or seen

    def _time_of(self, history: RankHistory) -> RankTime:
        parts: dict[str, float] = defaultdict(float)
        if history.first_step:
            parts["starting"] = max(0.0, history.first_step - self._began)
        for activity, seconds in history.seconds.items():
            parts[_PARTS.get(activity, "computing")] += seconds
        return RankTime(parts, history.blocked, sum(history.seconds.values()))

    def _measure(self) -> None:
        reading = self._meter.read()
        self._memory.append(reading.memory)
        for folder, level in reading.disks.items():
            self._disks[folder].append(level)
        row = {
            "time": time.time(),
            "cpu_cores": reading.cores,
            "memory_gib": reading.memory.used / 2**30,
            "disk_gib": sum(level.used for level in reading.disks.values()) / 2**30,
        }
        states, _ = gpus.read_gpus(self._gpu_file)
        if states:
            self._gpus.append(states)
            self.used_gpus |= {each.gpu for each in states if (each.busy or 0) >= gpus.IN_USE}
            if loads := [each.busy for each in states if each.busy is not None]:
                row["gpu_percent"] = 100 * fmean(loads)
            row["gpu_memory_gib"] = max(each.memory for each in states) / 2**30
            row["gpu_watts"] = fmean(each.watts for each in states)
            row["gpu_mhz"] = fmean(each.clock for each in states)
        else:
            self._gpus.clear()
        self.usage.add(row)

    def _cut_slices(self) -> None:
        recent = [state for states in list(self._gpus)[-_LOOKS_PER_SLICE:] for state in states]
        loads = [state.busy or 0 for state in recent if state.gpu in self.used_gpus]
        is_gpu_bound = bool(loads) and min(loads) >= gpus.SATURATED
        ranks, computing = self._ranks(), 0.0
        for rank, history in ranks.items():
            shares, loader_shares = history.take_slice()
            computing += sum(s for place, s in shares.items() if place.activity in _IN_A_STEP)
            rows = _rows(shares), _rows(loader_shares)
            turn = self._looks // _LOOKS_PER_SLICE
            about = turn, rank, history.has_joined, is_gpu_bound, history.blocked
            self._tell(RankSlice(*about, *rows))
        self._computing.append(computing / (len(ranks) or 1))

    def _findings(self) -> Iterator[Finding | None]:
        now, host, ranks = time.time(), self._host, self._ranks()
        trained = min((each.seconds_in_training(now) for each in ranks.values()), default=0.0)
        yield trends.find_memory_running_out(host, self._memory, trained)
        for folder, levels in self._disks.items():
            yield trends.find_disk_running_out(host, folder, levels, trained)
        for rank, history in ranks.items():
            if history.first_step:
                saves = [save for save in history.saves if save.end < history.last_step]
                yield trends.find_slow_saves(host, rank, saves, history.first_step, now)
        if len(self._gpus) != self._gpus.maxlen:
            return
        yield gpus.find_throttled(host, self._gpus)
        is_stepping = all(now - each.last_step < _LONGEST_PAUSE for each in ranks.values())
        if trained >= _MINUTE and is_stepping:
            yield gpus.find_unused(host, self._gpus, self.used_gpus, len(ranks))
            if not self.used_gpus or fmean(self._computing) > _MOSTLY:
                yield gpus.find_idle(host, self._gpus, self.used_gpus)
        elif now - self._began >= _UNUSED_GPU_PATIENCE and len(ranks) <= 1:
            yield self._never_used(now - self._began)

    def _never_used(self, seconds: float) -> Finding | None:
        states = self._gpus[-1] if self._gpus else []
        if self.used_gpus or not any(state.busy is not None for state in states):
            return None
        return gpus.never_used(self._host, len(states), seconds)

    def _report(self, finding: Finding) -> None:
        if finding.topic not in self._found:
            self._found.add(finding.topic)
            self._tell(finding)


def _rows(shares: Mapping[Place, float]) -> list[list[object]]:
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_PLACES]
    return [[place.activity.value, *place[1:], round(shares[place], 4)] for place in largest]
