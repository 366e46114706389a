"""The few facts by which `list` shows a run or a job."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from ..cloud.aws import Aws
from ..cloud.listing import newest_jobs
from ..handle import Details, JobHandle
from ..report.finals import final_metrics
from ..scores import main_metric
from .finding import local_runs

STATES = ("InProgress", "Stopping", "Completed", "Failed", "Stopped")


@dataclass(frozen=True)
class Summary:
    name: str
    """What names it in a command."""
    is_local: bool
    state: str
    phase: str
    started: float
    """A Unix time."""
    hardware: str
    metric: str | None
    """The one that a model is most likely judged by."""
    value: float | None
    cost: float | None
    """In US dollars so far, or None if the price is unknown."""
    reason: str
    """The first line of a failure's."""


def list_jobs(aws: Aws | None, name_part: str, state: str, limit: int) -> list[Summary]:
    """The newest first. Without `aws`, the runs of the working directory."""
    jobs: Iterable[JobHandle]
    if aws:
        jobs = newest_jobs(aws, name_part, state)
    else:
        named = (run for run in local_runs() if name_part in run.reference or name_part in run.name)
        jobs = (run for run in named if state in ("", run.status().state))
    return [_summary(job) for job in itertools.islice(jobs, limit)]


def metrics_of(job: JobHandle, details: Details, wanted: str | None = None) -> dict[str, float]:
    """Its logs and files are read only if its status lacks the wanted metric, or any main one."""
    metrics = dict(details.status.metrics)
    is_enough = wanted in metrics if wanted else main_metric(metrics)
    return metrics if is_enough else metrics | final_metrics(job)


def _summary(job: JobHandle) -> Summary:
    details = job.details()
    status = details.status
    is_noted = job.is_billed or "final_metrics" in details.description
    metrics = status.metrics if is_noted else metrics_of(job, details)
    metric = main_metric(metrics)
    return Summary(
        name=job.reference,
        is_local=not job.is_billed,
        state=status.state,
        phase=status.phase,
        started=details.started,
        hardware=details.hardware.get("Instances", ""),
        metric=metric,
        value=metrics[metric] if metric else None,
        cost=job.cost(details),
        reason=status.reason.partition("\n")[0],
    )
