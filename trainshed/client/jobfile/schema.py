"""Every key of a job file. The docstrings go to editors, and into docs/job-files.md.

Values arrive as text. A parser's ValueError says what it expected, and a `_Refusal` all its words.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from ...contract.errors import suggest
from ...contract.hyperparameters import fits_in_argument
from ...contract.settings import Settings
from ...contract.values import boolean, names, number, one_of, whole_number
from ...dispatch.distribution import DISTRIBUTION_KEYS
from .document import NOT_A_MAPPING, Document, Keys, Unquoted, Value, is_null

DEFAULT_IMAGE = "trainshed:cpu"
MAX_HOSTS = 250
DAY = 86_400
_MAX_TABLE_KEYS = 1000
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": DAY}
_EXPECTED = {"string_type": "a single value", "tuple_type": "a list", "path_type": "a folder"}
_JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


class _Refusal(ValueError):
    def __init__(self, problem: str, *keys: str) -> None:
        """`keys` lead from the value that is being validated to the one at fault."""
        super().__init__(problem)
        self.keys = keys


def _parsed_by(parse: Callable[[str], Any], written_as: Any = str) -> BeforeValidator:
    def validate(value: Value) -> Any:
        if not isinstance(value, str):
            raise ValueError("a single value")
        return parse(str(value))

    return BeforeValidator(validate, json_schema_input_type=written_as)


def _one_of(*choices: str) -> BeforeValidator:
    """Takes any letter case, and gives the choice's own."""
    spellings = {choice.lower(): choice for choice in choices}
    return _parsed_by(lambda text: spellings[one_of(*spellings)(text)], Literal[choices])


def _seconds(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd]?)", text.strip().lower())
    if not found:
        raise ValueError("a time such as 3600, 90m, 12h or 5d")
    return round(float(found[1]) * _SECONDS_IN[found[2] or "s"])


def _dollars(text: str) -> float:
    try:
        return number(0, exclusive=True)(text.strip().removeprefix("$"))
    except ValueError:
        raise ValueError("US dollars, such as 25 or 2.50") from None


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


def _job_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", text):
        raise ValueError("up to 63 letters, digits and inner hyphens, as SageMaker does")
    return text


def _names(value: Value) -> Any:
    if isinstance(value, list) and any(map(is_null, value)):
        raise ValueError("a list with no empty item")
    return names(value) if isinstance(value, str) else value


def _hyperparameter(value: Value) -> str:
    """A single value's own text, or else JSON."""
    return value if isinstance(value, str) and not is_null(value) else _json(value)


def _json(value: Value) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)}: {_json(v)}" for k, v in value.items()) + "}"
    if is_null(value):
        return "null"
    is_literal = isinstance(value, Unquoted) and _JSON_LITERAL.fullmatch(value)
    return value if is_literal else json.dumps(value)


def _single(value: Value, info: ValidationInfo) -> str:
    if not isinstance(value, str) or not value or is_null(value):
        raise _Refusal(f"{info.field_name} needs a single value.")
    return value


def _table(value: Value, info: ValidationInfo) -> dict[str, Value]:
    """A mapping whose keys are the user's. Its refusals quote no value, since it may be secret."""
    if is_null(value):
        return {}
    if not isinstance(value, dict):
        raise _Refusal(NOT_A_MAPPING)
    if len(value) > _MAX_TABLE_KEYS:
        limit = f"the limit is {_MAX_TABLE_KEYS:,}"
        raise _Refusal(f"{info.field_name} has {len(value):,} keys, and {limit}.")
    return value


def _variables(table: dict[str, Value]) -> dict[str, Value]:
    for name, value in table.items():
        is_name = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
        if not (is_name and isinstance(value, str) and fits_in_argument(value)):
            shown = re.sub("([=:]).+", r"\1...", name)  # NAME=VALUE may have been meant.
            raise _Refusal(f"{shown!r} must be a variable's name, with a single value.", name)
    return table


