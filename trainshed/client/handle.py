"""A job that has been started, on this machine or on SageMaker, as every command sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Protocol

from ..contract.errors import JobError
from ..contract.record import Event

FileReader = Callable[[str, int, IO[bytes]], None]
"""Takes a file's name, its size and its content."""
Part = Literal["model", "output", "checkpoints"]


@dataclass(frozen=True)
class Status:
    name: str
    state: str
    """InProgress, Stopping, Completed, Failed or Stopped."""
    exit_code: int | None
    """None until the job has ended."""
    hosts: int
    phase: str = ""
    """SageMaker's secondary status, such as Downloading or MaxRuntimeExceeded."""
    reason: str = ""
    training_seconds: int | None = None
    billable_seconds: int | None = None
    """For each host."""
    model: str | None = None
    """The path or S3 URI of model.tar.gz."""
    metrics: Mapping[str, float] = field(default_factory=dict)


class LogLine(NamedTuple):
    host: str
    text: str


@dataclass(frozen=True)
class Details:
    """All that one look at a job tells. Its secrets are masked."""

    status: Status
    description: Mapping[str, Any]
    """DescribeTrainingJob's answer, or the content of run.json."""
    metric_regexes: Mapping[str, str]
    advice: Sequence[str]
    """What to do next, in sentences."""
    hardware: Mapping[str, str] = field(default_factory=dict)
    """The instances and the image, under headings for people."""
    phases: Sequence[Event] = ()
    """SageMaker's own, around the hosts' events."""
    hyperparameters: Mapping[str, str] = field(default_factory=dict)
    """The user's own, and the settings."""
    started: float = 0
    """A Unix time."""


class Unavailable(JobError):
    """A part of what the job left cannot be had, though the rest may."""


class JobHandle(Protocol):
    name: str
    is_billed: bool

    @property
    def reference(self) -> str:
        """What a user types to name it."""

    def details(self) -> Details: ...

    def watch(self, follow: bool) -> Iterator[LogLine | Details]:
        """The log's lines, and before each round of them the job's details."""

    def cost(self, details: Details) -> float | None:
        """In US dollars so far, or None if the price is unknown."""

    def wait(self) -> Status:
        """Until the job has ended."""

    def stop(self) -> bool:
        """Whether there was anything to stop. The job then has time to save its work."""

    def read_output(self, is_wanted: Callable[[str], bool], read: FileReader) -> None:
        """Gives `read` the wanted files of output/data. It may raise Unavailable."""

    def fetch(self, part: Part, folder: Path) -> None:
        """Adds that part's files to the folder, unpacked. To have none is an error."""

    def report(self, path: str | PathLike[str]) -> Path: ...

    def command(self, verb: str) -> str:
        """The command line that does this to the job."""

    def status(self) -> Status:
        return self.details().status

    def extract_model(self, folder: str | PathLike[str]) -> Path:
        self.fetch("model", Path(folder))
        return Path(folder)

    def logs(self, follow: bool = False) -> Iterator[LogLine]:
        """All hosts' lines so far or, with `follow`, until the job has ended."""
        return (each for each in self.watch(follow) if isinstance(each, LogLine))


def read_folder(folder: Path, is_wanted: Callable[[str], bool], read: FileReader) -> None:
    """A job's link must not bring in this machine's files, so none is followed out of `folder`."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if is_wanted(name) and path.is_file() and path.resolve().is_relative_to(folder):
            with path.open("rb") as content:
                read(name, path.stat().st_size, content)
