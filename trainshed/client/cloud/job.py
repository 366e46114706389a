"""A job on SageMaker: its status, its logs, its model, and stopping it."""

import functools
import posixpath
import random
import tarfile
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from ...contract.archives import extract
from ...contract.errors import JobError
from ..handle import Details, FileReader, JobHandle, LogLine, Part, Status, Unavailable, read_folder
from ..source.files import os_errors
from ..terminal import say, working
from .aws import Aws, Busy, Missing, Unreachable, explained
from .cost import cost_so_far
from .description import Description, details_of, secrets_of
from .s3 import download_file, download_into
from .streams import Streams

_MOST_RETRIES = 12
_LONGEST_BACK_OFF = 12
_ROUNDS_AFTER_THE_END = 3
"""CloudWatch lags behind the job, so its last lines come after its end."""


class SageMakerJob(JobHandle):
    is_billed = True
    poll_seconds = 5.0

    def __init__(self, name: str, aws: Aws) -> None:
        self.name = name
        self.aws = aws
        self.call = Caller(aws, f" for {name}")

    def __repr__(self) -> str:
        return f"<SageMakerJob {self.name}>"

    @property
    def reference(self) -> str:
        return self.name

    def command(self, verb: str) -> str:
        return f"trainshed {verb} {self.name} --region {self.aws.region}"

    def describe(self) -> Description:
        """DescribeTrainingJob's answer. Nothing in it is masked."""
        try:
            answer = self.call("sagemaker", "describe_training_job", TrainingJobName=self.name)
        except Missing:
            problem = f"There is no job {self.name} in {self.aws.region}."
            raise JobError(f"{problem} Check its name, --region and AWS_PROFILE.") from None
        return {key: value for key, value in answer.items() if key != "ResponseMetadata"}

    def details(self) -> Details:
        return details_of(self.describe())

    def cost(self, details: Details) -> float | None:
        return cost_so_far(details.description, self.aws)

    def wait(self) -> Status:
        while (status := self.status()).exit_code is None:
            time.sleep(self.poll_seconds)
        return status

    def watch(self, follow: bool) -> Iterator[LogLine | Details]:
        streams = Streams(self.name, functools.partial(self.call, "logs"))
        rounds_left = 1
        while True:
            description = self.describe()
            details = details_of(description)
            yield details
            is_followed = follow and details.status.exit_code is None
            secrets = secrets_of(description)
            for line in streams.read(to_the_end=not is_followed):
                yield line._replace(text=secrets.text(line.text))
            rounds_left = _ROUNDS_AFTER_THE_END if is_followed else rounds_left - 1
            if not rounds_left:
                return
            time.sleep(self.poll_seconds)

    def stop(self) -> bool:
        if self.status().state != "InProgress":
            return False
        try:
            self.call("sagemaker", "stop_training_job", TrainingJobName=self.name)
        except JobError:
            if self.status().state == "InProgress":
                raise
            return False  # It ended by itself in between.
        return True

    def fetch(self, part: Part, folder: Path) -> None:
        details = self.details()
        uri = self._place_of(part, details)
        try:
            if not uri:
                raise Missing
            if part == "checkpoints" or _is_uncompressed(details):
                download_into(self.aws, uri, folder, lambda name: True)
                return
            with os_errors(f"{folder} cannot be written"):
                folder.mkdir(parents=True, exist_ok=True)
                # Beside the result, since /tmp may be too small for a model.
                beside = tempfile.TemporaryDirectory(prefix=".trainshed-", dir=folder)
            with beside as temporary:
                download_file(self.aws, uri, archive := Path(temporary, "archive"))
                with working(f"Unpacking the {part}"):
                    extract(archive, folder, origin=uri)
        except Missing:
            problem = f"{self.name} has no {part}. Its state is {details.status.state}."
            raise JobError(problem) from None

    def read_output(self, is_wanted: Callable[[str], bool], read: FileReader) -> None:
        details = self.details()
        uri = self._place_of("output", details)
        with tempfile.TemporaryDirectory(prefix="trainshed-") as temporary:
            copy = Path(temporary, "output").resolve()
            try:
                if _is_uncompressed(details):
                    download_into(self.aws, uri, copy, is_wanted)
                    read_folder(copy, is_wanted, read)
                else:
                    download_file(self.aws, uri, copy)
                    _read_archive(copy, is_wanted, read)
            except Missing:
                absent = f"{uri} has no records" if uri.endswith("/") else f"There is no {uri}"
                raise Unavailable(f"{absent}, so the curves come from the log.") from None
            except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
                raise Unavailable(f"{uri} cannot be read to its end: {error}") from None

    def report(self, path: str | PathLike[str]) -> Path:
        from ..report.page import report_on  # Its libraries are slow to load.

        return report_on(self, Path(path))

    def _place_of(self, part: Part, details: Details) -> str:
        if part == "model":
            return details.status.model or ""
        if part == "checkpoints":
            return str(details.description.get("CheckpointConfig", {}).get("S3Uri", ""))
        results = details.description["OutputDataConfig"]["S3OutputPath"].rstrip("/")
        ending = "/" if _is_uncompressed(details) else ".tar.gz"
        return f"{results}/{self.name}/output/output{ending}"


class Caller:
    """Outlasts throttling and, once AWS has answered at all, a broken connection."""

    def __init__(self, aws: Aws, purpose: str = "") -> None:
        self._aws, self._purpose = aws, purpose
        self._has_answered = False

    def __call__(self, service: str, operation: str, **arguments: Any) -> Any:
        permission = f"{service}:{operation.title().replace('_', '')}"
        retries = 0
        while True:
            try:
                with explained(f"call {permission}{self._purpose}", permission):
                    answer = getattr(self._aws.client(service), operation)(**arguments)
            except (Busy, Unreachable) as error:
                is_hopeless = isinstance(error, Unreachable) and not self._has_answered
                if is_hopeless or retries == _MOST_RETRIES:
                    raise
                if not retries:
                    say("AWS is busy or out of reach. Trying again.")
                pauses = min(2**retries / 4, _LONGEST_BACK_OFF) * random.uniform(0.75, 1)
                time.sleep(pauses * SageMakerJob.poll_seconds)
                retries += 1
            else:
                self._has_answered = True
                return answer


def _is_uncompressed(details: Details) -> bool:
    """Whether the job leaves folders of plain objects, in place of its two archives."""
    return bool(details.description.get("OutputDataConfig", {}).get("CompressionType") == "NONE")


def _read_archive(archive: Path, is_wanted: Callable[[str], bool], read: FileReader) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = posixpath.normpath(member.name)
            if member.isfile() and is_wanted(name) and (content := tar.extractfile(member)):
                read(name, member.size, content)
