"""The functions that `trainshed` exports, which docs/python.md describes, and `find_job`."""

import os
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from ..contract.errors import JobError
from .cloud.aws import Aws
from .cloud.job import SageMakerJob
from .cloud.submit import offline_request, submit_job
from .handle import JobHandle
from .jobfile.job_file import JobFile, read_job_file
from .jobfile.overrides import from_value
from .local.engine import choose_engine
from .local.run import LocalRun
from .local.runner import run_job
from .project.templates import start_project

Job = str | PathLike[str] | Mapping[str, Any]
"""A job file's path, or its content."""
Overrides = Mapping[str, object] | None
_NAME_OR_ARN = re.compile(
    r"(arn:[a-z-]+:sagemaker:(?P<region>[a-z0-9-]+):\d{12}:training-job/)?"
    r"(?P<name>[A-Za-z0-9][A-Za-z0-9-]{0,62})"
)


def init(
    folder: str | PathLike[str] = ".", template: str | None = None, *, script: str | None = None
) -> Path:
    """Writes a project, or only a job file if the folder has a script. Returns the job file."""
    return start_project(Path(folder), template, script)[0]


def run(
    job: Job,
    overrides: Overrides = None,
    *,
    output: str | PathLike[str] | None = None,
    engine: Literal["auto", "docker", "processes"] = "auto",
    download: bool = False,
) -> LocalRun:
    """Runs the job on this machine, to its end. A job that fails raises nothing: see status()."""
    file, folder = _read(job, overrides), Path(output) if output else None
    return LocalRun(run_job(choose_engine(engine), file, folder, None, download).path)


def submit(job: Job, overrides: Overrides = None, *, lookups: bool = True) -> SageMakerJob:
    """Creates the job on SageMaker, and returns at once."""
    file = _read(job, overrides)
    return submit_job(file, Aws(file.sagemaker.region), lookups=lookups)


def request(job: Job, overrides: Overrides = None) -> dict[str, Any]:
    """What `submit` would send, secrets included. It needs no credentials and no network."""
    return offline_request(_read(job, overrides))


def attach(name: str, region: str | None = None) -> SageMakerJob:
    """The job with this name or ARN, whatever created it."""
    found = _NAME_OR_ARN.fullmatch(name)
    if not found:
        raise JobError(f"{name!r} is not the name or the ARN of a training job.")
    return SageMakerJob(found["name"], Aws(found["region"] or region))


def find_job(text: str, region: str | None = None) -> JobHandle:
    """From a run's folder, or a SageMaker job's name or ARN. Other folders hide no job's name."""
    if _NAME_OR_ARN.fullmatch(text):
        is_local = os.path.isfile(os.path.join(text, "run.json"))
    else:
        is_local = os.path.isdir(text) or ("/" in text and not text.startswith("arn:"))
    return LocalRun(text) if is_local else attach(text, region)


def _read(job: Job, overrides: Overrides) -> JobFile:
    changes = [from_value(k, v, f"overrides[{k!r}]") for k, v in (overrides or {}).items()]
    return read_job_file(job if isinstance(job, Mapping) else Path(job), changes)