def _without_nulls(value: Value) -> Value:
    """A key without a value has its default."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if not is_null(item)}
    return {} if is_null(value) else value


def long_channel(value: Value) -> Value:
    """A channel that is only a folder or a URI, as the mapping that this stands for."""
    if isinstance(value, str):
        return {"s3" if "://" in value else "local": value}
    return value


def _channel(value: Value) -> Value:
    return _without_nulls(long_channel(value))


def _resolved(path: Path | str, info: ValidationInfo) -> Path:
    """The context is the job file's folder."""
    try:
        return Path(info.context or "", Path(path).expanduser()).resolve()
    except (RuntimeError, ValueError, OSError) as error:
        raise _Refusal(f"{str(path)!r} is not a path: {error}") from None


def _repository(text: str, info: ValidationInfo) -> str:
    return text if ":" in text else str(_resolved(text, info))


def _source(value: Value, info: ValidationInfo) -> "Path | GitSource | str":
    if isinstance(value, dict):
        return GitSource.model_validate(_without_nulls(value), context=info.context)
    text = _single(value, info)
    if text.startswith("s3://"):
        return s3_uri(text)
    if "://" in text:
        raise ValueError("a folder, an s3:// URI or {git: URL, ref: REF}")
    if not (folder := _resolved(text, info)).is_dir():
        raise ValueError(f"a folder at {folder}")
    return folder


