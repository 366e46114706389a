"""Tells apart the programs that a script is made of: launchers, trainers and their helpers."""

import re
import signal
from pathlib import Path

from .tree import ProcessTree, command_line, handles, is_python, kernel_wait, link, read_text

# Patterns stay text here, since compiling them would slow every job's start.
_ATTENDANT = (
    r"multiprocessing\.(resource|semaphore)_tracker|loky\.backend\.resource_tracker"
    r"|torch_shm_manager|_inductor/compile_worker|wandb(-core| service)"
)
_LAUNCHER_FRAME = (
    r"distributed/elastic/agent/|deepspeed/launcher/|horovod/runner/|accelerate/commands/launch"
    r'|multiprocessing/(spawn|process)\.py", line \d+ in join'
)
_LAUNCHER_COMMAND = (
    r"\S+( -\w)* (\S*/)?(torchrun|torch\.distributed\.(run|launch)|accelerate|deepspeed) "
)


def is_attendant(pid: int) -> bool:
    """Whether it is a library's helper, which ends by itself after the process that it serves."""
    return re.search(_ATTENDANT, command_line(pid)) is not None


def is_data_loader(pid: int, stack: str = "") -> bool:
    return "in _worker_loop" in stack or read_text(Path(f"/proc/{pid}/comm")) == "pt_data_worker"


def is_launcher_stack(stack: str) -> bool:
    """Whether this is the stack of a process that only waits for the workers that it started."""
    return re.search(_LAUNCHER_FRAME, stack) is not None and "dataloader.py" not in stack


def is_launcher_command(pid: int) -> bool:
    """For a Python without the probe, which has no stack to show."""
    return re.match(_LAUNCHER_COMMAND, command_line(pid)) is not None


def waits_for_child(pid: int, stack: str) -> bool:
    """For its end, or for its output."""
    return kernel_wait(pid).endswith(("do_wait", "pipe_read")) or "/subprocess.py" in stack


def is_log_reader(pid: int, tree: ProcessTree, outputs: set[str]) -> bool:
    """Like tee in `python train.py | tee log`. `outputs` are where the others' output goes."""
    source = link(pid, "fd/0")
    if not source.startswith("pipe:") or any(map(is_python, tree.below(pid))):
        return False
    return not is_python(pid) or (source in outputs and not handles(pid, signal.SIGTERM))


def outputs_of(pids: list[int]) -> set[str]:
    return {link(pid, f"fd/{number}") for pid in pids for number in (1, 2)}
