"""A job on SageMaker: its status, its logs, its model, and stopping it."""

import functools
import json
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from ...contract.archives import extract
from ...contract.errors import JobError
from ...contract.hyperparameters import Hyperparameters
from ...contract.secrets import Masker, find_secrets
from ...contract.verdict import FAILED, STOPPED
from ..handle import LogLine, Status
from ..jobfile.replay import instances
from ..terminal import say
from .aws import Aws, Busy, Missing, Unreachable, explained
from .streams import Streams

Description = dict[str, Any]

_NAME_OR_ARN = re.compile(
    r"(arn:[a-z-]+:sagemaker:(?P<region>[a-z0-9-]+):\d{12}:training-job/)?"
    r"(?P<name>[A-Za-z0-9][A-Za-z0-9-]{0,62})"
)
_RUNNING = ("InProgress", "Stopping")
_MOST_RETRIES = 12
_LONGEST_BACK_OFF = 12
_ROUNDS_AFTER_THE_END = 3
"""CloudWatch lags behind the job, so its last lines come after its end."""


class SageMakerJob:
    poll_seconds = 5.0

    def __init__(self, name: str, aws: Aws) -> None:
        self.name = name
        self._aws = aws
        self._has_answered = False

    @classmethod
    def named(cls, name: str, region: str | None = None) -> "SageMakerJob":
        found = _NAME_OR_ARN.fullmatch(name)
        if not found:
            raise JobError(f"{name!r} is not the name or the ARN of a training job.")
        return cls(found["name"], Aws(found["region"] or region))

    def __repr__(self) -> str:
        return f"<SageMakerJob {self.name}>"

    def command(self, verb: str) -> str:
        return f"trainshed {verb} {self.name} --region {self._aws.region}"

    def describe(self) -> Description:
        """DescribeTrainingJob's answer. Nothing in it is masked."""
        try:
            answer = self._call("sagemaker", "describe_training_job", TrainingJobName=self.name)
        except Missing:
            problem = f"There is no job {self.name} in {self._aws.region}."
            raise JobError(f"{problem} Check its name, --region and AWS_PROFILE.") from None
        return {key: value for key, value in answer.items() if key != "ResponseMetadata"}

    def status(self) -> Status:
        return status_of(self.describe())

    def wait(self) -> Status:
        """Until the job has ended."""
        while (status := self.status()).exit_code is None:
            time.sleep(self.poll_seconds)
        return status

    def logs(self, follow: bool = False) -> Iterator[LogLine]:
        """All hosts' lines so far or, with `follow`, until the job has ended."""
        return (event for event in self.events(follow) if isinstance(event, LogLine))

    def events(self, follow: bool) -> Iterator[LogLine | Description]:
        """The lines, and before each round of them the job's description."""
        streams = Streams(self.name, functools.partial(self._call, "logs"))
        rounds_left = 1
        while True:
            yield (description := self.describe())
            is_followed = follow and description["TrainingJobStatus"] in _RUNNING
            secrets = secrets_of(description)
            for line in streams.read(to_the_end=not is_followed):
                yield line._replace(text=secrets.text(line.text))
            rounds_left = _ROUNDS_AFTER_THE_END if is_followed else rounds_left - 1
            if not rounds_left:
                return
            time.sleep(self.poll_seconds)

    def stop(self) -> bool:
        """Whether there was anything to stop. The job then has two minutes to save its work."""
        if self.status().state != "InProgress":
            return False
        try:
            self._call("sagemaker", "stop_training_job", TrainingJobName=self.name)
        except JobError:
            if self.status().state == "InProgress":
                raise
            return False  # It ended by itself in between.
        return True

    def extract_model(self, folder: str | PathLike[str]) -> Path:
        description = self.describe()
        status = status_of(description)
        no_model = JobError(f"{self.name} has no model. Its state is {status.state}.")
        if not status.model:
            raise no_model
        if is_uncompressed(description):
            if not self.download_folder(status.model, Path(folder)):
                raise no_model
            return Path(folder)
        with tempfile.TemporaryDirectory(prefix="trainshed-") as temporary:
            if not self.download(status.model, archive := Path(temporary, "model.tar.gz")):
                raise no_model
            extract(archive, Path(folder), origin=status.model)
        return Path(folder)

    def report(self, path: str | PathLike[str]) -> Path:
        from ..report.page import write_report
        from ..report.sources import of_sagemaker_job

        return write_report(of_sagemaker_job(self), Path(path))

    def download(self, uri: str, path: Path) -> bool:
        """Whether there was such an object."""
        from .s3 import download_file

        try:
            download_file(self._aws, uri, path)
        except Missing:
            return False
        return True

    def download_folder(
        self, uri: str, folder: Path, is_wanted: Callable[[str], bool] = lambda name: True
    ) -> bool:
        """Whether there were such objects. They are added to what `folder` has."""
        from .s3 import download_into

        try:
            download_into(self._aws, uri, folder, is_wanted)
        except Missing:
            return False
        return True

    def _call(self, service: str, operation: str, **arguments: Any) -> Any:
        """Outlasts throttling and, once AWS has answered at all, a broken connection."""
        permission = f"{service}:{operation.title().replace('_', '')}"
        retries = 0
        while True:
            try:
                with explained(f"call {permission} for {self.name}", permission):
                    answer = getattr(self._aws.client(service), operation)(**arguments)
            except (Busy, Unreachable) as error:
                is_hopeless = isinstance(error, Unreachable) and not self._has_answered
                if is_hopeless or retries == _MOST_RETRIES:
                    raise
                if not retries:
                    say("AWS is busy or out of reach. Trying again.")
                pauses = min(2**retries / 4, _LONGEST_BACK_OFF) * random.uniform(0.75, 1)
                time.sleep(pauses * self.poll_seconds)
                retries += 1
            else:
                self._has_answered = True
                return answer


def is_uncompressed(description: Description) -> bool:
    """Whether the job leaves folders of plain objects, in place of its two archives."""
    return bool(description.get("OutputDataConfig", {}).get("CompressionType") == "NONE")


def secrets_of(description: Description) -> Masker:
    hyperparameters = Hyperparameters(description.get("HyperParameters", {}))
    algorithm = description.get("AlgorithmSpecification", {})
    command = [*algorithm.get("ContainerEntrypoint", []), *algorithm.get("ContainerArguments", [])]
    variables = {"": json.dumps(command), **description.get("Environment", {})}
    return find_secrets(hyperparameters, variables)


def status_of(description: Description) -> Status:
    state, resources = description["TrainingJobStatus"], description.get("ResourceConfig", {})
    reason = secrets_of(description).text(description.get("FailureReason", ""))
    metrics = description.get("FinalMetricDataList", [])
    return Status(
        name=description["TrainingJobName"],
        state=state,
        exit_code=_exit_code(state, reason),
        hosts=sum(count for _, count in instances(resources)),
        phase=description.get("SecondaryStatus", ""),
        reason=reason,
        training_seconds=description.get("TrainingTimeInSeconds"),
        billable_seconds=description.get("BillableTimeInSeconds"),
        model=description.get("ModelArtifacts", {}).get("S3ModelArtifacts") or None,
        metrics={each["MetricName"]: each["Value"] for each in metrics if "Value" in each},
    )


def _exit_code(state: str, reason: str) -> int | None:
    if state != "Failed":
        return None if state in _RUNNING else 0 if state == "Completed" else STOPPED
    # The API has no field for it, but SageMaker ends the container's reason with it.
    found = re.search(r", exit code: (\d{1,3})\s*$", reason)
    return int(found[1]) if found and 0 < int(found[1]) < 256 else FAILED
