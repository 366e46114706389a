"""`trainshed submit`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ..cloud.aws import Aws
from ..cloud.cost import estimate
from ..cloud.description import masked
from ..cloud.submit import offline_request, submit_job
from ..terminal import say
from .common import (
    hosts_option,
    job_argument,
    json_option,
    print_json,
    read_job,
    region_option,
    set_option,
)
from .jobs import show_logs


@click.command()
@job_argument
@hosts_option
@set_option
@region_option
@click.option(
    "--dry-run", is_flag=True, help="Print the request. It needs no credentials or network."
)
@click.option("--detach", "-d", is_flag=True, help="Print the job's name, and do not follow it.")
@click.option("--no-lookups", is_flag=True, help="Do not ask AWS whether the image and data exist.")
@json_option
def submit(
    job: Path,
    hosts: int | None,
    changes: Sequence[str],
    region: str | None,
    dry_run: bool,
    detach: bool,
    no_lookups: bool,
    as_json: bool,
) -> None:
    """Check the job file JOB, upload what is local, and run it on SageMaker.

    The exit code is the job's. Ctrl-C detaches, and leaves the job running. --json detaches
    at once.
    """
    file = read_job(job, changes, {"hosts": hosts, "sagemaker.region": region})
    if dry_run:
        print_json(masked(offline_request(file), file.secrets))
        return
    aws = Aws(file.sagemaker.region)
    submitted = submit_job(file, aws, lookups=not no_lookups)
    if as_json:
        cost = estimate(file, aws)
        limits = {"hourly_cost": cost.hourly, "most_cost": cost.most, "max_run": cost.max_run}
        print_json({"name": submitted.name, "region": aws.region, **limits})
        return
    if not detach:
        sys.exit(show_logs(submitted, follow=True))
    click.echo(submitted.name)
    say(f"To follow it: {submitted.command('logs --follow')}")
