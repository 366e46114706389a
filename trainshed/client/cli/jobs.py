"""The commands about a job that has been started: `status`, `logs`, `stop` and `report`."""

import os
import sys
from pathlib import Path

import click

from ..cloud.job import SageMakerJob, secrets_of, status_of
from ..cloud.watching import history, show_logs, summary
from ..local.run import LocalRun
from ..terminal import say
from .common import print_json, region_option


@click.command()
@click.argument("name")
@region_option
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends. Ctrl-C detaches.")
def logs(name: str, region: str | None, follow: bool) -> None:
    """Print the logs of all hosts of the SageMaker job NAME. The exit code is the job's."""
    sys.exit(show_logs(SageMakerJob.named(name, region), follow))


@click.command()
@click.argument("name")
@region_option
@click.option("--json", "as_json", is_flag=True, help="Its whole description, which `run` replays.")
def status(name: str, region: str | None, as_json: bool) -> None:
    """Print the state, failure reason and billable time of the SageMaker job NAME.

    The exit code is the job's, and 0 while it runs.
    """
    description = SageMakerJob.named(name, region).describe()
    if as_json:
        print_json(description, secrets_of(description))
    else:
        click.echo("\n".join([*summary(description), "", *history(description)]).rstrip())
    sys.exit(status_of(description).exit_code or 0)


@click.command()
@click.argument("name")
@region_option
@click.option("--follow", "-f", is_flag=True, help="Follow its logs, and end with its exit code.")
def stop(name: str, region: str | None, follow: bool) -> None:
    """Stop the SageMaker job NAME, which then has two minutes to save its work."""
    job = SageMakerJob.named(name, region)
    if job.stop():
        say(f"Stopping {job.name}. It has two minutes to save its work.")
    else:
        say(f"There is nothing to stop: {job.name} is {job.status().state}.")
    if follow:
        sys.exit(show_logs(job, follow=True))


@click.command()
@click.argument("run_or_job")
@region_option
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    help="[default: report.html in the run's folder, or NAME.html]",
)
def report(run_or_job: str, region: str | None, output: Path | None) -> None:
    """Write one HTML page about a run's folder or a SageMaker job, and print its path."""
    if os.path.isdir(run_or_job) or ("/" in run_or_job and not run_or_job.startswith("arn:")):
        local = LocalRun(run_or_job)
        click.echo(local.report(output or local.path / "report.html"))
    else:
        job = SageMakerJob.named(run_or_job, region)
        click.echo(job.report(output or f"{job.name}.html"))
