"""A sweep's folder: the job, its code and each trial's values, and the ranking of the trials."""

import contextlib
import fcntl
import json
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from ...contract.config_files import read_object
from ...contract.errors import JobError
from ..cloud.aws import Aws
from ..cloud.job import SageMakerJob
from ..cloud.listing import newest_jobs
from ..handle import JobHandle
from ..local.folder import RUNS, short_name
from ..local.run import LocalRun
from ..scores import Goal, goal_of, main_metric
from ..source.files import OWN_IGNORE_FILE, os_errors
from .finding import SWEEP_FILE, find_job, find_sweep
from .search import Values
from .summary import metrics_of

FORMAT = 1
SOURCE = "source"
_CLOCKS_MAY_DIFFER = 3600


@dataclass(frozen=True)
class Trial:
    number: int
    values: Values
    job: JobHandle | None
    """None until it has been started."""
    state: str
    """Its job's, or Waiting."""
    metrics: dict[str, float]
    reason: str = ""


@dataclass(frozen=True)
class Ranking:
    metric: str | None
    goal: Goal | None
    trials: list[Trial]
    """The ranked ones first, from the best."""

    def is_ranked(self, trial: Trial) -> bool:
        """A trial that has not trained to its end cannot be judged beside those that have."""
        return trial.state == "Completed" and self.metric in trial.metrics

    @property
    def best(self) -> Trial | None:
        return next(filter(self.is_ranked, self.trials), None)


class Sweep:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self.source = self.path / SOURCE
        self._lock = self.path / ".lock"
        self.stop_request = self.path / ".stop"
        """It asks the sweep's command to start no more, and lists the jobs that were stopped."""
        if not (self.path / SWEEP_FILE).is_file():
            raise JobError(f"{self.path} is not the folder of a sweep: it has no {SWEEP_FILE}.")
        self.facts = read_object(self.path / SWEEP_FILE)
        if self.facts.get("format") != FORMAT or "trials" not in self.facts:
            raise JobError(f"{self.path / SWEEP_FILE} is not a sweep of format {FORMAT}.")
        self.values: dict[int, Values] = dict(enumerate(self.facts["trials"], 1))
        self.aws = Aws(self.facts["region"]) if self.facts["region"] else None
        """None if the trials run on this machine."""

    def __repr__(self) -> str:
        return f"<Sweep {self.path}>"

    @property
    def reference(self) -> str:
        return short_name(self.path)

    def command(self, verb: str) -> str:
        return f"trainshed {verb} {shlex.quote(self.reference)}"

    def note(self, **facts: object) -> None:
        self.facts |= facts
        write_facts(self.path, self.facts)

    def folder_of(self, number: int) -> Path:
        return self.path / f"trial-{number}"

    def jobs(self) -> dict[int, JobHandle]:
        """Of the trials that have been started, by their numbers."""
        if self.aws:
            return {number: SageMakerJob(name, self.aws) for number, name in self._names(self.aws)}
        folders = {number: self.folder_of(number) for number in self.values}
        return {n: LocalRun(path) for n, path in folders.items() if (path / "run.json").exists()}

    def ranking(self) -> Ranking:
        jobs, asked = self.jobs(), self.facts["metric"]
        trials = [_trial(n, values, jobs.get(n), asked) for n, values in self.values.items()]
        completed = [trial for trial in trials if trial.state == "Completed"]
        metric = asked or main_metric(name for each in completed or trials for name in each.metrics)
        goal = self.facts["goal"] or (goal_of(metric) if metric else None)
        unsorted, sign = Ranking(metric, goal, trials), -1 if goal == "max" else 1
        ranked = [trial for trial in trials if unsorted.is_ranked(trial)]
        ranked.sort(key=lambda trial: sign * trial.metrics[str(metric)])
        return Ranking(metric, goal, ranked + [trial for trial in trials if trial not in ranked])

    def best(self) -> JobHandle:
        best = self.ranking().best
        if not (best and best.job):
            raise JobError(f"{self.reference} has no completed trial with a metric to rank it by.")
        return best.job

    def stop(self) -> bool:
        """Whether any trial was running. No further one is started."""
        with os_errors(f"{self.reference} cannot be stopped"), self.stop_request.open("a") as file:
            stopped = [job.name for job in self.jobs().values() if job.stop()]
            file.writelines(f"{name}\n" for name in stopped)
        return bool(stopped)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with os_errors(f"{self.path} cannot be written"):
            lock = self._lock.open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JobError(f"The sweep {self.reference} is still running.") from None
            yield

    def check_idle(self) -> None:
        with self.claimed():
            pass

    def remove(self) -> None:
        """Its own files. Its trials are runs like any other."""
        if any(job.status().exit_code is None for job in self.jobs().values()):
            raise JobError("Some of its trials are still running.")
        with self.claimed(), os_errors("It cannot be removed"):
            if self.source.exists():
                shutil.rmtree(self.source)
            for name in (SWEEP_FILE, OWN_IGNORE_FILE, self.stop_request.name, self._lock.name):
                (self.path / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # What is left in it is the user's.
                self.path.rmdir()

    def _names(self, aws: Aws) -> Iterable[tuple[int, str]]:
        """AWS's list may lag behind our notes. It also has a trial that was resumed by itself, and
        one whose command was cut off just as it created the job."""
        names = {int(number): name for number, name in self.facts["jobs"].items()}
        tag, since = self.facts["tag"], self.facts["started"] - _CLOCKS_MAY_DIFFER
        for job in newest_jobs(aws, since=since):
            found = re.search(rf"-{tag}-t(\d+)-", job.name)
            if found and (number := int(found[1])) in self.values:
                names[number] = max(names.get(number, ""), job.name)  # A name ends in its time.
        return sorted(names.items())


def find_any(text: str | None, region: str | None, only_own: bool = False) -> JobHandle | Sweep:
    path = find_sweep(text)
    return Sweep(path) if path else find_job(text, region, only_own=only_own)


def sweep_of(job: JobHandle) -> Sweep | None:
    """The sweep of the working directory that has this trial."""
    for marker in RUNS.glob(f"*/{SWEEP_FILE}"):
        with contextlib.suppress(JobError):
            sweep = Sweep(marker.parent)
            is_in_folder = isinstance(job, LocalRun) and job.path.parent == sweep.path
            if is_in_folder or (job.is_billed and f"-{sweep.facts['tag']}-t" in job.name):
                return sweep
    return None


def write_facts(folder: Path, facts: dict[str, Any]) -> None:
    """Whole or not at all."""
    with os_errors(f"{folder} cannot be written"):
        draft = folder / f"{SWEEP_FILE}.new"
        draft.write_text(json.dumps(facts, indent=2) + "\n")
        draft.replace(folder / SWEEP_FILE)


def check_goal(metric: str | None, goal: Goal | None) -> None:
    if metric and not (goal or goal_of(metric)):
        raise JobError(f"Is a low {metric} better, or a high one? Add --goal min or --goal max.")
    if goal and not metric:
        raise JobError("--goal needs a --metric.")


def _trial(number: int, values: Values, job: JobHandle | None, metric: str | None) -> Trial:
    if not job:
        return Trial(number, values, None, "Waiting", {})
    details = job.details()
    status = details.status
    metrics = metrics_of(job, details, metric)
    # It may since have been resumed with another value.
    had = details.hyperparameters
    values = {k: had.get(k.removeprefix("hyperparameters."), text) for k, text in values.items()}
    return Trial(number, values, job, status.state, metrics, status.reason)
