"""The options and the output that several commands share."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ..jobfile.job_file import JobFile, read_job_file
from ..jobfile.overrides import channel_folder, from_text, from_value
from ..jobfile.schema import MAX_HOSTS

job_argument = click.argument("job", type=click.Path(path_type=Path))
hosts_option = click.option(
    "--hosts", type=click.IntRange(1, MAX_HOSTS), help="How many hosts, instead of the job file's."
)
set_option = click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a value of the job file, such as hyperparameters.lr=1e-4.",
)
region_option = click.option("--region", help="The AWS region. [default: your AWS profile's]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the facts as JSON.")


def _read_variables(_context: object, _option: object, given: Sequence[str]) -> dict[str, str]:
    if not all(re.match(r"[A-Za-z_]\w*=", each) for each in given):
        raise click.BadParameter("expected NAME=VALUE.")
    return dict(each.split("=", 1) for each in given)


variables_option = click.option(
    "--env",
    "-e",
    "variables",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_read_variables,
    help="Set a variable for the server.",
)


def read_job(
    job: Path | Mapping[str, Any],
    changes: Sequence[str],
    options: dict[str, object],
    channels: Sequence[str] = (),
) -> JobFile:
    """`options` are those that stand for a key of the job file."""
    given = [from_value(k, v, "--" + k.split(".")[-1]) for k, v in options.items() if v]
    return read_job_file(job, [*map(from_text, changes), *map(channel_folder, channels), *given])


def print_json(content: Any) -> None:
    click.echo(json.dumps(content, indent=2, default=str))
