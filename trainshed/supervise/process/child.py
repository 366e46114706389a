"""The processes that `train` starts. Each leads a group that holds whatever it starts in turn."""

import contextlib
import enum
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from ...contract.errors import JobError
from ..log import STDERR, STDOUT
from .descendants import Descendants
from .reaper import Keeper
from .relay import Relay
from .tree import ProcessTree, link, send

_DRAIN_TIMEOUT = 1.0
_FINAL_DRAIN_TIMEOUT = 10.0
_STOPPING_INTERVAL, _WAITING_INTERVAL = 0.05, 0.5
"""Between looks at descendants, whose ends only their own parents hear of."""


class Role(enum.Enum):
    SETUP = "prepares the code"
    WORKER = "runs the program"
    SERVICE = "must outlive the workers, and fails the job if it crashes"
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
        rank: int | None = None,
        tag: str = "",
        connection: socket.socket | None = None,
    ) -> None:
        """A `connection` becomes its standard input and output."""
        self.role = role
        self.name = name
        self.rank = rank
        self.kill_at = math.inf
        self.was_killed = False
        self.peak_memory_kib = 0
        self.descendants: Descendants | None = None
        """Only a script's are followed. Whatever any other process leaves behind is killed."""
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
            is_there = (folder / command[0]).is_file()
            hint = (
                " Check its #! line." if is_there and isinstance(error, FileNotFoundError) else ""
            )
            raise JobError(f"{name} cannot be started: {error}.{hint}") from None
        self.pid = self._child.pid
        pipes = ((self._child.stderr, STDERR), (self._child.stdout, STDOUT))
        self.relays = [Relay(pipe, destination, tag) for pipe, destination in pipes if pipe]

    @property
    def status(self) -> int | None:
        """The exit code, or minus the number of the signal that killed it."""
        return self._child.returncode

    @property
    def title(self) -> str:
        return self.name if self.rank is None else f"rank {self.rank}"

    @property
    def is_running(self) -> bool:
        """A worker may have exited, while what it started still works or saves."""
        if self.was_killed and time.monotonic() >= self.kill_at:
            return False
        return self.status is None or bool(self.descendants and self.descendants.are_awaited)

    @property
    def has_leftovers(self) -> bool:
        """Even such as nobody waits for."""
        return bool(self.descendants and self.descendants.orphans) and not self.was_killed

    @property
    def roots(self) -> list[int]:
        """Itself or, once it has exited, what it has left."""
        if self.status is None or not self.descendants:
            return [self.pid]
        return self.descendants.orphans

    def mute(self) -> None:
        for relay in self.relays:
            relay.is_muted = True

    def ask_to_stop(self, grace: float) -> None:
        """Only what trains hears this at first: its data loaders must live while it saves."""
        self.allow(grace)
        if self.descendants:
            self.descendants.begin_stop(self._relay)
        elif self.status is None:
            send(self.pid, signal.SIGTERM)

    def signal_group(self, number: int, grace: float = math.inf) -> None:
        self.allow(grace)
        send(-self.pid, number)

    def allow(self, grace: float) -> None:
        """It is killed if it still runs after that."""
        self.kill_at = min(self.kill_at, time.monotonic() + grace)

    def kill(self) -> None:
        for pid in (-self.pid, *(self.descendants.seen if self.descendants else ())):
            send(pid, signal.SIGKILL)

    def ended(self, wait_status: int, peak_memory_kib: int) -> None:
        self._child.returncode = os.waitstatus_to_exitcode(wait_status)
        self.peak_memory_kib = peak_memory_kib
        if not self.descendants:
            self.kill()  # Stray children.

    def await_last_words(self) -> None:
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        orphans = self.descendants.orphans if self.descendants and self.status else []
        if any(link(pid, "fd/0").startswith("pipe:") for pid in orphans):
            for relay in self.relays:  # The cause may still be on its way through a tee.
                relay.join(max(0, deadline - time.monotonic()))
        for relay in self.relays:
            relay.drain()
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        for relay in self.relays:
            relay.drained.wait(max(0, deadline - time.monotonic()))

    def _relay(self, pipe: IO[bytes]) -> None:
        self.relays.append(Relay(pipe, STDOUT, self._tag))


