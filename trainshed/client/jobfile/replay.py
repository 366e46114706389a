"""Turns a CreateTrainingJob request, or a job's description, back into a job file's content."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ...contract.errors import JobError
from ...contract.hyperparameters import Hyperparameters
from ...contract.layout import Layout
from ...contract.settings import read_settings
from ..script_metrics import USUAL_DEFINITIONS

CODE_CHANNEL = "code"
SOURCE_KEY = "sagemaker_submit_directory"
_TELLTALE_KEYS = {"AlgorithmSpecification", "TrainingJobName", "ResourceConfig"}


def is_request(content: object) -> bool:
    return isinstance(content, Mapping) and not _TELLTALE_KEYS.isdisjoint(content)


def as_job(request: Mapping[str, Any], origin: Path, names_model: bool) -> dict[str, Any]:
    """With `names_model`, a built-in model is to run in place of the request's script."""
    try:
        return _as_job(request, origin, names_model)
    except KeyError as key:
        raise JobError(f"{origin}: this CreateTrainingJob request lacks {key}.") from None
    except (TypeError, AttributeError) as error:
        raise JobError(f"{origin} is not shaped as a CreateTrainingJob request: {error}.") from None


def _as_job(request: Mapping[str, Any], origin: Path, names_model: bool) -> dict[str, Any]:
    algorithm, resources = request["AlgorithmSpecification"], request["ResourceConfig"]
    if algorithm.get("ContainerEntrypoint") or algorithm.get("ContainerArguments"):
        raise JobError(
            f"{origin}: this request starts a command of its own, as SDK v3 does for source_code. "
            "Only a job that starts the image's `train` can be replayed."
        )
    channels = {
        channel["ChannelName"]: _channel(channel, algorithm.get("TrainingInputMode", "File"))
        for channel in request.get("InputDataConfig") or []
    }
    hyperparameters = dict(request.get("HyperParameters") or {})
    job: dict[str, Any] = {
        "image": algorithm["TrainingImage"],
        "hyperparameters": hyperparameters,
        "channels": channels,
        "environment": request.get("Environment"),
        "sagemaker": {"metrics": metric_definitions(request)},
    }
    if "TrainingJobName" in request:
        job["name"] = request["TrainingJobName"]
    if groups := resources.get("InstanceGroups"):
        job["sagemaker"]["instance_groups"] = {
            group["InstanceGroupName"]: {
                "instance_type": group["InstanceType"],
                "hosts": group["InstanceCount"],
            }
            for group in groups
        }
    else:
        job["hosts"] = instances(resources)[0][1]

    sent = Hyperparameters({key: str(value) for key, value in hyperparameters.items()})
    source = _source(sent.text(SOURCE_KEY), channels)
    hyperparameters.pop(SOURCE_KEY, None)
    model = read_settings(sent, request.get("Environment") or {}, skip_bad=True).model
    if (script := sent.text("sagemaker_program")) and not (names_model or model):
        job |= {"script": script} | ({"source": source} if source else {})
    return job


def instances(resources: Mapping[str, Any]) -> list[tuple[str, int]]:
    """The type and the number of each group's hosts, from a job's ResourceConfig.

    Until SageMaker has chosen among a job's preferences, the first stands for its choice.
    """
    if groups := resources.get("InstanceGroups"):
        return [(group["InstanceType"], group["InstanceCount"]) for group in groups]
    asked = {**resources, **(resources.get("InstancePreferences") or [{}])[0]}
    instance_type = resources.get("SelectedInstanceType") or asked.get("InstanceType", "")
    count = resources.get("SelectedInstanceCount") or asked.get("InstanceCount", 1)
    return [(instance_type, count)]


def metric_definitions(request: Mapping[str, Any]) -> dict[str, str]:
    """Without those that `submit` gives every script."""
    definitions = request.get("AlgorithmSpecification", {}).get("MetricDefinitions") or []
    given = {definition["Name"]: definition["Regex"] for definition in definitions}
    return {name: regex for name, regex in given.items() if regex != USUAL_DEFINITIONS.get(name)}


def _source(place: str | None, channels: dict[str, dict[str, Any]]) -> str | None:
    """Its S3 URI. Under network isolation it is in a channel, which is then not needed."""
    if place and PurePosixPath(place).is_relative_to(Layout().data / CODE_CHANNEL):
        return channels.pop(CODE_CHANNEL, {}).get("s3")
    return place if place and place.startswith("s3://") else None


def _channel(channel: Mapping[str, Any], default_mode: str) -> dict[str, Any]:
    source, common = channel["DataSource"], {"content_type": channel.get("ContentType") or None}
    if system := source.get("FileSystemDataSource"):
        kind = "efs" if system["FileSystemType"] == "EFS" else "fsx"
        return common | {kind: system["DirectoryPath"], "id": system["FileSystemId"]}
    s3, mode = source["S3DataSource"], channel.get("InputMode") or default_mode
    return common | {
        "s3": s3["S3Uri"],
        "s3_type": s3.get("S3DataType"),
        "mode": mode,
        "sharded": s3.get("S3DataDistributionType") == "ShardedByS3Key",
        "attributes": s3.get("AttributeNames"),
        "groups": s3.get("InstanceGroupNames"),
        "compression": channel.get("CompressionType") if mode == "Pipe" else None,
        "record_wrapper": channel.get("RecordWrapperType") if mode == "Pipe" else None,
    }
