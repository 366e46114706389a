"""What `trainshed run` needs from whatever starts its hosts, and the choice of that."""

import sys
from collections.abc import Iterator
from typing import Protocol

from ..jobfile.job_file import JobFile
from ..jobfile.rehearsal import Rehearsal
from ..terminal import say
from .channel_folders import Lender
from .containers import Containers, NoEngine
from .folder import RunFolder
from .processes import Processes
from .syncing import RunningAgent


class RunningHost(Protocol):
    def output(self) -> Iterator[bytes]:
        """Both streams, in chunks, until the host ends."""

    def wait(self) -> int:
        """The exit code."""

    def stop(self) -> None: ...

    def kill(self) -> None: ...

    def freeze(self) -> None: ...

    def kill_worker(self, pid: int) -> None:
        """`pid` is as the host itself sees it."""


class Engine(Protocol):
    def rehearse(self, file: JobFile) -> Rehearsal: ...

    def check_idle(self, folder: RunFolder) -> None:
        """Refuses a folder whose hosts have outlived the command that started them."""

    def lender(self, folder: RunFolder) -> Lender:
        """For the hosts that start next."""

    def start_agent(self, rehearsal: Rehearsal, folder: RunFolder) -> RunningAgent: ...

    def start(self, rehearsal: Rehearsal, folder: RunFolder, host: str) -> RunningHost: ...

    def clean_up(self, folder: RunFolder) -> None:
        """Ends and removes all that was started, and gives the run's files to the caller."""


def choose_engine(name: str) -> Engine:
    if name == "processes":
        return Processes()
    try:
        return Containers()
    except NoEngine as error:
        if name == "docker":
            raise
        python = f"with {sys.executable} and not the image"
        say(f"{error.problem}, so the hosts run as local processes, {python}.")
        return Processes()
