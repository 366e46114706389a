"""Outside a container, does what being PID 1 does: nothing of the job outlives `train`."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

from .tree import ProcessTree, send

KEEPER_NAME = "trainshed-keeper"
MARK_VARIABLE = "JOB_WORKSPACE"
"""By this the keeper knows even a process that it has not yet been told of."""
_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_TIMEOUT = 2.0
# Each line lists the running process groups. The input ends only when `train` has been killed.
# What has left its group is known by the workspace's name among its variables.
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


class Keeper:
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

    def watch(self, groups: Iterable[int]) -> None:
        if self._shell and self._shell.stdin:
            with contextlib.suppress(OSError):
                self._shell.stdin.write(f"{' '.join(f'-{group}' for group in groups)}\n".encode())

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
