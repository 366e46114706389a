"""The job file's nested mappings: a channel, a git source and the `sagemaker` section."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from ...contract.values import boolean, names, one_of, whole_number
from .. import MAX_HOSTS
from .yaml_nodes import Keys, Places, unknown_key

S = TypeVar("S", bound="Section")

DAY = 86_400
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": DAY}
_EXPECTED = {"string_type": "a single value", "tuple_type": "a list", "path_type": "a folder"}


def _parsed_by(parse: Callable[[str], Any]) -> BeforeValidator:
    def validate(value: Any) -> Any:
        if not isinstance(value, str):
            raise ValueError("a single value")
        return parse(value)

    return BeforeValidator(validate)


def _spelled(*choices: str) -> BeforeValidator:
    """Takes any letter case, and gives the API's."""
    spellings = {choice.lower(): choice for choice in choices}
    return _parsed_by(lambda text: spellings[one_of(*spellings)(text)])


def _seconds(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd]?)", text.strip().lower())
    if not found:
        raise ValueError("a time such as 3600, 90m, 12h or 5d")
    return round(float(found[1]) * _SECONDS_IN[found[2] or "s"])


def s3_uri(text: str) -> str:
    if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.*)?", text):
        raise ValueError("a URI like s3://bucket/prefix")
    return text


def _switch_or_uri(text: str) -> bool | str:
    try:
        return s3_uri(text) if "/" in text else boolean(text)
    except ValueError:
        raise ValueError("true, false or a URI like s3://bucket/prefix") from None


def _absolute(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError("a path on the file system, starting with /")
    return text


def _metric_regex(text: str) -> str:
    try:
        if re.compile(text).groups:
            return text
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"a regular expression ({error})") from None
    raise ValueError("a regular expression with a (group) around the number")


Switch = Annotated[bool, _parsed_by(boolean)]
Seconds = Annotated[int, _parsed_by(_seconds)]
S3Uri = Annotated[str, _parsed_by(s3_uri)]
SwitchOrUri = Annotated[bool | str, _parsed_by(_switch_or_uri)]
MountPath = Annotated[str, _parsed_by(_absolute)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: names(v) if isinstance(v, str) else v)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = list(cls.model_fields)
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                context = {"key": key, "problem": unknown_key(key, known)}
                raise PydanticCustomError("unknown_key", "unknown key", context)
        return given


class ChannelSource(Section):
    local: Path | None = None
    """What `run` uses. `submit` uploads it, unless the data has a place in AWS."""
    s3: S3Uri | None = None
    fsx: MountPath | None = None
    efs: MountPath | None = None
    id: str | None = None
    access: Annotated[str, _spelled("ro", "rw")] = "ro"
    mode: Annotated[str, _spelled("File", "FastFile", "Pipe")] = "File"
    sharded: Switch = False
    s3_type: Annotated[str, _spelled("S3Prefix", "ManifestFile", "AugmentedManifestFile")] = (
        "S3Prefix"
    )
    attributes: Names = ()
    content_type: str | None = None
    compression: Annotated[str, _spelled("None", "Gzip")] = "None"
    record_wrapper: Annotated[str, _spelled("None", "RecordIO")] = "None"
    groups: Names = ()

    @property
    def file_system_path(self) -> str | None:
        return self.fsx or self.efs

    @property
    def path_to_upload(self) -> Path | None:
        return None if self.s3 or self.file_system_path else self.local

    @property
    def is_read_only(self) -> bool:
        return self.access == "ro" if self.file_system_path else self.mode == "FastFile"

    @property
    def distribution_type(self) -> str:
        return "ShardedByS3Key" if self.sharded else "FullyReplicated"

    def conflict(self) -> tuple[str, str] | None:
        """A key that does not fit with the others, and why."""
        remote = [key for key in ("s3", "fsx", "efs") if getattr(self, key)]
        given = self.model_dump(exclude_defaults=True)
        is_augmented = self.s3_type == "AugmentedManifestFile"
        if len(remote) > 1 or not (remote or self.local):
            return remote[-1] if remote else "", "give one of s3, fsx and efs, or a local folder."
        for keys, applies, where in (
            (("id", "access"), self.file_system_path, "fsx and efs"),
            (("mode", "sharded", "groups"), not self.file_system_path, "data that comes from S3"),
            (("s3_type",), self.s3, "an s3 URI"),
            (("compression", "record_wrapper"), self.mode == "Pipe", "Pipe mode"),
            (("attributes",), is_augmented, "an AugmentedManifestFile"),
        ):
            for key in keys:
                if key in given and not applies:
                    return key, f"{key} applies only to {where}."
        if self.mode == "FastFile" and self.s3_type != "S3Prefix":
            return "mode", "FastFile mode takes a prefix, and no manifest."
        if is_augmented and not (self.mode == "Pipe" and self.attributes):
            return "s3_type", "an AugmentedManifestFile needs Pipe mode and its attributes."
        return None


class GitSource(Section):
    git: str
    ref: str = "HEAD"


class InstanceGroup(Section):
    instance_type: str
    hosts: Annotated[int, _parsed_by(whole_number(1, MAX_HOSTS))] = 1


class SageMakerOptions(Section):
    """docs/sagemaker.md describes each one. Times are in seconds."""

    instance_type: str | None = None
    instance_groups: dict[str, InstanceGroup] = {}
    training_groups: Names = ()
    role: str | None = None
    image: str | None = None
    region: str | None = None
    output: S3Uri | None = None
    volume_gb: Annotated[int, _parsed_by(whole_number(1))] = 30
    max_run: Seconds = DAY
    max_pending: Seconds | None = None
    spot: Switch = False
    max_wait: Seconds | None = None
    checkpoints: SwitchOrUri = True
    tensorboard: SwitchOrUri = False
    keep_alive: Seconds = 0
    retries: Annotated[int, _parsed_by(whole_number(0))] = 0
    subnets: Names | None = None
    security_groups: Names | None = None
    network_isolation: Switch = False
    encrypt_traffic: Switch = False
    kms_key: str | None = None
    volume_kms_key: str | None = None
    tags: dict[str, str] = {}
    metrics: dict[str, Annotated[str, _parsed_by(_metric_regex)]] = {}


def validated(section: type[S], texts: Any, at: Keys, places: Places) -> S:
    try:
        return section.model_validate(texts)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    keys, context = (*at, *map(str, error["loc"])), error.get("ctx", {})
    if error["type"] == "unknown_key":
        raise places.error((*keys, context["key"]), context["problem"])
    if error["type"] == "missing":
        raise places.error(keys, f"{keys[-2]} needs the key {keys[-1]}.")
    expected = context.get("error") or _EXPECTED.get(error["type"], "keys with values")
    raise places.error(keys, f"{keys[-1]}: expected {expected}, but got {error['input']!r}.")
