"""What `trainshed run` needs from whatever starts its hosts, and the choice of that."""

import sys
from collections.abc import Iterator
from typing import Protocol

from ...contract.errors import JobError
from ..jobfile.job_file import JobFile
from ..jobfile.rehearsal import Rehearsal
from ..terminal import say
from .channel_folders import Lender
from .folder import RunFolder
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
    from docker.errors import DockerException

    from .containers import Containers
    from .processes import Processes

    if name == "processes":
        return Processes()
    try:
        return Containers()
    except (DockerException, OSError) as error:
        problem = "No Docker engine answers"
        if "Permission" in str(error):
            problem = "This user may not use the Docker engine"
        if name == "docker":
            raise JobError(f"{problem}: {error}") from None
    say(f"{problem}, so the hosts run as local processes, with {sys.executable} and not the image.")
    return Processes()
