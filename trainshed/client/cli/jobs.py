"""The commands about a job that has been started: `status`, `logs`, `stop` and `report`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from ...contract.errors import JobError
from ..api import find_job
from ..handle import Details, JobHandle, LogLine
from ..local.run import LocalRun
from ..terminal import Terminal, billable_time, plain, say
from .common import print_json, region_option

DETACHED = 130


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
            lines.append(f"{when}  {phase.event}")
        click.echo("\n".join(map(plain, lines)).rstrip())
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


def show_logs(job: JobHandle, follow: bool) -> int:
    """Returns the job's exit code, or 0 if it is still running."""
    terminal = Terminal()
    told: set[tuple[int, str]] = set()
    details: Details | None = None
    try:
        for seen in job.watch(follow):
            if isinstance(seen, LogLine):
                tag = seen.host if details and details.status.hosts > 1 else ""
                terminal.show([seen.text.encode(errors="replace")], tag)
                continue
            details = seen
            if follow:
                _tell_new_phases(details, told)
    except KeyboardInterrupt:
        if not details or details.status.exit_code is None:
            say(f"Detached. The job goes on{', and so does its bill' if job.is_billed else ''}.")
            say(f"To follow it: {job.command('logs --follow')}")
            say(f"To stop it: {job.command('stop')}")
        return DETACHED
    finally:
        terminal.finish()
    assert details
    for line in summary(details):
        say(plain(line))
    return details.status.exit_code or 0


def _tell_new_phases(details: Details, told: set[tuple[int, str]]) -> None:
    phases = [phase.event for phase in details.phases] or [details.status.phase]
    for number, text in enumerate(phases):
        if text and (number, text) not in told:
            told.add((number, text))
            say(text)


def summary(details: Details) -> Iterator[str]:
    status = details.status
    phase = "" if status.phase in ("", status.state) else f" ({status.phase})"
    code = f" with exit code {status.exit_code}" if status.state == "Failed" else ""
    yield f"{status.name}: {status.state}{phase}{code}"
    if status.reason:
        yield f"Reason: {status.reason}"
    if billed := billable_time(status):
        yield f"Billable time: {billed}"
    if status.metrics:
        values = (f"{name}={value:.6g}" for name, value in status.metrics.items())
        yield "Metrics: " + " ".join(values)
    if status.model and status.state in ("Completed", "Stopped"):
        yield f"Model: {status.model}"
    yield from details.advice
