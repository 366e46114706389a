"""Creates, follows and deletes SageMaker's models, endpoints and transform jobs."""

import contextlib
import time
from typing import Any

from botocore import xform_name

from ...contract.errors import JobError
from ..cloud.aws import Aws, Busy, Missing, Unreachable, explained
from ..cloud.job import SageMakerJob
from ..terminal import say
from .requests import JOB_TAG, Requests

_KINDS = {"Endpoint": "endpoint", "EndpointConfig": "endpoint configuration", "Model": "model"}
"""In the order in which they are deleted."""
_LOG_GROUPS = {
    "Endpoint": "/aws/sagemaker/Endpoints/{}",
    "TransformJob": "/aws/sagemaker/TransformJobs",
}
_UNDER_WAY = ("Creating", "InProgress", "Stopping")
_MOST_RETRIES = 60
_FAILED_LOAD = "The model cannot be served"


class Resources:
    """All that one deployment makes has one name."""

    def __init__(self, aws: Aws, name: str) -> None:
        self._aws, self.name = aws, name

    @property
    def undeploy_command(self) -> str:
        return f"trainshed undeploy {self.name} --region {self._aws.region}"

    def create(self, requests: Requests) -> None:
        """If one is refused, those before it are deleted."""
        for kind, words in _KINDS.items():
            if self._describe(kind):
                raise JobError(
                    f"The {words} {self.name} already exists. Choose another --name, or remove "
                    f"it: {self.undeploy_command}"
                )
        made: list[str] = []
        for operation, request in requests.items():
            try:
                self._call(operation, **request)
            except (Unreachable, Busy, KeyboardInterrupt):
                say(f"Some of it may exist, and be billed. To be sure: {self.undeploy_command}")
                raise
            except JobError:
                for kind in reversed(made):
                    with contextlib.suppress(JobError):
                        self._call(f"Delete{kind}", **{f"{kind}Name": self.name})
                raise
            made.append(operation.removeprefix("Create"))

    def delete(self) -> list[str]:
        """Returns what there was. It touches nothing that another tool made."""
        found = {kind: described for kind in _KINDS if (described := self._describe(kind))}
        for kind, description in found.items():
            tags = self._call("ListTags", ResourceArn=description[f"{kind}Arn"]).get("Tags", [])
            if not any(tag["Key"] == JOB_TAG for tag in tags):
                raise JobError(
                    f"The {_KINDS[kind]} {self.name} is not trainshed's, so nothing is deleted."
                )
        if found.get("Endpoint", {}).get("EndpointStatus") == "Creating":
            say("SageMaker deletes no endpoint that is being created. Waiting for that to end.")
            self.wait_for("Endpoint")
        for kind in found:
            self._call(f"Delete{kind}", **{f"{kind}Name": self.name})
        return [_KINDS[kind] for kind in found]

    def wait_for(self, kind: str) -> tuple[str, str]:
        """An Endpoint's or a TransformJob's state once it has settled, and any failure's reason."""
        retries = 0
        while True:
            try:
                description, retries = (
                    self._call(f"Describe{kind}", **{f"{kind}Name": self.name}),
                    0,
                )
            except (Busy, Unreachable):
                if (retries := retries + 1) > _MOST_RETRIES:
                    raise
            else:
                if (state := description[f"{kind}Status"]) not in _UNDER_WAY:
                    break
            time.sleep(SageMakerJob.poll_seconds)
        if state != "Failed":
            return state, ""
        return state, f"{description.get('FailureReason', '')} {self._cause_in_log(kind)}".strip()

    def _cause_in_log(self, kind: str) -> str:
        """SageMaker's own reason says only that /ping never passed."""
        group = _LOG_GROUPS[kind].format(self.name)
        own = {"logStreamNamePrefix": f"{self.name}/"} if kind == "TransformJob" else {}
        with contextlib.suppress(JobError), explained("read the log"):
            found = self._aws.client("logs").filter_log_events(
                logGroupName=group, filterPattern=f'"{_FAILED_LOAD}"', **own
            )
            for event in found["events"][-1:]:
                return str(event["message"]).removeprefix("trainshed: ")
        return f"Its log is in CloudWatch, in {group}."

    def _describe(self, kind: str) -> Any:
        try:
            return self._call(f"Describe{kind}", **{f"{kind}Name": self.name})
        except Missing:
            return None

    def _call(self, operation: str, **arguments: Any) -> Any:
        with explained(f"call {operation} for {self.name}", f"sagemaker:{operation}"):
            return getattr(self._aws.client("sagemaker"), xform_name(operation))(**arguments)
