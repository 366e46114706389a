"""The functions that `trainshed` exports, which docs/python.md describes, and `find_job`."""

import os
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from ..contract.errors import JobError
from .cloud.aws import Aws
from .cloud.cost import Estimate, estimate
from .cloud.job import SageMakerJob
from .cloud.rules import check_options
from .cloud.submit import offline_request, submit_job
from .doctor import Check, examine, policies, usual_job
from .handle import JobHandle
from .jobfile.job_file import JobFile, read_job_file
from .jobfile.overrides import from_value
from .local.engine import choose_engine
from .local.run import LocalRun
from .local.runner import run_job
from .project.image import FLAVOURS, Built, build_for_job, build_image
from .project.templates import JOB_FILE, start_project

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


def build(target: Job | None = None, **options: str | bool | Path | None) -> list[Built]:
    """The image that a job names, or "cpu" or "gpu". The options are the command's."""
    target = target or (JOB_FILE if os.path.exists(JOB_FILE) else "cpu")
    if isinstance(target, str) and target in FLAVOURS:
        return build_image(target, options)
    return build_for_job(_read(target, None), options)


def doctor(job: Job | None = None, overrides: Overrides = None) -> list[Check]:
    """Checks this machine and the AWS account. A check that fails raises nothing."""
    return list(examine(_read(job or usual_job(), overrides)))


def policy(job: Job | None = None, overrides: Overrides = None) -> dict[str, Any]:
    """The least IAM policies for the job, under "trust", "role" and "user"."""
    return policies(_read(job or usual_job(), overrides))


def price(job: Job, overrides: Overrides = None) -> Estimate:
    """What the job would cost on SageMaker, by the hour and at most."""
    file = _read(job, overrides)
    check_options(file)
    return estimate(file, Aws(file.sagemaker.region))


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
