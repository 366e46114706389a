"""`trainshed list`."""

import dataclasses
import time

import click

from ...contract.errors import JobError
from ..cloud.aws import Aws
from ..cloud.cost import dollars
from ..experiments.finding import local_runs
from ..experiments.summary import STATES, Summary, list_jobs
from ..terminal import say
from .common import json_option, print_json, region_option
from .tables import number, print_table, shortened

_HEADINGS = ("NAME", "STATE", "AGE", "HARDWARE", "METRIC", "COST", "REASON")
_FOR_RUNS = "For the runs on this machine: trainshed list --local"


@click.command("list")
@click.option("--local", "-l", is_flag=True, help="The runs that were started from this folder.")
@click.option(
    "--state", type=click.Choice(STATES, case_sensitive=False), help="Only those in this state."
)
@click.option("--name", default="", metavar="TEXT", help="Only those whose name contains TEXT.")
@click.option("--limit", "-n", type=click.IntRange(1), default=20, help="How many. [default: 20]")
@region_option
@json_option
def list(
    local: bool, state: str | None, name: str, limit: int, region: str | None, as_json: bool
) -> None:
    """Print the account's SageMaker jobs, or this folder's runs, the newest first."""
    aws = None if local else Aws(region)
    if aws and not aws.region:
        say("No AWS region is set, so these are the runs on this machine.")
        aws = None
    try:
        rows = list_jobs(aws, name, state or "", limit)
    except JobError as error:
        raise JobError(f"{error}\n{_FOR_RUNS}" if aws else str(error)) from None
    if as_json:
        print_json([dataclasses.asdict(row) for row in rows])
    elif rows:
        print_table(_HEADINGS, map(_cells, rows))
    else:
        kind = f"jobs in {aws.region}" if aws else "runs"
        say(f"There are no such {kind}." if name or state else f"There are no {kind}.")
    if len(rows) == limit:
        say(f"These are the newest {limit}. For more, raise --limit.")
    elif aws and not rows and local_runs():
        say(_FOR_RUNS)


def _cells(row: Summary) -> tuple[str, ...]:
    return (
        row.name,
        row.state + ("" if row.phase in ("", row.state) else f" ({row.phase})"),
        _age(time.time() - row.started),
        row.hardware,
        f"{row.metric}={number(row.value)}" if row.metric else "",
        "" if row.is_local else dollars(row.cost),
        shortened(row.reason),
    )


def _age(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
