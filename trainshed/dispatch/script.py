"""The user's own script as a program."""

import os
from pathlib import Path

from ..contract.arguments import script_arguments
from ..contract.code import Entry, guess_entry
from ..contract.errors import JobError
from ..contract.job import Job
from ..contract.machine import Machine
from ..contract.team import find_team
from .distribution import Distribution, read_distribution, requested_processes
from .fitting import fit_to_code
from .program import Program
from .resume import resume_variables

LAUNCHERS = Path(__file__).parent.parent / "launchers"
"""Small programs that run in the workers' Python, and so are started by their paths."""

_TENSORFLOW_ENGINES = ("mirrored", "parameter_server")


def script_program(job: Job, machine: Machine, script: str, entry: Entry | None) -> Program:
    distribution = read_distribution(job)
    team = find_team(job, is_distributed=distribution.name != "none")
    processes = _processes(job, machine, distribution)
    if entry:
        distribution, processes = fit_to_code(job, entry, team, distribution, processes)
    if distribution.total_processes and distribution.total_processes > processes * len(team.hosts):
        raise JobError(
            f"sagemaker_mpi_num_processes: {distribution.total_processes} processes do not fit on "
            f"{len(team.hosts)} hosts with {processes} each.",
            hyperparameter="sagemaker_mpi_num_processes",
        )
    if job.cluster.current_host not in team.hosts:
        distribution = Distribution(notes=("This host is outside the training group.",))
        processes = 1
    needs_tensorflow = distribution.engine in _TENSORFLOW_ENGINES
    framework = job.settings.framework or ("tensorflow" if needs_tensorflow else None)
    folder, notes = job.layout.code, distribution.notes
    follows_imports = machine.has_separate_frameworks and not framework
    if machine.has_separate_frameworks and entry:
        why = (
            "trainshed_framework says so" if job.settings.framework else "the distribution needs it"
        )
        if follows_imports:
            framework, why = _framework_by_imports(folder, entry)
        notes = (*notes, f"The script gets the {framework} environment: {why}.")
    python = machine.python_for(framework)
    path = [LAUNCHERS / "adapters", folder]
    path += [LAUNCHERS / "stand_ins"] if distribution.replaces_smddp else []
    inherited = distribution.variables.get("PYTHONPATH", job.environment.get("PYTHONPATH"))
    command = (*_start(entry or guess_entry(script), python), *script_arguments(job))
    if distribution.lends_server and job.cluster.current_host != team.leader:
        command = (python, str(LAUNCHERS / "parameter_server.py"))
    return Program(
        name=script,
        is_built_in=False,
        distribution=distribution,
        team=team,
        processes=processes,
        python=python,
        command=command,
        folder=folder,
        variables={
            **distribution.variables,
            **resume_variables(job),
            "PYTHONPATH": os.pathsep.join(map(str, [*path, *filter(None, [inherited])])),
        },
        notes=notes,
        awaits_imports=follows_imports and not entry,
    )


def _framework_by_imports(folder: Path, entry: Entry) -> tuple[str, str]:
    """And why."""
    from ..contract.imports import implied_frameworks, only_framework

    implied = implied_frameworks(folder, entry)
    if framework := only_framework(implied):
        return framework, f"{implied[framework]} imports it"
    imported = "both frameworks" if implied else "neither framework"
    return "torch", f"its code imports {imported}, and trainshed_framework is not set"


def _processes(job: Job, machine: Machine, distribution: Distribution) -> int:
    setting = job.settings.processes_per_host
    if distribution.engine in ("torch", "mpi"):
        return setting or requested_processes(job) or machine.gpus or 1
    if (setting or 1) > 1:
        raise JobError(
            f"trainshed_processes_per_host: the {distribution.name} distribution runs one "
            "process on each host.",
            hyperparameter="trainshed_processes_per_host",
        )
    return 1


def _start(entry: Entry, python: str) -> list[str]:
    explicit = os.path.join(".", entry.name)
    if entry.kind == "executable":
        return [explicit]
    if entry.kind == "shell":
        return ["/bin/sh", explicit]
    runner = str(LAUNCHERS / "run_python.py")
    if entry.kind == "module":
        return [python, runner, "-m", entry.name]
    return [python, runner, explicit if entry.name.startswith("-") else entry.name]
