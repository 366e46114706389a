"""Reads a job file, or a CreateTrainingJob request in its place."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from ...contract.code import Entry, find_entry
from ...contract.config_files import read_object
from ...contract.errors import JobError, suggest
from ...contract.hyperparameters import SETTING_PREFIX, Hyperparameters, fits_in_argument
from ...contract.secrets import MASK, Masker, find_secrets, without_evident_secrets
from ...contract.values import one_of, whole_number
from ...dispatch.distribution import DISTRIBUTION_KEYS
from .. import MAX_HOSTS
from .overrides import Override, apply, long_channel
from .replay import as_job, is_request
from .schema import ChannelSource, GitSource, SageMakerOptions, s3_uri, validated
from .yaml_nodes import Keys, Places, Reader, compose, node_of, read_content

T = TypeVar("T")

DEFAULT_IMAGE = "trainshed:cpu"
_MAX_SECTION_KEYS = 1000
_QUOTED_KEY = re.compile(r"""["'](\w+)["']\s*:""")
_KEYS = (
    *("name", "image", "model", "script", "source", "hosts", "distribution"),
    *("hyperparameters", "channels", "settings", "environment", "sagemaker"),
)


@dataclass(frozen=True)
class JobFile:
    path: Path
    name: str
    image: str
    hosts: int
    script: str | None
    source: Path | GitSource | str | None
    """A folder, a commit or an S3 URI."""
    entry: Entry | None
    """Known once the source is on this machine."""
    hyperparameters: Mapping[str, str]
    """As SageMaker gets them, with the model or script, distribution and settings included."""
    channels: Mapping[str, ChannelSource]
    environment: Mapping[str, str]
    sagemaker: SageMakerOptions
    places: Places
    is_request: bool

    def __repr__(self) -> str:
        """Without the values, since some may be secrets."""
        return f"<JobFile {self.name} from {self.path}>"

    @property
    def secrets(self) -> Masker:
        return find_secrets(Hyperparameters(self.hyperparameters), self.environment)

    def keys_of(self, hyperparameter: str) -> Keys:
        """Where the file gives what SageMaker gets under that name."""
        setting = hyperparameter.removeprefix(SETTING_PREFIX)
        if ("hyperparameters", hyperparameter) in self.places or setting == hyperparameter:
            return ("hyperparameters", hyperparameter)
        return ("settings", setting) if ("settings", setting) in self.places else (setting,)

    def locate(self, error: JobError) -> JobError:
        """`train`'s refusal, which names a key, with the line that has this key."""
        problem = self.secrets.text(str(error)).removeprefix(f"{self.path}: ")
        sections = (
            ("channels",) if problem.startswith("Channel") else ("hyperparameters", "channels")
        )
        for quoted, first in re.findall(r"'([^']+)'|^([\w-]+)", problem.partition("\n")[0]):
            name = quoted or first
            given = [(section, name) for section in (*sections, "environment")]
            for keys in (*given, self.keys_of(name)):
                if keys in self.places:
                    return self.places.error(keys, problem)
        return JobError(problem)


def read_job_file(job: Path | Mapping[str, Any], overrides: Sequence[Override] = ()) -> JobFile:
    """A mapping stands for a file named `job` in the working directory."""
    path = job if isinstance(job, Path) else Path("job")
    try:
        return _read(job, path, overrides)
    except JobError as error:
        raise JobError(without_evident_secrets(str(error))) from None


def _read(job: Path | Mapping[str, Any], path: Path, overrides: Sequence[Override]) -> JobFile:
    given = _load(job) if isinstance(job, Path) else job
    root = given if isinstance(given, yaml.Node) else node_of(given, str(path))
    if isinstance(given, Mapping) and is_request(given):
        names_model = any(override.keys == ("model",) for override in overrides)
        root = node_of(as_job(given, path, names_model), str(path))
    reader = Reader(path)
    for node in (root, *(override.value for override in overrides)):
        reader.check_size(node)
    for override in overrides:
        root = apply(override, root, reader, _KEYS)
    reader.check_size(root)
    return _Reading(path, reader, root).job_file(is_request(given))


def entry_in(folder: Path, script: str, places: Places) -> Entry:
    try:
        return find_entry(folder, script)
    except JobError as error:
        raise places.error(("script",), str(error).removeprefix("sagemaker_program: ")) from None


class _Reading:
    def __init__(self, path: Path, reader: Reader, root: yaml.Node) -> None:
        self._path, self._reader, self._places = path, reader, reader.places
        self._nodes = reader.mapping(root, (), _KEYS)

    def job_file(self, from_request: bool) -> JobFile:
        if "model" in self._nodes and "script" in self._nodes:
            raise self._places.error(("script",), "give either a model or a script, not both.")
        for key in ("source", "distribution"):
            if key in self._nodes and "script" not in self._nodes:
                raise self._places.error((key,), f"{key} applies only to a script.")
        texts = self._reader.texts(self._nodes.get("sagemaker"), ("sagemaker",))
        options = validated(SageMakerOptions, texts, ("sagemaker",), self._places)
        script = self._scalar("script", str, None)
        source = (
            self._source() if script and ("source" in self._nodes or not from_request) else None
        )
        entry = None
        if script and isinstance(source, Path):
            entry = entry_in(source, script, self._places)
        default_name = re.sub("[^A-Za-z0-9]+", "-", self._path.stem)[:63].strip("-") or "job"
        file = JobFile(
            path=self._path,
            name=self._scalar("name", _job_name, default_name),
            image=self._scalar("image", str, DEFAULT_IMAGE),
            hosts=self._hosts(options),
            script=script,
            source=source,
            entry=entry,
            hyperparameters=self._hyperparameters(script, options),
            channels={
                k: self._channel(k, v, options) for k, v in self._section("channels").items()
            },
            environment={k: self._variable(k, v) for k, v in self._section("environment").items()},
            sagemaker=options,
            places=self._places,
            is_request=from_request,
        )
        if from_request:
            _refuse_masked(file)
        return file

    def _scalar(self, key: str, parse: Callable[[str], T], default: T) -> T:
        return self._reader.scalar(key, self._nodes[key], parse) if key in self._nodes else default

    def _section(self, key: str) -> dict[str, yaml.Node]:
        nodes = self._reader.mapping(self._nodes.get(key), (key,))
        if len(nodes) > _MAX_SECTION_KEYS:
            problem = f"{key} has {len(nodes):,} keys, and the limit is {_MAX_SECTION_KEYS:,}."
            raise self._places.error((key,), problem)
        return nodes

    def _hosts(self, options: SageMakerOptions) -> int:
        hosts = self._scalar("hosts", whole_number(1, MAX_HOSTS), 1)
        in_groups = sum(group.hosts for group in options.instance_groups.values())
        if in_groups and "hosts" in self._nodes and hosts != in_groups:
            problem = f"the instance groups have {in_groups} hosts. Change a group's own hosts."
            raise self._places.error(("hosts",), problem)
        if in_groups > MAX_HOSTS:
            problem = f"{in_groups} hosts are more than the limit of {MAX_HOSTS}."
            raise self._places.error(("sagemaker", "instance_groups"), problem)
        return in_groups or hosts

    def _hyperparameters(self, script: str | None, options: SageMakerOptions) -> dict[str, str]:
        nodes = self._section("hyperparameters")
        nodes |= {SETTING_PREFIX + key: node for key, node in self._section("settings").items()}
        sent = {key: self._reader.hyperparameter(node) for key, node in nodes.items()}
        if model := self._scalar("model", str, ""):
            sent[SETTING_PREFIX + "model"] = model
        if script:
            sent["sagemaker_program"] = script
        distribution = self._scalar("distribution", one_of("none", *DISTRIBUTION_KEYS), "none")
        if distribution != "none":
            sent[DISTRIBUTION_KEYS[distribution]] = "true"
        if options.training_groups:
            self._check_groups(options.training_groups, ("sagemaker", "training_groups"), options)
            sent["sagemaker_distribution_instance_groups"] = json.dumps(options.training_groups)
        return sent

    def _source(self) -> Path | GitSource | str:
        node = self._nodes.get("source")
        if node is None:
            return self._resolve(".")
        if not isinstance(node, yaml.MappingNode):
            return self._reader.scalar("source", node, self._folder_or_uri)
        at = ("source",)
        source = validated(GitSource, self._reader.texts(node, at), at, self._places)
        if ":" in source.git:
            return source
        return source.model_copy(update={"git": str(self._resolve(source.git))})

    def _channel(self, name: str, node: yaml.Node, options: SageMakerOptions) -> ChannelSource:
        at = ("channels", name)
        texts = self._reader.texts(long_channel(node), at)
        channel = validated(ChannelSource, texts, at, self._places)
        if conflict := channel.conflict():
            raise self._places.error((*at, conflict[0]), f"{name}: {conflict[1]}")
        self._check_groups(channel.groups, (*at, "groups"), options)
        if channel.local:
            channel = channel.model_copy(update={"local": self._resolve(channel.local)})
        if (path := channel.path_to_upload) and not (path.is_dir() or path.is_file()):
            problem = f"{name}: expected a folder or a file at {path}."
            raise self._places.error((*at, "local"), problem)
        return channel

    def _check_groups(self, groups: Sequence[str], at: Keys, options: SageMakerOptions) -> None:
        for name in groups:
            if name not in options.instance_groups:
                problem = f"sagemaker.instance_groups has no group {name!r}."
                raise self._places.error(at, problem + suggest(name, options.instance_groups))

    def _variable(self, name: str, node: yaml.Node) -> str:
        is_name = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
        if not (is_name and isinstance(node, yaml.ScalarNode) and fits_in_argument(node.value)):
            shown = re.sub("([=:]).+", r"\1...", name)  # NAME=VALUE may have been meant.
            problem = f"{shown!r} must be a variable's name, with a single value."
            raise self._reader.error(node, problem)
        return str(node.value)

    def _folder_or_uri(self, text: str) -> Path | str:
        if text.startswith("s3://"):
            return s3_uri(text)
        if "://" in text:
            raise ValueError("a folder, an s3:// URI or {git: URL, ref: REF}")
        if not self._resolve(text).is_dir():
            raise ValueError(f"a folder at {self._resolve(text)}")
        return self._resolve(text)

    def _resolve(self, path: str | Path) -> Path:
        try:
            return (self._path.parent / Path(path).expanduser()).resolve()
        except (RuntimeError, ValueError, OSError) as error:
            raise JobError(f"{self._path}: {str(path)!r} is not a path: {error}") from None


def _load(path: Path) -> yaml.Node | Mapping[str, Any]:
    """A request must be JSON, so that a broken one is not judged as a job file."""
    content = read_content(path)
    text = content.decode(json.detect_encoding(content), "replace")
    if text.lstrip().startswith("{") and is_request(dict.fromkeys(_QUOTED_KEY.findall(text))):
        content_as_json = read_object(path, parse_float=str)
        if is_request(content_as_json):
            return content_as_json
    return compose(content, path)


def _refuse_masked(file: JobFile) -> None:
    sections = {"hyperparameters": file.hyperparameters, "environment": file.environment}
    for section, values in sections.items():
        for key in (key for key, value in values.items() if MASK in value):
            change = shlex.quote(f"{section}.{key}=VALUE")
            problem = f"the secret in {key} is masked. Give it with --set {change}."
            raise file.places.error((section, key), problem)


def _job_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", text):
        raise ValueError("up to 63 letters, digits and inner hyphens, as SageMaker does")
    return text
