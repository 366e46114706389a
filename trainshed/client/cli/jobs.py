"""The commands about a job that has been started: `status`, `logs`, `stop` and `report`."""

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ...contract.errors import JobError
from ..cloud.cost import dollars
from ..experiments.finding import find_job, find_sweep
from ..experiments.sweep import Sweep, sweep_of
from ..handle import Details, JobHandle, LogLine
from ..local.run import LocalRun
from ..terminal import Terminal, billable_time, plain, say
from .common import json_option, print_json, region_option
from .sweeping import show_ranking

DETACHED = 130
name_argument = click.argument("name", required=False)


@click.command()
@name_argument
@region_option
@json_option
def status(name: str | None, region: str | None, as_json: bool) -> None:
    """Print the state, failure reason, metrics and cost of NAME.

    NAME is a job, a run or a sweep, by default the latest job or run. The exit code is the job's,
    and 0 while it runs. `run` replays a SageMaker job's --json.
    """
    if path := find_sweep(name):
        sweep = Sweep(path)
        show_ranking(sweep, sweep.ranking(), as_json)
        return
    job = find_job(name, region)
    details = job.details()
    cost = job.cost(details)
    if as_json:
        print_json({**details.description, "state": details.status.state, "cost": cost})
    else:
        lines = [*summary(details, f"Cost: {dollars(cost)}" if job.is_billed else ""), ""]
        for phase in details.phases:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(phase.time))
            lines.append(f"{when}  {phase.event}")
        click.echo("\n".join(map(plain, lines)).rstrip())
    sys.exit(details.status.exit_code or 0)


@click.command()
@name_argument
@region_option
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends. Ctrl-C detaches.")
@json_option
def logs(name: str | None, region: str | None, follow: bool, as_json: bool) -> None:
    """Print all hosts' logs of NAME, a job or a run, by default the latest.

    The exit code is the job's. With --json, each line is an object with its host and text.
    """
    sys.exit(show_logs(find_job(name, region), follow, as_json))


@click.command()
@name_argument
@region_option
@click.option("--follow", "-f", is_flag=True, help="Follow its logs, and end with its exit code.")
@json_option
def stop(name: str | None, region: str | None, follow: bool, as_json: bool) -> None:
    """Stop NAME, which has two minutes to save its work.

    NAME is a job, a run or a sweep, by default the latest job or run of this folder.
    """
    if path := find_sweep(name):
        sweep = Sweep(path)
        was_running = sweep.stop()
        say(f"Stopping {sweep.reference}." if was_running else "None of its trials is running.")
        if as_json:
            print_json({"name": sweep.reference, "was_running": was_running})
        return
    job = find_job(name, region, only_own=True)
    was_running = job.stop()
    if was_running:
        say(f"Stopping {job.name}. It has two minutes to save its work.")
    else:
        details = job.details()
        if details.status.state == "InProgress":
            raise JobError(" ".join([f"{job.name} cannot be stopped.", *details.advice]))
        say(f"There is nothing to stop: {job.name} is {details.status.state}.")
    if job.is_billed and (whole := sweep_of(job)):
        say(f"It is one trial of a sweep. To stop all: {whole.command('stop')}")
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        exit_code = show_logs(job, follow=True) if follow else 0
    if as_json:
        print_json(status_as_json(job) | {"was_running": was_running})
    sys.exit(exit_code)


@click.command()
@name_argument
@region_option
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The page. [default: report.html in the run's folder, or NAME.html]",
)
@json_option
def report(name: str | None, region: str | None, output: Path | None, as_json: bool) -> None:
    """Write one HTML page about NAME, a job or a run, by default the latest, and print its path."""
    job = find_job(name, region)
    default = job.path / "report.html" if isinstance(job, LocalRun) else f"{job.name}.html"
    page = job.report(output or default)
    if as_json:
        print_json(status_as_json(job) | {"page": page})
    else:
        click.echo(page)


def status_as_json(job: JobHandle) -> dict[str, Any]:
    return dataclasses.asdict(job.status()) | {"name": job.reference}


def show_logs(job: JobHandle, follow: bool, as_json: bool = False) -> int:
    """Returns the job's exit code, or 0 if it is still running."""
    terminal = Terminal()
    told: set[tuple[int, str]] = set()
    details: Details | None = None
    try:
        for seen in job.watch(follow):
            if isinstance(seen, LogLine) and as_json:
                terminal.show([json.dumps(seen._asdict()).encode()], "")
                continue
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


def summary(details: Details, cost: str = "") -> Iterator[str]:
    status = details.status
    phase = "" if status.phase in ("", status.state) else f" ({status.phase})"
    code = f" with exit code {status.exit_code}" if status.state == "Failed" else ""
    yield f"{status.name}: {status.state}{phase}{code}"
    if status.reason:
        yield f"Reason: {status.reason}"
    if billed := billable_time(status):
        yield f"Billable time: {billed}"
    if cost:
        yield cost
    if status.metrics:
        values = (f"{name}={value:.6g}" for name, value in status.metrics.items())
        yield "Metrics: " + " ".join(values)
    if status.model and status.state in ("Completed", "Stopped"):
        yield f"Model: {status.model}"
    yield from details.advice
