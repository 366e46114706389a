"""`trainshed plan`."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ...contract.machine import count_cpus, count_gpus
from ...contract.secrets import Masker
from ..jobfile.memory import memory_notes
from ..jobfile.rehearsal import Rehearsal, container_rehearsal
from .common import hosts_option, job_argument, json_option, print_json, read_job, set_option

Facts = dict[str, Any]


@click.command()
@job_argument
@hosts_option
@set_option
@click.option(
    "--gpus",
    type=click.IntRange(0, 64),
    help="GPUs on each host. [default: this machine's, divided]",
)
@json_option
def plan(
    job: Path, hosts: int | None, changes: Sequence[str], gpus: int | None, as_json: bool
) -> None:
    """Print each host's processes, arguments and variables for the job file JOB. Start nothing."""
    file = read_job(job, changes, {"hosts": hosts})
    all_gpus = count_gpus(os.environ) if gpus is None else gpus * file.hosts
    rehearsal = container_rehearsal(file, count_cpus(), all_gpus)
    rehearsal.check()
    overview = _overview(rehearsal)
    # One at a time, since many hosts with many processes make a long text.
    each_host = (_host(rehearsal, name) for name in rehearsal.hosts)
    if as_json:
        print_json(overview | {"hosts": list(each_host)})
        return
    click.echo(f"{overview['name']}: {overview['program']}, {overview['shape']}")
    for note in overview["notes"]:
        click.echo(f"Note: {note}")
    for line in overview["memory"]:
        click.echo(line)
    for host in each_host:
        click.echo("\n".join(_lines(host)))


def _overview(rehearsal: Rehearsal) -> Facts:
    first = rehearsal.plan(rehearsal.hosts[0])
    return {
        "name": rehearsal.file.name,
        "program": first.program.name,
        "shape": first.shape,
        "world_size": rehearsal.check().world_size,
        "notes": list(map(rehearsal.file.secrets.text, first.notes)),
        "memory": list(memory_notes(rehearsal.file, rehearsal.check())),
    }


def _host(rehearsal: Rehearsal, name: str) -> Facts:
    planned, secrets = rehearsal.plan(name), rehearsal.file.secrets
    # The image decides PATH.
    shared = {variable: text for variable, text in planned.variables.items() if variable != "PATH"}
    return {
        "name": name,
        "folder": str(planned.program.folder),
        "command": list(map(secrets.text, planned.program.command)),
        "variables": _masked(rehearsal.environment() | shared, secrets),
        "processes": [
            {"rank": worker.rank, "variables": _masked(worker.variables, secrets)}
            for worker in planned.workers
        ],
        "services": [
            {
                "name": service.name,
                "command": list(map(secrets.text, service.command)),
                "variables": _masked(service.variables, secrets),
            }
            for service in planned.services
        ],
    }


def _masked(variables: Mapping[str, str], secrets: Masker) -> dict[str, str]:
    return {name: secrets.text(text) for name, text in sorted(variables.items())}


def _lines(host: Facts) -> Iterator[str]:
    yield f"\n{host['name']}"
    yield f"  folder: {host['folder']}"
    yield f"  command: {' '.join(map(_quote, host['command']))}"
    yield "  variables:"
    yield from _assignments(host["variables"])
    for process in host["processes"]:
        yield f"  process of rank {process['rank']}:"
        yield from _assignments(process["variables"])
    for service in host["services"]:
        yield f"  {service['name']}: {' '.join(map(_quote, service['command']))}"
        yield from _assignments(service["variables"])


def _assignments(variables: Mapping[str, str]) -> Iterator[str]:
    return (f"    {name}={_quote(text)}" for name, text in variables.items())


def _quote(text: str) -> str:
    """Control characters are shown, not sent to the terminal."""
    return shlex.quote(text) if text.isprintable() else repr(text)
