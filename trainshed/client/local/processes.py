"""Hosts as local processes, for a machine with no Docker engine."""

import os
import signal
import site
import socket
import subprocess
import sys
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...contract.layout import ROOT_VARIABLE
from ...contract.machine import Machine, count_cpus, count_gpus, free_port, visible_gpu
from ...contract.settings import VARIABLE_PREFIX
from ...supervise.process.reaper import KEEPER_NAME
from ...supervise.process.tree import ProcessTree, read_text, send
from ..jobfile.job_file import JobFile
from ..jobfile.rehearsal import Rehearsal
from . import sync_agent
from .channels import make_read_only
from .folder import RunFolder
from .lenders import KeptCopies


def layer_environment(folder: Path) -> str:
    """A Python that sees this one's packages but installs into `folder`, leaving ours as it is."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python3*/site-packages")
    ours = [*site.getsitepackages(), *([site.USER_SITE] if site.ENABLE_USER_SITE else [])]
    (packages / "below.pth").write_text(f"import site; list(map(site.addsitedir, {ours!r}))\n")
    return str(folder / "bin" / "python")


class LocalProcess:
    def __init__(self, command: list[str], lock: int | None, **options: Any) -> None:
        self._process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=() if lock is None else (lock,),
            # Ctrl-C reaches a host only through us, and the agent must outlast it.
            start_new_session=True,
            **options,
        )

    def output(self) -> Iterator[bytes]:
        assert self._process.stdout
        yield from self._process.stdout

    def wait(self) -> int:
        status = self._process.wait()
        return 128 - status if status < 0 else status

    def kill(self) -> None:
        self._process.kill()

    def close_input(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def stop(self) -> None:
        self._process.terminate()

    def freeze(self) -> None:
        """Its keeper stays awake, to end the workers once the host is killed."""
        for pid in (self._process.pid, *self._workers()):
            send(-pid, signal.SIGSTOP)

    def kill_worker(self, pid: int) -> None:
        if pid in self._workers():
            send(pid, signal.SIGKILL)

    def _workers(self) -> list[int]:
        below = ProcessTree().below(self._process.pid)
        return [pid for pid in below if KEEPER_NAME not in read_text(Path(f"/proc/{pid}/cmdline"))]


def start_agent(folders: list[Path], lock: int | None) -> LocalProcess:
    command = [sys.executable, "-I", sync_agent.__file__, *map(str, folders)]
    return LocalProcess(command, lock, stdin=subprocess.PIPE)


class Processes:
    name = "processes"

    def __init__(self) -> None:
        self._link_port = free_port()
        self._hosts: list[LocalProcess] = []

    def rehearse(self, file: JobFile) -> Rehearsal:
        # Host names must resolve, and these do on any machine.
        hosts = [f"127.0.0.{number}" for number in range(1, file.hosts + 1)]
        loopback = socket.if_indextoname(1)
        gpus = count_gpus(os.environ) // file.hosts
        return Rehearsal(file, hosts, Machine(count_cpus(), gpus, (loopback,), sys.executable))

    def check_idle(self, folder: RunFolder) -> None:
        """Each host holds the folder's lock, so to have claimed it is enough."""

    def lender(self, folder: RunFolder) -> KeptCopies:
        return KeptCopies()

    def start_agent(self, rehearsal: Rehearsal, folder: RunFolder) -> LocalProcess:
        return start_agent(folder.synced(rehearsal.hosts), folder.lock)

    def start(self, rehearsal: Rehearsal, folder: RunFolder, host: str) -> LocalProcess:
        layout = folder.layout(host)
        for channel in rehearsal.read_only_channels(host):
            make_read_only(layout.data / channel)
        gpus = [visible_gpu(index, os.environ) for index in rehearsal.gpus_of(host)]
        environment = {
            **os.environ,
            f"{VARIABLE_PREFIX}LINK_PORT": str(self._link_port),
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            **rehearsal.environment(),
            ROOT_VARIABLE: str(layout.root),
        }
        installs = any((layout.code / name).exists() for name in ("requirements.txt", "setup.py"))
        python = layer_environment(layout.root / "python") if installs else sys.executable
        command = [python, "-m", "trainshed.train"]
        options = {"cwd": layout.root, "env": environment, "stdin": subprocess.DEVNULL}
        self._hosts.append(LocalProcess(command, folder.lock, **options))
        return self._hosts[-1]

    def clean_up(self, folder: RunFolder) -> None:
        for host in self._hosts:
            host.kill()
            host.wait()
