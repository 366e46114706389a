"""From what a user types, or from nothing, to runs and jobs."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ...contract.errors import JobError
from ..cloud.aws import Aws
from ..cloud.job import SageMakerJob
from ..cloud.listing import newest_jobs
from ..handle import JobHandle
from ..history import remembered
from ..local.folder import RUNS
from ..local.run import LocalRun
from ..terminal import say

SWEEP_FILE = "sweep.json"
_NAME_OR_ARN = re.compile(
    r"(arn:[a-z-]+:sagemaker:(?P<region>[a-z0-9-]+):\d{12}:training-job/)?"
    r"(?P<name>[A-Za-z0-9][A-Za-z0-9-]{0,62})"
)


def attach(name: str, region: str | None = None) -> SageMakerJob:
    """The job with this name or ARN, whatever created it."""
    found = _NAME_OR_ARN.fullmatch(name)
    if not found:
        raise JobError(f"{name!r} is not the name or the ARN of a training job.")
    submitted_to = (each.region for each in remembered() if each.name == name)
    return SageMakerJob(found["name"], Aws(found["region"] or region or next(submitted_to, None)))


def find_job(text: str | None, region: str | None = None, *, only_own: bool = False) -> JobHandle:
    """From a run's folder, or a SageMaker job's name or ARN. Other folders hide no job's name."""
    if text is None:
        job = latest(region, only_own)
        say(f"The latest is {job.reference}")
        return job
    if path := _folder_with("run.json", text):
        return LocalRun(path)
    if find_sweep(text):
        raise JobError(f"{text} is a sweep. Name one of its trials, which `compare` shows.")
    is_path = os.path.isdir(text) or ("/" in text and not text.startswith("arn:"))
    return LocalRun(text) if is_path and not _NAME_OR_ARN.fullmatch(text) else attach(text, region)


def find_sweep(text: str | None) -> Path | None:
    return _folder_with(SWEEP_FILE, text) if text else None


def latest(region: str | None, only_own: bool) -> JobHandle:
    """An account is often shared, so with `only_own` its newest job never stands in."""
    if job := next(started_here(region), None):
        return job
    problem = "Nothing has been started from this folder"
    if only_own:
        raise JobError(f"{problem}. Name a run or a job, as `trainshed list` shows them.")
    try:
        job = next(newest_jobs(Aws(region)), None)
    except JobError as error:
        raise JobError(f"{problem}, and SageMaker cannot be asked. {error}") from None
    if not job:
        raise JobError(f"{problem}, and SageMaker has no job either.")
    return job


def started_here(region: str | None = None) -> Iterator[JobHandle]:
    """The newest first. With a region, only the jobs in it."""
    runs = [] if region else local_runs()
    for job in remembered():
        if job.region and region in (None, job.region):
            while runs and runs[0].started > job.time:
                yield runs.pop(0)
            yield SageMakerJob(job.name, Aws(job.region))
    yield from runs


def local_runs() -> list[LocalRun]:
    """Those in trainshed-runs, and those that --output has put elsewhere. The newest first."""
    markers = [*RUNS.glob("*/run.json"), *RUNS.glob("*/trial-*/run.json")]
    paths = {marker.parent.resolve() for marker in markers}
    paths |= {Path(each.name) for each in remembered() if not each.region}
    runs = []
    for path in sorted(paths):
        with contextlib.suppress(JobError, OSError):  # It has been removed, or is not ours.
            runs.append(LocalRun(path))
    return sorted(runs, key=lambda run: run.started, reverse=True)


def _folder_with(marker: str, text: str) -> Path | None:
    places = (Path(text), RUNS / text)
    return next((path for path in places if os.path.isfile(path / marker)), None)
