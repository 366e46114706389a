"""Reads DescribeTrainingJob's answer."""

import json
import re
from typing import Any

from ...contract.hyperparameters import Hyperparameters
from ...contract.record import Event
from ...contract.secrets import Masker, find_secrets
from ...contract.verdict import FAILED, STOPPED
from ..handle import Details, Status
from ..jobfile.replay import instances, metric_definitions
from ..jobfile.saved import shown_hyperparameters

Description = dict[str, Any]

_EXIT_CODES = {"InProgress": None, "Stopping": None, "Completed": 0}
_KINDS = {"Failed": "failure", "Interrupted": "warning"}
_USERS_FIELDS = (
    *("HyperParameters", "Environment", "Tags", "ContainerEntrypoint", "ContainerArguments"),
    *("FailureReason", "StatusMessage"),
)


def details_of(description: Description) -> Details:
    secrets = secrets_of(description)
    shown = masked(description, secrets)
    groups = instances(shown.get("ResourceConfig", {}))
    state, reason = shown["TrainingJobStatus"], shown.get("FailureReason", "")
    metrics = shown.get("FinalMetricDataList", [])
    status = Status(
        name=shown["TrainingJobName"],
        state=state,
        exit_code=_exit_code(state, reason),
        hosts=sum(count for _, count in groups),
        phase=shown.get("SecondaryStatus", ""),
        reason=reason,
        training_seconds=shown.get("TrainingTimeInSeconds"),
        billable_seconds=shown.get("BillableTimeInSeconds"),
        model=shown.get("ModelArtifacts", {}).get("S3ModelArtifacts") or None,
        metrics={each["MetricName"]: each["Value"] for each in metrics if "Value" in each},
    )
    advice = []
    checkpoints = shown.get("CheckpointConfig", {}).get("S3Uri")
    if checkpoints and status.exit_code:
        region = shown["TrainingJobArn"].split(":")[3]
        advice.append(f"To resume: trainshed resume {status.name} --region {region}")
    if shown.get("WarmPoolStatus", {}).get("Status") == "Available":
        advice.append("Its warm pool is still alive, and is billed.")
    hardware = {
        "Instances": ", ".join(f"{count} x {instance_type}" for instance_type, count in groups),
        "Image": shown.get("AlgorithmSpecification", {}).get("TrainingImage", ""),
    }
    phases = [_phase(change) for change in shown.get("SecondaryStatusTransitions", [])]
    return Details(
        status=status,
        description=shown,
        metric_regexes=metric_definitions(shown),
        advice=advice,
        hardware=hardware,
        phases=phases,
        hyperparameters=shown_hyperparameters(description.get("HyperParameters", {}), secrets),
        started=shown["CreationTime"].timestamp() if "CreationTime" in shown else 0,
    )


def secrets_of(description: Description) -> Masker:
    hyperparameters = Hyperparameters(description.get("HyperParameters", {}))
    algorithm = description.get("AlgorithmSpecification", {})
    command = [*algorithm.get("ContainerEntrypoint", []), *algorithm.get("ContainerArguments", [])]
    variables = {"": json.dumps(command), **description.get("Environment", {})}
    return find_secrets(hyperparameters, variables)


def masked(part: Any, secrets: Masker, is_users_own: bool = False) -> Any:
    """Only the user's own values are masked: a short secret may also be part of a name."""
    if isinstance(part, dict):
        return {k: masked(v, secrets, is_users_own or k in _USERS_FIELDS) for k, v in part.items()}
    if isinstance(part, list):
        return [masked(item, secrets, is_users_own) for item in part]
    return secrets.text(part) if is_users_own and isinstance(part, str) else part


def _phase(change: Description) -> Event:
    text = ": ".join(filter(None, [change["Status"], change.get("StatusMessage")]))
    return Event(change["StartTime"].timestamp(), text, _KINDS.get(change["Status"], "note"))


def _exit_code(state: str, reason: str) -> int | None:
    if state != "Failed":
        return _EXIT_CODES.get(state, STOPPED)
    # The API has no field for it, but SageMaker ends the container's reason with it.
    found = re.search(r", exit code: (\d{1,3})\s*$", reason)
    return int(found[1]) if found and 0 < int(found[1]) < 256 else FAILED
