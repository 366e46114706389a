"""The commands that start a project: `init` and `schema`."""

import shlex
from pathlib import Path

import click

from ..jobfile.json_schema import json_schema
from ..project.templates import start_project, templates
from ..terminal import say
from .common import json_option, print_json


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False), default=".")
@click.option(
    "--template",
    "-t",
    metavar="NAME",
    shell_complete=lambda context, option, start: [n for n in templates() if n.startswith(start)],
    help=f"One of {', '.join(templates())}. [default: torch, unless the folder has a script]",
)
@click.option("--script", metavar="FILE", help="Which of the folder's scripts the job runs.")
@json_option
def init(folder: Path, template: str | None, script: str | None, as_json: bool) -> None:
    """Write a project that runs at once into FOLDER, by default this one.

    In a folder that has a script, write only a job file for it. Nothing is overwritten.
    """
    job, *others = start_project(folder, template, script)
    if as_json:
        print_json({"job": job, "files": [job, *others]})
        return
    tops = dict.fromkeys(folder / path.relative_to(folder).parts[0] for path in (job, *others))
    say(f"Wrote {', '.join(map(str, tops))}.")
    say(f"To rehearse it: trainshed run {shlex.quote(str(job))}")


@click.command()
def schema() -> None:
    """Print the job file's JSON Schema, with which an editor completes and checks its keys."""
    print_json(json_schema())
