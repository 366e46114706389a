"""The commands about a job that has been started: `status`, `logs`, `stop` and `report`."""

import sys
import time
from pathlib import Path

import click

from ...contract.errors import JobError
from ..api import find_job
from ..local.run import LocalRun
from ..terminal import plain, say
from .common import print_json, region_option
from .watching import show_logs, summary


@click.command()
@click.argument("name")
@region_option
@click.option("--json", "as_json", is_flag=True, help="Its whole description, as JSON.")
def status(name: str, region: str | None, as_json: bool) -> None:
    """Print the state, failure reason and billable time of NAME, a SageMaker job or a run's folder.

    The exit code is the job's, and 0 while it runs. `run` replays a SageMaker job's --json.
    """
    details = find_job(name, region).details()
    if as_json:
        print_json(details.description)
    else:
        lines = [*summary(details), ""]
        for phase in details.phases:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(phase.time))
            lines.append(plain(f"{when}  {phase.event}"))
        click.echo("\n".join(lines).rstrip())
    sys.exit(details.status.exit_code or 0)


@click.command()
@click.argument("name")
@region_option
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends. Ctrl-C detaches.")
def logs(name: str, region: str | None, follow: bool) -> None:
    """Print all hosts' logs of NAME, a SageMaker job or a run's folder.

    The exit code is the job's.
    """
    sys.exit(show_logs(find_job(name, region), follow))


@click.command()
@click.argument("name")
@region_option
@click.option("--follow", "-f", is_flag=True, help="Follow its logs, and end with its exit code.")
def stop(name: str, region: str | None, follow: bool) -> None:
    """Stop NAME, a SageMaker job or a run's folder. It has two minutes to save its work."""
    job = find_job(name, region)
    if job.stop():
        say(f"Stopping {job.name}. It has two minutes to save its work.")
    else:
        details = job.details()
        if details.status.state == "InProgress":
            raise JobError(" ".join([f"{job.name} cannot be stopped.", *details.advice]))
        say(f"There is nothing to stop: {job.name} is {details.status.state}.")
    if follow:
        sys.exit(show_logs(job, follow=True))


@click.command()
@click.argument("name")
@region_option
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    help="[default: report.html in the run's folder, or NAME.html]",
)
def report(name: str, region: str | None, output: Path | None) -> None:
    """Write one HTML page about NAME, a SageMaker job or a run's folder, and print its path."""
    job = find_job(name, region)
    default = job.path / "report.html" if isinstance(job, LocalRun) else f"{job.name}.html"
    click.echo(job.report(output or default))
