"""Holds a request against the API's own model. botocore itself checks only types and minimums."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import botocore.session

from ...contract.errors import suggest
from ..jobfile.document import Keys
from ..jobfile.job_file import JobFile
from .request import Request

Way = tuple[str | int, ...]
"""From the request down to one of its values."""

_OPTION_OF_FIELD = {
    "RoleArn": "role",
    "TrainingImage": "image",
    "MetricDefinitions": "metrics",
    "S3OutputPath": "output",
    "KmsKeyId": "kms_key",
    "InstanceType": "instance_type",
    "InstancePreferences": "instance_type",
    "TrainingPlanArn": "training_plan",
    "InstanceGroups": "instance_groups",
    "VolumeKmsKeyId": "volume_kms_key",
    "KeepAlivePeriodInSeconds": "keep_alive",
    "Subnets": "subnets",
    "SecurityGroupIds": "security_groups",
    "MaxRuntimeInSeconds": "max_run",
    "MaxPendingTimeInSeconds": "max_pending",
    "CheckpointConfig": "checkpoints",
    "TensorBoardOutputConfig": "tensorboard",
    "RetryStrategy": "retries",
    "Tags": "tags",
}
_NAMING_FIELDS = ("ChannelName", "InstanceGroupName", "Name", "Key")
_JAVA_CLASSES = {r"\p{L}": r"\w", r"\p{N}": r"\d", r"\p{Z}": " "}


def check_limits(request: Request, file: JobFile) -> None:
    for way, problem in breaches_of(request, "CreateTrainingJob"):
        keys = _keys(way, request, file)
        if way[0] == "HyperParameters":
            problem += " Put a large configuration into a file, in the source or a channel."
        raise file.places.error(keys, f"{'.'.join(keys)}: {problem}")


def breaches_of(request: Request, operation: str) -> Iterator[tuple[Way, str]]:
    return _breaches(request, _service().operation_model(operation).input_shape, ())


@functools.cache
def _service() -> Any:
    return botocore.session.Session().get_service_model("sagemaker")


def _breaches(value: Any, shape: Any, way: Way) -> Iterator[tuple[Way, str]]:
    if shape.type_name == "structure":
        for name, member in value.items():
            if name in shape.members:
                yield from _breaches(member, shape.members[name], (*way, name))
            else:
                yield (*way, name), f"this boto3 does not know {name}. Upgrade it."
        return
    if problem := _problem(value, shape, way):
        yield way, problem
    if shape.type_name == "list":
        for index, item in enumerate(value):
            yield from _breaches(item, shape.member, (*way, index))
    elif shape.type_name == "map":
        for key, item in value.items():
            yield from _breaches(key, shape.key, (*way, key))
            yield from _breaches(item, shape.value, (*way, key))


def _problem(value: Any, shape: Any, way: Way) -> str | None:
    limits = shape.metadata
    unit = {"string": " characters", "list": " entries", "map": " entries"}.get(shape.type_name)
    size = len(value) if unit else value
    field = next(step for step in reversed(way) if isinstance(step, str))
    is_users_own = way[0] in ("HyperParameters", "Environment")  # It may be a secret.
    here = "" if is_users_own else f" for {field}"
    if size > limits.get("max", size):
        ours = ", trainshed's own included" if way == ("HyperParameters",) else ""
        return f"SageMaker takes at most {limits['max']:,}{unit or ''}{here}, not {size:,}{ours}."
    if size < limits.get("min", size):
        return f"SageMaker takes at least {limits['min']:,}{unit or ''}{here}, not {size:,}."
    if value not in limits.get("enum", [value]):
        return (
            f"{value!r} is not a known {field}.{suggest(value, limits['enum'])} "
            "If it is new, upgrade boto3."
        )
    if pattern := limits.get("pattern"):
        for java, python in _JAVA_CLASSES.items():
            pattern = pattern.replace(java, python)
        if not re.fullmatch(pattern, value):
            shown = "it" if is_users_own else repr(value)
            return f"{shown} does not match SageMaker's pattern{here}, {limits['pattern']}"
    return None


def _keys(way: Way, request: Request, file: JobFile) -> Keys:
    """The job file's keys that gave this part of the request."""
    if way[0] == "HyperParameters":
        return file.keys_of(str(way[1])) if way[1:] else ("hyperparameters",)
    if way[0] == "Environment":
        return ("environment", *map(str, way[1:]))
    keys: Keys = ("channels",) if way[0] == "InputDataConfig" else ("sagemaker",)
    part: Any = request
    for step in way:
        part = part[step]
        if isinstance(step, int) and isinstance(part, dict):
            keys += tuple(part[field] for field in _NAMING_FIELDS if field in part)
        elif keys == ("sagemaker",) and step in _OPTION_OF_FIELD:
            keys += (_OPTION_OF_FIELD[step],)
    return keys
