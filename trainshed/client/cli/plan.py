"""`trainshed plan`: what each host would run."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click

from ...contract.machine import count_cpus, count_gpus
from ...contract.secrets import Masker
from ..jobfile.rehearsal import Rehearsal, container_rehearsal
from .common import hosts_option, job_argument, read_job, set_option


@click.command()
@job_argument
@hosts_option
@set_option
@click.option(
    "--gpus",
    type=click.IntRange(0, 64),
    help="GPUs on each host. [default: this machine's, divided]",
)
def plan(job: Path, hosts: int | None, changes: Sequence[str], gpus: int | None) -> None:
    """Print each host's processes, arguments and variables for the job file JOB. Start nothing."""
    file = read_job(job, changes, {"hosts": hosts})
    all_gpus = count_gpus(os.environ) if gpus is None else gpus * file.hosts
    rehearsal = container_rehearsal(file, count_cpus(), all_gpus)
    rehearsal.check()
    for line in describe(rehearsal):
        click.echo(line)


def describe(rehearsal: Rehearsal) -> Iterator[str]:
    """Line by line, since many hosts with many processes make a long text."""
    secrets = rehearsal.file.secrets
    for host in rehearsal.hosts:
        plan = rehearsal.plan(host)
        if host == rehearsal.hosts[0]:
            yield f"{rehearsal.file.name}: {plan.program.name}, {plan.shape}"
            yield from (f"Note: {secrets.text(note)}" for note in plan.notes)
        yield f"\n{host}"
        yield f"  folder: {plan.program.folder}"
        yield f"  command: {_command(plan.program.command, secrets)}"
        yield "  variables:"
        # The image decides PATH.
        shared = {name: value for name, value in plan.variables.items() if name != "PATH"}
        yield from _assignments(rehearsal.environment() | shared, secrets)
        for worker in plan.workers:
            yield f"  process of rank {worker.rank}:"
            yield from _assignments(worker.variables, secrets)
        for service in plan.services:
            yield f"  {service.name}: {_command(service.command, secrets)}"
            yield from _assignments(service.variables, secrets)


def _command(words: Sequence[str], secrets: Masker) -> str:
    return " ".join(_quote(secrets.text(word)) for word in words)


def _assignments(variables: Mapping[str, str], secrets: Masker) -> Iterator[str]:
    return (f"    {name}={_quote(secrets.text(text))}" for name, text in sorted(variables.items()))


def _quote(text: str) -> str:
    """Control characters are shown, not sent to the terminal."""
    return shlex.quote(text) if text.isprintable() else repr(text)