# Of two such validators, the later one runs first.
_SINGLE, _TABLE = BeforeValidator(_single), BeforeValidator(_table)
Switch = Annotated[bool, _parsed_by(boolean, bool)]
Seconds = Annotated[int, _parsed_by(_seconds, float | str)]
Hosts = Annotated[int, _parsed_by(whole_number(1, MAX_HOSTS), int)]
S3Uri = Annotated[str, _parsed_by(s3_uri)]
SwitchOrUri = Annotated[bool | str, _parsed_by(_switch_or_uri, bool | str)]
S3Type = Annotated[str, _one_of("S3Prefix", "ManifestFile", "AugmentedManifestFile")]
MountPath = Annotated[str, _parsed_by(_absolute)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names, json_schema_input_type=list[str] | str)]
Scalar = Annotated[str, _parsed_by(str, str | float | bool)]
Hyperparameter = Annotated[str, BeforeValidator(_hyperparameter, json_schema_input_type=Any)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = list(cls.model_fields)
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                problem = f"{key!r} is not a key here.{cls._advice_for(key)}"
                raise _Refusal(f"{problem}\nThe keys are: {', '.join(known)}.", key)
        return given

    @classmethod
    def _advice_for(cls, unknown: str) -> str:
        return suggest(unknown, cls.model_fields)


class ChannelSource(Section):
    local: Annotated[Path, AfterValidator(_resolved)] | None = None
    """The folder or file that `run` uses. `submit` uploads it, unless the data has a place in
    AWS."""
    s3: S3Uri | None = None
    """An S3 prefix, or a manifest."""
    fsx: MountPath | None = None
    """A path on FSx for Lustre, beginning with its mount name."""
    efs: MountPath | None = None
    """A path on EFS."""
    id: str | None = None
    """The file system's id. For `fsx`, by default `SAGEMAKER_FSX_ID`."""
    access: Annotated[str, _one_of("ro", "rw")] = "ro"
    """`rw` lets the job write to the file system."""
    mode: Annotated[str, _one_of("File", "FastFile", "Pipe")] = "File"
    """`File` downloads the data first, `FastFile` reads it on demand, and `Pipe` streams it."""
    sharded: Switch = False
    """Each host gets its share of the files, and not all of them."""
    s3_type: S3Type = "S3Prefix"
    """Or `ManifestFile`, or `AugmentedManifestFile`."""
    attributes: Names = ()
    """The keys to read from an augmented manifest."""
    content_type: str | None = None
    """Passed on to the job."""
    compression: Annotated[str, _one_of("None", "Gzip")] = "None"
    """Or `Gzip`, in Pipe mode."""
    record_wrapper: Annotated[str, _one_of("None", "RecordIO")] = "None"
    """Or `RecordIO`, in Pipe mode."""
    groups: Names = ()
    """The instance groups that get the channel. By default, all."""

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
            key = remote[-1] if remote else "local"
            return key, "give one of s3, fsx and efs, or a local folder."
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
        if (path := self.path_to_upload) and not (path.is_dir() or path.is_file()):
            return "local", f"expected a folder or a file at {path}."
        return None


class GitSource(Section):
    git: Annotated[str, AfterValidator(_repository)]
    ref: str = "HEAD"


class InstanceGroup(Section):
    instance_type: str
    hosts: Hosts = 1


class SageMakerOptions(Section):
    """Times are kept in seconds."""

    instance_type: Names = ()
    """Such as `ml.g5.12xlarge`, or up to five in order of preference. The number is the file's
    `hosts`."""
    instance_groups: dict[str, InstanceGroup] = {}
    """In its place, hosts of several types: `{NAME: {instance_type: TYPE, hosts: N}}`."""
    training_groups: Names = ()
    """The instance groups that train together."""
    training_plan: str | None = None
    """The name or ARN of reserved capacity. See docs/sagemaker.md#capacity."""
    role: str | None = None
    """The execution role's name or ARN. By default `SAGEMAKER_ROLE`."""
    image: str | None = None
    """By default the file's `image`, else `SAGEMAKER_IMAGE_NAME`, else `trainshed:cpu`. A name
    without a registry is in the ECR of the role's account, in the region's partition."""
    region: str | None = None
    """By default `AWS_REGION`, else your profile's."""
    output: S3Uri | None = None
    """The S3 URI for results and uploads. By default `s3://sagemaker-REGION-ACCOUNT/`, which is
    created if need be, and must be your account's."""
    volume_gb: Annotated[int, _parsed_by(whole_number(1), int)] = 30
    """The size of each host's disk."""
    max_run: Seconds = DAY
    """The job is stopped after this time. Up to 28 days."""
    max_cost: Annotated[float, _parsed_by(_dollars, float | str)] | None = None
    """US dollars, which shorten `max_run`. See docs/sagemaker.md#cost."""
    max_pending: Seconds | None = None
    """How long to wait for capacity. By default, SageMaker decides."""
    spot: Switch = False
    """Use spare capacity, which is cheaper but may be interrupted. It needs `checkpoints`."""
    max_wait: Seconds | None = None
    """For a spot job's waiting and running together. By default twice `max_run`."""
    checkpoints: SwitchOrUri = True
    """Keep `/opt/ml/checkpoints` in S3. It may be an S3 URI, and an earlier job's resumes that job.
    The URI gets a final `/`, since `run-1` would also restore `run-10`."""
    tensorboard: SwitchOrUri = False
    """`true` or an S3 URI, to upload `/opt/ml/output/tensorboard` while the job runs."""
    keep_alive: Seconds = 0
    """How long to keep the hosts for the next job, as a warm pool. That time is billed."""
    retries: Annotated[int, _parsed_by(whole_number(0), int)] = 0
    """How often SageMaker starts the job again after an error of its own."""
    subnets: Names | None = None
    """A list, or names with commas. By default `SAGEMAKER_SUBNET_IDS`, which `[]` turns off."""
    security_groups: Names | None = None
    """Likewise, with `SAGEMAKER_SECURITY_GROUP_IDS`."""
    network_isolation: Switch = False
    """Cut the job off from the network. A script's source then comes as the channel `code`."""
    encrypt_traffic: Switch = False
    """Encrypt what the hosts send each other."""
    kms_key: str | None = None
    """For the output, and for what `submit` uploads. A directory bucket takes none."""
    volume_kms_key: str | None = None
    """For the hosts' disks."""
    tags: dict[str, Scalar] = {}
    """A mapping of names to values."""
    metrics: dict[str, Annotated[str, _parsed_by(_metric_regex)]] = {}
    """More metrics to read from the log: `{NAME: REGEX}`, with a group around the number. See
    docs/reports.md#metrics-in-sagemaker."""


_CHANNEL = BeforeValidator(_channel, json_schema_input_type=ChannelSource | str)


class JobSpec(Section):
    """A job as it is written."""

    name: Annotated[str | None, _parsed_by(_job_name), _SINGLE] = None
    """Up to 63 letters, digits and hyphens. By default, the file's name."""
    image: Annotated[str, _SINGLE] = DEFAULT_IMAGE
    """For `run`, it must already be on this machine."""
    model: Annotated[str | None, _SINGLE] = None
    """A built-in model. By default, the one whose hyperparameters the job has."""
    script: Annotated[str | None, _SINGLE] = None
    """Your entry point, in place of a model."""
    source: Annotated[str | Path | GitSource | None, BeforeValidator(_source)] = None
    """The script's code: a folder, `{git: URL, ref: REF}` or an S3 URI. By default, the file's
    folder. See docs/job-files.md#source."""
    hosts: Annotated[Hosts, _SINGLE] = 1
    """The number of machines, up to 250."""
    distribution: Annotated[str, _one_of("none", *DISTRIBUTION_KEYS), _SINGLE] = "none"
    """How a script runs in several processes, such as `torch` or `mpi`. See
    docs/hosts.md#distributions."""
    hyperparameters: Annotated[dict[str, Hyperparameter], _TABLE] = {}
    """A script's arguments, or a built-in model's options."""
    channels: Annotated[dict[str, Annotated[ChannelSource, _CHANNEL]], _TABLE] = {}
    """The data: for each name a folder, a file, an S3 URI or a mapping. See
    docs/job-files.md#channels."""
    settings: Annotated[dict[str, Hyperparameter], _TABLE] = {}
    """trainshed's own settings, without their prefix. See docs/settings.md."""
    environment: Annotated[dict[str, Scalar], BeforeValidator(_variables), _TABLE] = {}
    """Variables for every host."""
    sagemaker: Annotated[SageMakerOptions, BeforeValidator(_without_nulls)] = SageMakerOptions()
    """What `submit` needs. `run` uses only its instance groups, metrics and `checkpoints`. See
    docs/job-files.md#the-sagemaker-section."""

    @classmethod
    def _advice_for(cls, unknown: str) -> str:
        if unknown in SageMakerOptions.model_fields:
            return f" Did you mean sagemaker.{unknown}?"
        if unknown in {setting.name for setting in dataclasses.fields(Settings)}:
            return f" Did you mean settings.{unknown}?"
        nearest = super()._advice_for(unknown)
        return f"{nearest} A hyperparameter of that name is hyperparameters.{unknown}."

    @property
    def hosts_in_groups(self) -> int:
        return sum(group.hosts for group in self.sagemaker.instance_groups.values())

    @pydantic.model_validator(mode="after")
    def _refuse_conflicts(self) -> "JobSpec":
        given, in_groups = self.model_fields_set, self.hosts_in_groups
        if self.model and self.script:
            raise _Refusal("give either a model or a script, not both.", "script")
        for key in ("source", "distribution"):
            if key in given and not self.script:
                raise _Refusal(f"{key} applies only to a script.", key)
        if in_groups and "hosts" in given and self.hosts != in_groups:
            problem = f"the instance groups have {in_groups} hosts. Change a group's own hosts."
            raise _Refusal(problem, "hosts")
        if in_groups > MAX_HOSTS:
            problem = f"{in_groups} hosts are more than the limit of {MAX_HOSTS}."
            raise _Refusal(problem, "sagemaker", "instance_groups")
        self._check_groups(self.sagemaker.training_groups, "sagemaker", "training_groups")
        for name, channel in self.channels.items():
            if conflict := channel.conflict():
                key, why = conflict
                raise _Refusal(f"{name}: {why}", "channels", name, key)
            self._check_groups(channel.groups, "channels", name, "groups")
        return self

    def _check_groups(self, groups: Sequence[str], *keys: str) -> None:
        known = self.sagemaker.instance_groups
        for name in groups:
            if name not in known:
                problem = f"sagemaker.instance_groups has no group {name!r}."
                raise _Refusal(problem + suggest(name, known), *keys)


def validate(document: Document, folder: Path) -> JobSpec:
    """Paths in the job are relative to `folder`."""
    try:
        return JobSpec.model_validate(document.root, context=folder)
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
    keys: Keys = tuple(key for key in error["loc"] if isinstance(key, str))
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, _Refusal):
        raise document.places.error(keys + cause.keys, str(cause))
    if error["type"] == "missing":
        raise document.places.error(keys, f"{keys[-2]} needs the key {keys[-1]}.")
    expected = cause or _EXPECTED.get(error["type"], "keys with values")
    problem = f"{keys[-1]}: expected {expected}, but got {error['input']!r}."
    raise document.places.error(keys, problem)
