"""The options and the output that several commands share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ...contract.secrets import Masker
from ..jobfile.job_file import JobFile, read_job_file
from ..jobfile.overrides import channel_folder, from_text, from_value
from ..jobfile.schema import MAX_HOSTS

_USERS_FIELDS = (
    *("HyperParameters", "Environment", "Tags", "ContainerEntrypoint", "ContainerArguments"),
    *("FailureReason", "StatusMessage"),
)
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


def read_job(
    job: Path, changes: Sequence[str], options: dict[str, object], channels: Sequence[str] = ()
) -> JobFile:
    """`options` are those that stand for a key of the job file."""
    given = [from_value(k, v, "--" + k.split(".")[-1]) for k, v in options.items() if v]
    return read_job_file(job, [*map(from_text, changes), *map(channel_folder, channels), *given])


def print_json(content: Any, secrets: Masker) -> None:
    click.echo(json.dumps(_masked(content, secrets), indent=2, default=str))


def _masked(part: Any, secrets: Masker, is_users_own: bool = False) -> Any:
    """Only the user's own values are masked: a short secret may also be part of a name."""
    if isinstance(part, dict):
        return {k: _masked(v, secrets, is_users_own or k in _USERS_FIELDS) for k, v in part.items()}
    if isinstance(part, list):
        return [_masked(item, secrets, is_users_own) for item in part]
    return secrets.text(part) if is_users_own and isinstance(part, str) else part
