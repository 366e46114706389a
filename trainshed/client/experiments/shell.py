"""`trainshed shell`: beside a running worker, on a fresh host of a job, or through SSM."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...contract.errors import JobError
from ...contract.layout import ROOT_VARIABLE
from ..cloud.description import details_of
from ..cloud.job import SageMakerJob
from ..handle import JobHandle
from ..jobfile.job_file import JobFile, read_job_file
from ..jobfile.overrides import Override
from ..jobfile.rehearsal import Rehearsal
from ..jobfile.saved import restored
from ..local.channels import channel_folders, feeding
from ..local.containers import Containers
from ..local.engine import Engine, choose_engine
from ..local.faults import workers_starts
from ..local.folder import RunFolder
from ..local.run import LocalRun
from ..local.runner import check_inputs
from ..local.sync_agent import Store
from ..source.code import gathered_code
from ..source.files import channel_files
from ..terminal import say
from .resuming import engine_of, stored_job

_ANY_SHELL = ("sh", "-c", 'exec "$(command -v bash || echo sh)"')
# With the probe's variables, a Python in the shell would report to `train` as if it were that rank.
_AS_WORKER = """
import os, sys
worker = "/proc/" + sys.argv[1]
try:
    pairs = open(worker + "/environ", "rb").read().split(b"\\0")
    os.chdir(worker + "/cwd")
    kept = [pair for pair in pairs if b"=" in pair and not pair.startswith(b"PYTHON_PROBE_")]
    variables = dict(pair.split(b"=", 1) for pair in kept)
    os.execvpe(sys.argv[2], sys.argv[2:], {b"TERM": os.environb.get(b"TERM", b"dumb"), **variables})
except OSError as error:
    sys.exit("The worker has ended, or the command cannot be run: %s" % error)
"""


def open_shell(
    target: JobHandle | Path,
    overrides: Sequence[Override],
    engine: str | None,
    host: str | None,
    command_line: str | None,
) -> int:
    """A path is a job file's. Returns the shell's exit code."""
    command = ("sh", "-c", command_line) if command_line else ()
    if isinstance(target, Path):
        file = read_job_file(target, overrides)
        return _on_fresh_host(choose_engine(engine or "auto"), file, None, host, command)
    if isinstance(target, LocalRun) and target.status().exit_code is not None:
        with tempfile.TemporaryDirectory(prefix="trainshed-") as scratch:
            file = restored(stored_job(target, overrides, Path(scratch)), overrides, target.path)
            chosen = choose_engine(engine or engine_of(target))
            return _on_fresh_host(chosen, file, RunFolder(target.path), host, command)
    if overrides or engine:
        raise JobError(f"{target.reference} has its hosts, which no option can change.")
    if isinstance(target, LocalRun):
        return _beside_worker(target, host, command)
    assert isinstance(target, SageMakerJob)
    return _through_ssm(target, host, command)


def _beside_worker(run: LocalRun, host: str | None, command: Sequence[str]) -> int:
    """With the variables and the folder of the host's first worker. Returns the exit code."""
    folder, host = RunFolder(run.path), _chosen(host, run.hosts)
    starts = workers_starts(folder.layout(host))
    if not starts:
        raise JobError(f"{host} has not started its workers yet. Try again in a moment.")
    entry = ["-I", "-c", _AS_WORKER, str(starts[-1].pids[0]), *(command or _ANY_SHELL)]
    if engine_of(run) == "processes":
        return _interact([sys.executable, *entry])
    running = Containers().running_in(folder)
    container = next((running[name] for name in running if name.endswith(f"-{host}")), None)
    if not container:
        raise JobError(f"{host} has just ended.")
    flags = "-it" if _has_terminal() else "-i"
    return _interact([_program("docker"), "exec", flags, container, "python3", *entry])


def _on_fresh_host(
    engine: Engine, file: JobFile, run: RunFolder | None, host: str | None, command: Sequence[str]
) -> int:
    """It has the job's code and data, and a copy of the run's checkpoints."""
    downloaded = {
        name: channel.model_copy(update={"local": run.downloads / name})
        for name, channel in file.channels.items()
        if run and not channel.local and (run.downloads / name).is_dir()
    }
    file = dataclasses.replace(file, channels={**file.channels, **downloaded})
    check_inputs(file, download=False, output=None)
    with contextlib.ExitStack() as stack:
        file, code = stack.enter_context(gathered_code(file))
        rehearsal = engine.rehearse(file)
        rehearsal.check()
        host = _chosen(host, rehearsal.hosts)
        scratch = tempfile.TemporaryDirectory(prefix="trainshed-", ignore_cleanup_errors=True)
        folder = RunFolder(Path(stack.enter_context(scratch)))
        folder.prepare(rehearsal, code, {})
        if run:
            Store(run.checkpoints).restore(folder.layout(host).checkpoints)
        local = {name: each.local for name, each in file.channels.items() if each.local}
        listings = {name: channel_files(path) for name, path in local.items()}
        stack.enter_context(channel_folders(rehearsal, folder, listings, engine.lender(folder)))
        stack.callback(engine.clean_up, folder)
        stack.enter_context(feeding(rehearsal, folder, listings, []))
        return _enter(engine, rehearsal, folder, host, command or _ANY_SHELL)


