"""A job as a run or a sweep stores it, so that it can be started again. It holds no secret."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...contract.errors import JobError
from ...contract.hyperparameters import Hyperparameters, is_platform_key
from ...contract.secrets import MASK, Masker, without_evident_secrets
from .document import Keys
from .job_file import JobFile, read_job_file
from .overrides import Override

Content = dict[str, Any]
"""What a job file says, with absolute paths."""
_MAY_HOLD_SECRETS = ("hyperparameters", "settings", "environment")


def content_of(file: JobFile) -> Content:
    """With its secrets."""
    content = file.spec.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    content["name"] = file.name
    if isinstance(file.source, Path):
        content["source"] = str(file.source)
    return content


def saved(file: JobFile) -> dict[str, Any]:
    """`job` is the content. `secrets` says which job file has each value that is masked there."""
    content, origins = content_of(file), {}
    for (section, key), value, place in secrets_of(file):
        content[section][key] = file.secrets.text(str(value))
        if place.line:
            origins[f"{section}.{key}"] = str(Path(place.source).resolve())
    if isinstance(source := content.get("source"), dict):
        source["git"] = without_evident_secrets(source["git"])
    return {"job": content, "secrets": origins}


def restored(stored: Mapping[str, Any], overrides: Sequence[Override], origin: Path) -> JobFile:
    """A secret comes from its job file again, or else must be among the overrides."""
    origins = stored.get("secrets", {})
    found = [
        _from_file(Path(origins[f"{section}.{key}"]), (section, key), stored["job"][section][key])
        for section, key in _values(stored["job"])
        if f"{section}.{key}" in origins
    ]
    file = read_job_file(stored["job"], [*filter(None, found), *overrides])
    content = content_of(file)
    for section, key in _values(content):
        if MASK in content[section][key]:
            change = shlex.quote(f"{section}.{key}=VALUE")
            raise JobError(f"{origin} does not keep the secret in {key}. Add --set {change}")
    return file


def secrets_of(file: JobFile) -> list[Override]:
    """The values that `saved` masks, each with the place where it was given."""
    content, secrets = content_of(file), file.secrets
    values = {(section, key): content[section][key] for section, key in _values(content)}
    return [
        Override(keys, value, file.places[keys])
        for keys, value in values.items()
        if secrets.text(value) != value
    ]


def shown_hyperparameters(sent: Mapping[str, str], secrets: Masker) -> dict[str, str]:
    """Without the platform's own, and without the quotes that an SDK adds."""
    decoded = Hyperparameters(sent)
    keys = [key for key in sorted(sent) if key == "sagemaker_program" or not is_platform_key(key)]
    texts = {key: decoded.text(key) for key in keys}
    return {key: "null" if text is None else secrets.text(text) for key, text in texts.items()}


def _values(content: Content) -> Iterator[Keys]:
    for section in _MAY_HOLD_SECRETS:
        yield from ((section, key) for key in content.get(section, {}))


def _from_file(path: Path, keys: Keys, masked: str) -> Override | None:
    """The file may since have gone, or have been changed in more than its secret."""
    try:
        file = read_job_file(path)
    except JobError:
        return None
    same = (each for each in secrets_of(file) if each.keys == keys)
    return next((each for each in same if file.secrets.text(str(each.value)) == masked), None)
