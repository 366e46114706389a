"""`trainshed submit`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ..cloud.aws import Aws
from ..cloud.description import masked
from ..cloud.submit import offline_request, submit_job
from ..terminal import say
from .common import hosts_option, job_argument, print_json, read_job, region_option, set_option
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
def submit(
    job: Path,
    hosts: int | None,
    changes: Sequence[str],
    region: str | None,
    dry_run: bool,
    detach: bool,
    no_lookups: bool,
) -> None:
    """Check the job file JOB, upload what is local, and run it on SageMaker.

    The exit code is the job's. Ctrl-C detaches, and leaves the job running.
    """
    file = read_job(job, changes, {"hosts": hosts, "sagemaker.region": region})
    if dry_run:
        print_json(masked(offline_request(file), file.secrets))
        return
    submitted = submit_job(file, Aws(file.sagemaker.region), lookups=not no_lookups)
    if not detach:
        sys.exit(show_logs(submitted, follow=True))
    click.echo(submitted.name)
    say(f"To follow it: {submitted.command('logs --follow')}")
