"""The commands that go back to a run or a job: `download`, `resume` and `shell`."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import click

from ..cloud.job import SageMakerJob
from ..experiments import downloading, resuming
from ..experiments.finding import find_job, find_sweep
from ..experiments.shell import open_shell
from ..experiments.sweep import Sweep
from ..handle import Part
from ..jobfile.overrides import Override, channel_folder, from_text, from_value
from ..local.folder import files_in
from ..source.files import amount
from ..terminal import say
from .common import hosts_option, json_option, print_json, region_option, set_option
from .jobs import name_argument, show_logs, status_as_json
from .rehearse import channel_option, source_option
from .sweeping import go_on_with

engine_option = click.option(
    "--engine",
    type=click.Choice(["auto", "docker", "processes"]),
    help="Run local hosts as containers or as processes. [default: as before]",
)


@click.command()
@name_argument
@click.option(
    "--what",
    type=click.Choice(get_args(Part)),
    default="model",
    help="What to fetch. [default: model]",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="A new or empty folder. [default: trainshed-downloads/NAME/WHAT]",
)
@region_option
@json_option
def download(
    name: str | None, what: Part, output: Path | None, region: str | None, as_json: bool
) -> None:
    """Fetch and unpack the model, output or checkpoints of NAME, and print their folder.

    NAME is a job or a run, by default the latest. Of a sweep, the best trial is taken.
    """
    if path := find_sweep(name):
        job = Sweep(path).best()
        say(f"The best trial is {job.reference}")
    else:
        job = find_job(name, region)
    folder = downloading.download(job, what, output)
    files = files_in(folder)
    size = sum(file.lstat().st_size for file in files.values())
    say(f"The {what} of {job.reference}: {amount(len(files), size)}")
    if as_json:
        print_json({"name": job.reference, "path": folder, "files": [*files], "bytes": size})
    else:
        click.echo(folder)


@click.command()
@name_argument
@set_option
@hosts_option
@channel_option
@source_option
@engine_option
@region_option
@click.option("--detach", "-d", is_flag=True, help="Do not follow a new job on SageMaker.")
@click.option("--no-lookups", is_flag=True, help="Do not ask AWS whether the image and data exist.")
@json_option
def resume(
    name: str | None,
    changes: Sequence[str],
    hosts: int | None,
    channels: Sequence[str],
    source: Path | None,
    engine: str | None,
    region: str | None,
    detach: bool,
    no_lookups: bool,
    as_json: bool,
) -> None:
    """Go on with NAME from its checkpoints: a job, a run or a sweep, by default the latest.

    It is started as it was, but for your changes. The exit code is the job's.
    """
    overrides = _overrides(changes, channels, hosts=hosts, source=source)
    if path := find_sweep(name):
        go_on_with(Sweep(path), overrides, as_json)
    earlier = find_job(name, region, only_own=True)
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        job = resuming.resume(earlier, overrides, engine, lookups=not no_lookups)
        is_new = isinstance(job, SageMakerJob) and job is not earlier
        if is_new and detach:
            say(f"To follow it: {job.command('logs --follow')}")
            exit_code = 0
        else:
            exit_code = show_logs(job, follow=True) if is_new else job.status().exit_code or 0
    if as_json:
        print_json(status_as_json(job))
    elif is_new and detach:
        click.echo(job.name)
    sys.exit(exit_code)


@click.command()
@name_argument
@click.option("--command", "-c", help="A command line to run in place of an interactive shell.")
@click.option("--host", help="Such as algo-2. [default: the first]")
@set_option
@channel_option
@engine_option
@region_option
def shell(
    name: str | None,
    command: str | None,
    host: str | None,
    changes: Sequence[str],
    channels: Sequence[str],
    engine: str | None,
    region: str | None,
) -> None:
    """Open a shell on a host of NAME, with a worker's variables. The exit code is the shell's.

    NAME is a running job or run, by default the latest. For a run that has ended, or a job file,
    a fresh host is made.
    """
    target = Path(name) if name and Path(name).is_file() else find_job(name, region, only_own=True)
    sys.exit(open_shell(target, _overrides(changes, channels), engine, host, command))


def _overrides(
    changes: Sequence[str], channels: Sequence[str], **options: object
) -> list[Override]:
    given = [from_value(key, value, f"--{key}") for key, value in options.items() if value]
    return [*map(from_text, changes), *map(channel_folder, channels), *given]
