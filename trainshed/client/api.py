"""The functions that `trainshed` exports. docs/python.md describes them."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from .cloud.aws import Aws
from .cloud.job import SageMakerJob
from .cloud.submit import dry_run, submit_job
from .jobfile.job_file import JobFile, read_job_file
from .jobfile.overrides import from_value
from .local.engine import choose_engine
from .local.run import LocalRun
from .local.runner import run_job

Job = str | PathLike[str] | Mapping[str, Any]
"""A job file's path, or its content."""
Overrides = Mapping[str, object] | None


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
    return dry_run(_read(job, overrides))


def attach(name: str, region: str | None = None) -> SageMakerJob:
    """The job with this name or ARN, whatever created it."""
    return SageMakerJob.named(name, region)


def _read(job: Job, overrides: Overrides) -> JobFile:
    changes = [from_value(k, v, f"overrides[{k!r}]") for k, v in (overrides or {}).items()]
    return read_job_file(job if isinstance(job, Mapping) else Path(job), changes)