class Children:
    UNKILLABLE_AFTER = 3.0
    """A process that outlives SIGKILL for this long is stuck in a driver, and is left behind."""

    def __init__(self, keeper: Keeper) -> None:
        self.all: list[Process] = []
        self.orphan_statuses: dict[int, int] = {}
        """Of those that a worker had left at work in the background."""
        self._keeper = keeper
        self._next_look = math.inf

    def running(self, *roles: Role) -> list[Process]:
        return [each for each in self.all if each.is_running and (each.role in roles or not roles)]

    @property
    def deadline(self) -> float:
        return min([self._next_look, *(process.kill_at for process in self.running())])

    def add(self, process: Process) -> Process:
        self.all.append(process)
        self._tell_keeper()
        return process

    @property
    def is_look_due(self) -> bool:
        return time.monotonic() >= self._next_look

    def reap(self) -> list[Process]:
        """Those that have ended. This also collects every orphan, and looks at the descendants."""
        ended, _ = self._collect()
        self.look()
        # One that has ended during the look may have left a child that the look missed.
        more, has_collected = self._collect()
        if has_collected:
            self.look()
        for process in ended + more:
            process.await_last_words()
        self._tell_keeper()
        return ended + more

    def look(self) -> None:
        tree, interval = None, math.inf
        for process in self.all:
            descendants = process.descendants
            if not descendants or not (descendants.stop or process.status is not None):
                continue
            if process.status is not None and process.kill_at < math.inf:
                process.ask_to_stop(math.inf)  # A failing worker was spared only while it lived.
            tree = tree or ProcessTree()
            descendants.look(tree, process.status)
            if process.was_killed:
                process.kill()
            if process.is_running:
                interval = min(
                    interval, _STOPPING_INTERVAL if descendants.stop else _WAITING_INTERVAL
                )
        self._next_look = time.monotonic() + interval

    def kill_overdue(self) -> list[Process]:
        overdue = [process for process in self.running() if time.monotonic() >= process.kill_at]
        for process in overdue:
            if process.descendants:
                process.descendants.look(ProcessTree(), process.status)
            process.kill()
            process.was_killed = True
            process.kill_at = time.monotonic() + self.UNKILLABLE_AFTER
        return overdue

    def sweep(self) -> None:
        """Forgets the processes that have ended, and kills whatever they left behind."""
        self.all = self.running(Role.COMPANION)
        self.orphan_statuses.clear()
        self._keeper.sweep(spared={process.pid for process in self.all})

    def clean_up(self) -> None:
        """Leaves no process, and gives a slow reader of the log time for their last words."""
        self._keeper.sweep(spared=set())
        self._keeper.dismiss()
        deadline = time.monotonic() + _FINAL_DRAIN_TIMEOUT
        for relay in (relay for process in self.all for relay in process.relays):
            relay.join(max(0, deadline - time.monotonic()))

    def _collect(self) -> tuple[list[Process], bool]:
        """The processes that have ended, and whether any child at all has."""
        ended, has_collected = [], False
        with contextlib.suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, wait_status, usage = child
                has_collected = True
                for process in self.all:
                    background = process.descendants and process.descendants.background
                    if (process.pid, process.status) == (pid, None):
                        process.ended(wait_status, usage.ru_maxrss)
                        ended.append(process)
                    elif background and pid in background.working:
                        self.orphan_statuses[pid] = os.waitstatus_to_exitcode(wait_status)
        return ended, has_collected

    def _tell_keeper(self) -> None:
        self._keeper.watch(process.pid for process in self.running())


def helper_command(name: str, *arguments: str) -> list[str]:
    """Runs one of supervise/code in the dispatcher's own Python, as isolated as that is."""
    isolation = ["-I"] if sys.flags.isolated else []
    return [sys.executable, *isolation, "-m", f"trainshed.supervise.code.{name}", *arguments]
