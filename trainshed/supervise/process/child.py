"""A process that `train` starts. It leads a group that holds whatever it starts in turn."""

import enum
import math
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...contract.errors import JobError
from ..log import STDERR, STDOUT
from .relay import Relay
from .tree import send

DRAIN_TIMEOUT = 1.0


class Role(enum.Enum):
    SETUP = "prepares the code"
    WORKER = "runs the program"
    SERVICE = "must outlive the workers, and fails the job if it crashes"
    MPIRUN = "is a service that makes room for the workers"
    BYSTANDER = "must outlive the workers, but its end decides nothing"
    COMPANION = "is a bystander that also outlives restarts"


class Process:
    def __init__(
        self,
        role: Role,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path,
        tag: str = "",
        connection: socket.socket | None = None,
    ) -> None:
        """A `connection` becomes its standard input and output."""
        self.role = role
        self.name = self.title = name
        self.kill_at = math.inf
        self.was_killed = False
        self.peak_memory_kib = 0
        self._tag = tag
        try:
            self._child = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=connection.fileno() if connection else subprocess.DEVNULL,
                stdout=connection.fileno() if connection else subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            is_there = isinstance(error, FileNotFoundError) and (folder / command[0]).is_file()
            hint = " Check its #! line." if is_there else ""
            raise JobError(f"{name} cannot be started: {error}.{hint}") from None
        self.pid = self._child.pid
        pipes = ((self._child.stderr, STDERR), (self._child.stdout, STDOUT))
        self.relays = [Relay(pipe, destination, tag) for pipe, destination in pipes if pipe]

    @property
    def status(self) -> int | None:
        """The exit code, or minus the number of the signal that killed it."""
        return self._child.returncode

    @property
    def is_running(self) -> bool:
        """A worker may have exited, while what it started still works or saves."""
        if self.was_killed and time.monotonic() >= self.kill_at:
            return False
        return self.status is None or self._has_awaited_strays()

    def signal_group(self, number: int, grace: float = math.inf) -> None:
        self.allow(grace)
        send(-self.pid, number)

    def allow(self, grace: float) -> None:
        """It is killed if it still runs after that."""
        self.kill_at = min(self.kill_at, time.monotonic() + grace)

    def kill(self) -> None:
        send(-self.pid, signal.SIGKILL)

    def ended(self, status: int, peak_memory_kib: int) -> None:
        self._child.returncode = status
        self.peak_memory_kib = peak_memory_kib
        self._end_strays()

    def await_last_words(self) -> None:
        for relay in self.relays:
            relay.drain()
        deadline = time.monotonic() + DRAIN_TIMEOUT
        for relay in self.relays:
            relay.drained.wait(max(0, deadline - time.monotonic()))

    def _end_strays(self) -> None:
        self.kill()

    def _has_awaited_strays(self) -> bool:
        return False
