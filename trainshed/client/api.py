"""The functions that `trainshed` exports, which docs/python.md describes."""

import os
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args, overload

from ..contract.errors import JobError
from .cloud.aws import Aws
from .cloud.cost import Estimate, estimate
from .cloud.job import SageMakerJob
from .cloud.rules import check_options
from .cloud.submit import offline_request, submit_job
from .doctor import Check, examine, policies, usual_job
from .experiments import comparison, downloading, finding, resuming, summary
from .experiments.cleaning import Cleaned, clean_runs
from .experiments.comparison import Comparison
from .experiments.search import axis_of, choose_trials
from .experiments.shell import open_shell
from .experiments.summary import STATES, Summary
from .experiments.sweep import Sweep, find_any
from .experiments.trials import Choices, begin, carry_on
from .handle import JobHandle, Part
from .jobfile.job_file import JobFile, read_job_file
from .jobfile.overrides import Override, from_value
from .jobfile.saved import secrets_of
from .local.disk import Extent
from .local.engine import choose_engine
from .local.run import LocalRun
from .local.runner import run_job
from .project.image import FLAVOURS, Built, build_for_job, build_image
from .project.templates import JOB_FILE, start_project
from .scores import Goal

Job = str | PathLike[str] | Mapping[str, Any]
"""A job file's path, or its content."""
Overrides = Mapping[str, object] | None
Target = JobHandle | Sweep | str | PathLike[str] | None
"""A handle, or what a command takes as its NAME. None is the latest."""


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
    return finding.attach(name, region)


def find_job(name: str | None = None, region: str | None = None) -> JobHandle:
    """The run or the job that a command would take this name for. By default, the latest."""
    return finding.find_job(name, region)


def list_jobs(
    *,
    local: bool = False,
    state: str = "",
    name: str = "",
    limit: int = 20,
    region: str | None = None,
) -> list[Summary]:
    """SageMaker's jobs or the working directory's runs, the newest first."""
    if state not in ("", *STATES):
        raise JobError(f"state: expected one of {', '.join(STATES)}, but got {state!r}.")
    return summary.list_jobs(None if local else Aws(region), name, state, limit)


def download(
    job: Target = None, what: Part = "model", output: str | PathLike[str] | None = None
) -> Path:
    """Returns the folder, which must be new or empty. Of a sweep, the best trial is taken."""
    if what not in get_args(Part):
        raise JobError(f"what: expected one of {', '.join(get_args(Part))}, but got {what!r}.")
    found = _found(job)
    chosen = found.best() if isinstance(found, Sweep) else found
    return downloading.download(chosen, what, Path(output) if output else None)


@overload
def resume(job: Sweep, overrides: Overrides = None) -> Sweep: ...
@overload
def resume(job: JobHandle | None = None, overrides: Overrides = None) -> JobHandle: ...
@overload
def resume(job: str | PathLike[str], overrides: Overrides = None) -> JobHandle | Sweep: ...
def resume(job: Target = None, overrides: Overrides = None) -> JobHandle | Sweep:
    """A run or a sweep is returned at its end, and a new job on SageMaker at once."""
    found = _found(job, only_own=True)
    if isinstance(found, Sweep):
        carry_on(found, _changes(overrides))
        return found
    return resuming.resume(found, _changes(overrides))


def shell(job: Target = None, command: str | None = None, *, host: str | None = None) -> int:
    """It also takes a job file's path. Returns the shell's exit code."""
    if isinstance(job, str | PathLike) and Path(job).is_file():
        return open_shell(Path(job), (), None, host, command)
    found = _found(job, only_own=True)
    return open_shell(found.best() if isinstance(found, Sweep) else found, (), None, host, command)


def sweep(
    job: Job,
    vary: Mapping[str, str | Sequence[object]],
    overrides: Overrides = None,
    *,
    trials: int | None = None,
    seed: int = 0,
    metric: str | None = None,
    goal: Goal | None = None,
    submit: bool = False,
    parallel: int = Choices.parallel,
    engine: Literal["auto", "docker", "processes"] = "auto",
    download: bool = False,
) -> Sweep:
    """Returns once all trials have ended, or at Ctrl-C. `vary` has lists, or ranges as text."""
    file = _read(job, overrides)
    chosen = choose_trials({key: axis_of(key, each) for key, each in vary.items()}, trials, seed)
    begun = begin(file, chosen, Choices(metric, goal, submit, parallel, engine, download))
    carry_on(begun, secrets_of(file))
    return begun


def compare(*jobs: JobHandle | Sweep | str | PathLike[str]) -> Comparison:
    """Without any, the latest sweep's trials, or else the latest two."""
    return comparison.compare(comparison.to_compare([_found(job) for job in jobs], None))


def clean(
    *runs: LocalRun | Sweep | str | PathLike[str],
    what: Extent = "copies",
    older_than_days: float = 0,
    dry_run: bool = False,
) -> list[Cleaned]:
    """Without any run, all of the working directory's. It asks no question."""
    if what not in get_args(Extent):
        raise JobError(f"what: expected one of {', '.join(get_args(Extent))}, but got {what!r}.")
    names = [os.fspath(run.path if isinstance(run, LocalRun | Sweep) else run) for run in runs]
    return clean_runs(names, what, older_than_days, dry_run)


def _found(job: Target, only_own: bool = False) -> JobHandle | Sweep:
    if job is None or isinstance(job, str | PathLike):
        return find_any(None if job is None else os.fspath(job), None, only_own)
    return job


def _changes(overrides: Overrides) -> list[Override]:
    return [from_value(k, v, f"overrides[{k!r}]") for k, v in (overrides or {}).items()]


def _read(job: Job, overrides: Overrides) -> JobFile:
    return read_job_file(job if isinstance(job, Mapping) else Path(job), _changes(overrides))
