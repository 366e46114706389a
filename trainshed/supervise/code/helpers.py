"""The helpers around a script: one prepares its code, and one syncs its output."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from ...contract.code import Entry, find_entry
from ...contract.errors import JobError
from ...contract.job import Job
from ...contract.machine import Machine
from ...dispatch.caches import cache_variables
from ...dispatch.plan import Plan
from ..log import say
from ..process.child import Process, Role
from .caches import link_caches


class CodeTask(NamedTuple):
    """What has to be done to a script's code before it can run."""

    source: str | None
    """Where the code is, unless it is already in its folder."""
    folder: str
    script: str
    python: str
    named_requirements: str | None
    failure_file: str = ""
    python_by_framework: dict[str, str] | None = None
    """Where the code's imports decide which environment gets its requirements."""

    def pip_arguments(self, is_python: bool = True) -> list[str]:
        folder = Path(self.folder)
        arguments = ["."] if is_python and (folder / "setup.py").is_file() else []
        if self.named_requirements or (folder / "requirements.txt").is_file():
            arguments += ["-r", self.named_requirements or "requirements.txt"]
        return arguments


def start_preparing(job: Job, machine: Machine, plan: Plan, failure_file: Path) -> Process | None:
    """Readies the caches. There is no process if there is nothing to fetch or install."""
    # Where `train` is not a container's first process, the home may outlast what it would link to.
    link_caches(cache_variables(job), Path(os.path.expanduser("~")), os.getpid() == 1)
    program = plan.program
    task = CodeTask(
        job.code_source, str(program.folder), program.name, program.python, job.requirements
    )
    if program.is_built_in or not (task.source or task.pip_arguments()):
        return None
    task = task._replace(failure_file=str(failure_file))
    if program.awaits_imports:
        pythons = {name: machine.python_for(name) for name in machine.frameworks}
        task = task._replace(python_by_framework=pythons)
    command = _command("prepare", json.dumps(task._asdict()))
    setup = Process(Role.SETUP, "Preparing the code", command, _environment(job, plan), Path("/"))
    setup.allow(job.settings.install_timeout)
    return setup


def ready_entry(folder: Path, script: str) -> Entry:
    entry = find_entry(folder, script)
    path = folder / entry.name
    if entry.kind == "executable" and not os.access(path, os.X_OK):
        try:
            path.chmod(path.stat().st_mode | 0o111)
        except OSError as error:
            raise JobError(f"{path} cannot be made executable: {error.strerror}.") from None
    return entry


def start_syncing(job: Job, plan: Plan) -> Process | None:
    folder = job.layout.intermediate
    target = job.hyperparameters.text("sagemaker_s3_output")
    # If the folder is already there, the platform itself syncs it.
    if not target or folder.exists():
        return None
    folder.mkdir()
    if not target.startswith("s3://"):
        say(f"sagemaker_s3_output is not on S3, so {folder} is not copied anywhere.")
        return None
    parts = (target.rstrip("/"), job.environment.get("TRAINING_JOB_NAME"), "output/intermediate")
    uri, spare = "/".join(filter(None, parts)), job.layout.output_data / "intermediate"
    command = _command("sync", str(folder), uri, str(spare))
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # For it to inherit.
    try:
        return Process(
            Role.COMPANION, "sync", command, _environment(job, plan), Path("/"), tag="[sync] "
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _environment(job: Job, plan: Plan) -> dict[str, str]:
    """Without the code's folder on the import path, where a file could shadow a module."""
    kept = {name: plan.variables[name] for name in ("PATH", "SAGEMAKER_REGION")}
    return {**job.environment, **cache_variables(job), **kept}


def _command(name: str, *arguments: str) -> list[str]:
    """Runs a module of this folder in the dispatcher's own Python, as isolated as that is."""
    isolation = ["-I"] if sys.flags.isolated else []
    return [sys.executable, *isolation, "-m", f"{__package__}.{name}", *arguments]
