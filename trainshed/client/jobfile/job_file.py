"""Reads a job file, or a CreateTrainingJob request in its place."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...contract.code import Entry, find_entry
from ...contract.config_files import read_object
from ...contract.errors import JobError
from ...contract.hyperparameters import SETTING_PREFIX, Hyperparameters
from ...contract.secrets import MASK, Masker, find_secrets, without_evident_secrets
from ...dispatch.distribution import DISTRIBUTION_KEYS
from .document import Document, JobFileError, Keys, Places, compose, read_content
from .overrides import Override, apply
from .replay import as_job, is_request
from .schema import ChannelSource, GitSource, JobSpec, SageMakerOptions, validate

_QUOTED_KEY = re.compile(r"""["'](\w+)["']\s*:""")
_GROUPS_KEY = "sagemaker_distribution_instance_groups"


@dataclass(frozen=True)
class JobFile:
    """A `JobSpec` with its defaults filled in, and in the terms that SageMaker has."""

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
    spec: JobSpec
    """As it was written, with the overrides."""

    def __repr__(self) -> str:
        """Without the values, since some may be secrets."""
        return f"<JobFile {self.name} from {self.path}>"

    @property
    def secrets(self) -> Masker:
        return find_secrets(Hyperparameters(self.hyperparameters), self.environment)

    def keys_of(self, hyperparameter: str) -> Keys:
        """Where the file gives what SageMaker gets under that name."""
        setting = hyperparameter.removeprefix(SETTING_PREFIX)
        candidates: list[Keys] = [("hyperparameters", hyperparameter)]
        if setting != hyperparameter:
            candidates += [("settings", setting), (setting,)]
        if hyperparameter == _GROUPS_KEY:
            candidates.append(("sagemaker", "training_groups"))
        return next((keys for keys in candidates if keys in self.places), candidates[0])

    def locate(self, error: JobError) -> JobError:
        """`train`'s refusal, with the place of the key that it is about, if the job has that."""
        problem = self.secrets.text(str(error)).removeprefix(f"{self.path}: ")
        for keys in (
            self.keys_of(error.hyperparameter),
            ("channels", error.channel),
            ("environment", error.variable),
        ):
            if keys in self.places:
                return self.places.error(keys, problem)
        return JobError(problem)


def read_job_file(job: Path | Mapping[str, Any], overrides: Sequence[Override] = ()) -> JobFile:
    """A mapping stands for a file named `job` in the working directory."""
    try:
        return _read(job, overrides)
    except JobFileError as error:
        problem = without_evident_secrets(error.problem)
        raise JobFileError(error.place, problem, error.keys) from None
    except JobError as error:
        raise JobError(without_evident_secrets(str(error))) from None


def entry_in(folder: Path, script: str, places: Places) -> Entry:
    try:
        return find_entry(folder, script)
    except JobError as error:
        raise places.error(("script",), str(error).removeprefix("sagemaker_program: ")) from None


def _read(job: Path | Mapping[str, Any], overrides: Sequence[Override]) -> JobFile:
    path = job if isinstance(job, Path) else Path("job")
    content = _load(job) if isinstance(job, Path) else job
    from_request = False
    if isinstance(content, Mapping) and is_request(content):
        names_model = any(override.keys == ("model",) for override in overrides)
        content, from_request = as_job(content, path, names_model), True
    document = Document(content, path)
    for override in overrides:
        apply(override, document)
    spec, places = validate(document, path.parent), document.places

    source, entry = spec.source, None
    if spec.script and not source and not from_request:
        source = path.parent.resolve()
    if spec.script and isinstance(source, Path):
        entry = entry_in(source, spec.script, places)
    default_name = re.sub("[^A-Za-z0-9]+", "-", path.stem)[:63].strip("-") or "job"
    file = JobFile(
        path=path,
        name=spec.name or default_name,
        image=spec.image,
        hosts=spec.hosts_in_groups or spec.hosts,
        script=spec.script,
        source=source,
        entry=entry,
        hyperparameters=_hyperparameters(spec),
        channels=spec.channels,
        environment=spec.environment,
        sagemaker=spec.sagemaker,
        places=places,
        is_request=from_request,
        spec=spec,
    )
    if from_request:
        _refuse_masked(file)
    return file


def _hyperparameters(spec: JobSpec) -> dict[str, str]:
    sent = dict(spec.hyperparameters)
    for name, value in spec.settings.items():
        sent[SETTING_PREFIX + name] = value
    if spec.model:
        sent[SETTING_PREFIX + "model"] = spec.model
    if spec.script:
        sent["sagemaker_program"] = spec.script
    if spec.distribution != "none":
        sent[DISTRIBUTION_KEYS[spec.distribution]] = "true"
    if spec.sagemaker.training_groups:
        sent[_GROUPS_KEY] = json.dumps(spec.sagemaker.training_groups)
    return sent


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
