"""Collects the processes that end, kills the overdue, and lets nothing outlive `train`."""

import contextlib
import math
import os
import signal
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

from .child import Process, Role
from .tree import ProcessTree, send
from .worker import ScriptWorker

KEEPER_NAME = "trainshed-keeper"
_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_TIMEOUT = 2.0
_FINAL_DRAIN_TIMEOUT = 10.0
_UNKILLABLE_AFTER = 3.0
"""A process that outlives SIGKILL for this long is stuck in a driver, and is left behind."""
_STOPPING_INTERVAL, _WAITING_INTERVAL = 0.05, 0.5
"""Between looks at descendants, whose ends only their own parents hear of."""
# Each line lists the running process groups. The input ends only when `train` has been killed.
# A process in no listed group is known by the probe's prefix, which lies in the workspace.
# A process may be starting another just then, so the search is repeated.
_KEEPER = """
while read -r line; do groups=$line; done
kill -9 $groups
for round in 1 2 3 4 5; do
    kill -9 $(grep -lF "=$1/" /proc/[0-9]*/environ | cut -d/ -f3)
    sleep 0.1
done
rm -rf "$1"
"""


class Children:
    def __init__(self, workspace: Path) -> None:
        self.all: list[Process] = []
        self._followed: list[ScriptWorker] = []
        """Those that may still have descendants."""
        self._keeper = _Keeper(workspace)
        self._next_look = math.inf

    def running(self, *roles: Role) -> list[Process]:
        return [each for each in self.all if each.is_running and (each.role in roles or not roles)]

    @property
    def are_gone(self) -> bool:
        """Whether nothing of an attempt is left."""
        return all(process.role is Role.COMPANION for process in self.running())

    @property
    def deadline(self) -> float:
        return min([self._next_look, *(process.kill_at for process in self.running())])

    @property
    def is_look_due(self) -> bool:
        return time.monotonic() >= self._next_look

    def add(self, process: Process) -> None:
        self.all.append(process)
        if isinstance(process, ScriptWorker):
            self._followed.append(process)
        self._keeper.watch(self.running())

    def reap(self) -> list[Process]:
        """Those that have ended. This also collects every orphan, and looks at the descendants."""
        alive = [process for process in self.all if process.status is None]
        self._collect()
        self.look()
        if self._collect():
            self.look()  # One that has ended during the look may have left a child that it missed.
        else:
            self._followed = [worker for worker in self._followed if worker.roots]
        ended = [process for process in alive if process.status is not None]
        for process in ended:
            process.await_last_words()
        self._keeper.watch(self.running())
        return ended

    def look(self) -> None:
        """While a worker runs undisturbed, its descendants are its own business."""
        tree, interval = None, math.inf
        for worker in self._followed:
            if worker.status is None and not worker.stop:
                continue
            tree = tree or ProcessTree()
            worker.look(tree)
            if worker.is_running:
                interval = min(interval, _STOPPING_INTERVAL if worker.stop else _WAITING_INTERVAL)
        self._next_look = time.monotonic() + interval

    def kill_overdue(self) -> list[Process]:
        overdue = [process for process in self.running() if time.monotonic() >= process.kill_at]
        for process in overdue:
            if isinstance(process, ScriptWorker):
                process.look(ProcessTree())
            process.kill()
            process.was_killed = True
            process.kill_at = time.monotonic() + _UNKILLABLE_AFTER
        return overdue

    def sweep(self) -> None:
        """Forgets the processes that have ended, and kills whatever they left behind."""
        self.all, self._followed = self.running(Role.COMPANION), []
        self._keeper.sweep(spared={process.pid for process in self.all})

    def clean_up(self) -> None:
        """Leaves no process, and gives a slow reader of the log time for their last words."""
        self._keeper.sweep(spared=set())
        self._keeper.dismiss()
        deadline = time.monotonic() + _FINAL_DRAIN_TIMEOUT
        for process in self.all:
            for relay in process.relays:
                relay.join(max(0, deadline - time.monotonic()))

    def _collect(self) -> bool:
        """Whether any child at all has ended."""
        has_collected = False
        with contextlib.suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, wait_status, usage = child
                status, has_collected = os.waitstatus_to_exitcode(wait_status), True
                for process in self.all:
                    if process.pid == pid and process.status is None:
                        process.ended(status, usage.ru_maxrss)
                for worker in self._followed:
                    if worker.background:
                        worker.background.collected(pid, status)
        return has_collected


class _Keeper:
    """Outside a container, does what being PID 1 does, even if `train` is killed."""

    def __init__(self, workspace: Path) -> None:
        self._shell = None
        if os.getpid() == 1:
            return
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with contextlib.suppress(OSError):
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER, KEEPER_NAME, workspace],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )

    def watch(self, processes: Iterable[Process]) -> None:
        groups = " ".join(f"-{process.pid}" for process in processes)
        if self._shell and self._shell.stdin:
            with contextlib.suppress(OSError):
                self._shell.stdin.write(f"{groups}\n".encode())

    def sweep(self, spared: set[int]) -> None:
        """Kills what has left its process group, and may still hold a GPU or a port."""
        spared = spared | ({self._shell.pid} if self._shell else set())
        deadline = time.monotonic() + _SWEEP_TIMEOUT
        while strays := set(ProcessTree().below(os.getpid())) - spared:
            for pid in strays:
                send(pid, signal.SIGKILL)
            if time.monotonic() > deadline:
                return
            time.sleep(0.005)

    def dismiss(self) -> None:
        if self._shell:
            self._shell.kill()
            self._shell.wait()