def _through_ssm(job: SageMakerJob, host: str | None, command: Sequence[str]) -> int:
    if command:
        raise JobError(
            "A job on SageMaker takes no command. Leave it out, and type it in the shell."
        )
    description = job.describe()
    status = details_of(description).status
    if (status.state, status.phase) != ("InProgress", "Training"):
        problem = (
            f"{job.name} is {status.phase or status.state}, and has a shell only while Training."
        )
        raise JobError(problem)
    if description.get("EnableNetworkIsolation"):
        raise JobError(f"{job.name} has network isolation, so SSM cannot reach it.")
    host = _chosen(host, [f"algo-{number}" for number in range(1, status.hosts + 1)])
    aws = _program("aws")
    _program("session-manager-plugin")
    if not description.get("RemoteDebugConfig", {}).get("EnableRemoteDebug"):
        change = {"TrainingJobName": job.name, "RemoteDebugConfig": {"EnableRemoteDebug": True}}
        job.call("sagemaker", "update_training_job", **change)
        say("Remote debugging is now on for this job. Its agent may need a minute to start.")
    target = f"sagemaker-training-job:{job.name}_{host}"
    words = [aws, "ssm", "start-session", "--target", target, "--region", str(job.aws.region)]
    if exit_code := _interact(words):
        say("You need ssm:StartSession, and the job's role needs ssmmessages:*Channel.")
    return exit_code


def _enter(
    engine: Engine, rehearsal: Rehearsal, folder: RunFolder, host: str, command: Sequence[str]
) -> int:
    plan = rehearsal.plan(host)
    planned = {**plan.variables, **(plan.workers[0].variables if plan.workers else {})}
    # These name this machine's own files.
    variables = {key: text for key, text in planned.items() if key not in ("PATH", "PYTHONPATH")}
    variables = rehearsal.environment() | variables
    place, root = str(plan.program.folder), str(folder.layout(host).root)
    say(f"This is a fresh {host}, with no requirements installed. Nothing written here is kept.")
    if plan.program.is_built_in:
        say("The worker runs: " + rehearsal.file.secrets.text(shlex.join(plan.program.command)))
    elif "SM_USER_ARGS" in variables:
        say(f"The arguments of {plan.program.name} are in $SM_USER_ARGS.")
    if isinstance(engine, Containers):
        options = {"working_dir": place, "stdin_open": True, "tty": _has_terminal()}
        container = engine.create_host(
            rehearsal, folder, host, entrypoint=list(command), environment=variables, **options
        )
        return _interact([_program("docker"), "start", "--attach", "--interactive", container.id])
    variables = {key: text.replace("/opt/ml", root) for key, text in variables.items()}
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    variables[ROOT_VARIABLE] = root
    return _interact(command, {**os.environ, **variables}, place.replace("/opt/ml", root))


def _chosen(host: str | None, hosts: Sequence[str]) -> str:
    if not hosts or (host and host not in hosts):
        raise JobError(f"There is no host {host or 'yet'}. The hosts are: {', '.join(hosts)}.")
    return host or hosts[0]


def _has_terminal() -> bool:
    return os.isatty(0) and os.isatty(1)


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise JobError(f"This shell needs the program {name}, which is not on the PATH.")
    return path


def _interact(
    command: Sequence[str], environment: Mapping[str, str] | None = None, folder: str | None = None
) -> int:
    try:
        with _leaving_ctrl_c_to_the_shell():
            status = subprocess.run(command, env=environment, cwd=folder).returncode
    except OSError as error:
        raise JobError(f"{command[0]} cannot be run: {error.strerror}.") from None
    return 128 - status if status < 0 else status


@contextlib.contextmanager
def _leaving_ctrl_c_to_the_shell() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, lambda *_: None)
            stack.callback(signal.signal, signal.SIGINT, before)
        yield
