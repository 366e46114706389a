"""One host's workers: their command, their ranks and their variables."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..contract.code import Entry
from ..contract.errors import JobError
from ..contract.job import Job
from ..contract.machine import Machine, installed_versions
from ..contract.variables import sagemaker_variables
from .defaults import MASTER_PORT, default_variables
from .engines import parameter_server_config, rank_variables, serves_store
from .hardware import fit_hardware
from .program import Program
from .script import LAUNCHERS, script_program

# Linux starts no program that has a longer argument, or NAME=value pair.
_MAX_STRING_BYTES = 128 * 1024 - 1


class Worker(NamedTuple):
    rank: int
    variables: Mapping[str, str]
    cpus: Sequence[int] = ()
    """Whatever binding mpirun was asked for."""


class Service(NamedTuple):
    """A process that serves the workers, and is ended after them."""

    name: str
    command: tuple[str, ...]
    variables: Mapping[str, str]


class Plan(NamedTuple):
    program: Program
    variables: Mapping[str, str]
    """What every worker's environment gains. Each worker adds its own."""
    workers: tuple[Worker, ...]
    services: tuple[Service, ...]
    world_size: int
    trains: bool
    """Whether the job waits for the workers. Not outside the training group, nor if they serve."""
    notes: tuple[str, ...]

    @property
    def shape(self) -> str:
        hosts, size = len(self.program.team.hosts), self.world_size
        if not self.trains and self.program.distribution.has_coordinator:
            return "serving the first host"
        if not self.trains:
            return "outside the training group"
        if hosts > 1:
            return f"multi-host, {size} processes on {hosts} hosts"
        return f"multi-process, {size} processes" if size > 1 else "one process"


def make_plan(job: Job, machine: Machine, entry: Entry | None = None) -> Plan:
    """`entry` is what a script turned out to be, once its code is there to look at."""
    if job.script:
        program = script_program(job, machine, job.script, entry)
    else:
        from .built_in import built_in_program  # A script's start does not pay for this.

        program = built_in_program(job, machine)
    for argument in filter(_too_long, program.command):
        raise JobError(
            f"The hyperparameter that gives {argument[:40]!r}... is longer than the limit of "
            "128 KiB. Pass it as a file in a channel."
        )
    variables, notes = default_variables(job, machine, program)
    variables |= sagemaker_variables(job, machine, program.name, program.team)
    variables["SM_MASTER_PORT"] = job.environment.get("MASTER_PORT", str(MASTER_PORT))
    if torch_version := installed_versions(program.python).get("torch"):
        variables["SM_DLC_TORCH_VERSION"] = torch_version
    variables |= program.variables
    if not program.awaits_imports:
        fitted, remarks = fit_hardware(job, machine, program)
        variables, notes = variables | fitted, [*notes, *remarks]
    variables["PATH"] = _with_python(program.python, variables.get("PATH"), job)
    inherited = variables.get("PYTHONPATH", job.environment.get("PYTHONPATH"))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(LAUNCHERS / "probe"), inherited]))
    for name in [name for name, value in variables.items() if _too_long(f"{name}={value}")]:
        del variables[name]
        notes.append(f"{name} is left out: it is longer than Linux allows a variable to be.")
    world_size = program.distribution.total_processes or program.processes * len(program.team.hosts)
    return Plan(
        program=program,
        variables=variables,
        workers=_workers(job, program, world_size),
        services=_services(job, program, world_size),
        world_size=world_size,
        trains=_is_waited_for(job, program),
        notes=(*program.notes, *notes),
    )


def _workers(job: Job, program: Program, world_size: int) -> tuple[Worker, ...]:
    if job.cluster.current_host not in program.team.hosts:
        return () if program.is_built_in else (Worker(0, {}),)
    first = program.team.hosts.index(job.cluster.current_host) * program.processes
    ranks = range(first, min(first + program.processes, world_size))
    return tuple(
        Worker(rank, rank_variables(job, program, rank, rank - first, len(ranks), world_size))
        for rank in ranks
    )


def _is_waited_for(job: Job, program: Program) -> bool:
    if program.distribution.has_coordinator:
        return job.cluster.current_host == program.team.leader
    return job.cluster.current_host in program.team.hosts


def _services(job: Job, program: Program, world_size: int) -> tuple[Service, ...]:
    if serves_store(job, program, world_size) and job.cluster.current_host == program.team.leader:
        return (Service("store", (program.python, str(LAUNCHERS / "torch_store.py")), {}),)
    if program.distribution.engine != "parameter_server":
        return ()
    command = (program.python, str(LAUNCHERS / "parameter_server.py"))
    variables = {"TF_CONFIG": parameter_server_config(job, program), "CUDA_VISIBLE_DEVICES": ""}
    return (Service("parameter server", command, variables),)


def _with_python(python: str, search_path: str | None, job: Job) -> str:
    folders = (search_path or job.environment.get("PATH", os.defpath)).split(os.pathsep)
    return os.pathsep.join(dict.fromkeys([str(Path(python).parent), *folders]))


def _too_long(text: str) -> bool:
    return len(os.fsencode(text)) > _MAX_STRING_BYTES
