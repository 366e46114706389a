"""Changes to a job file that come from the command line or from Python."""

from pathlib import Path
from typing import NamedTuple

from ...contract.errors import JobError
from .document import NOT_A_MAPPING, Document, Keys, Place, is_null, typed_value
from .schema import JobSpec, long_channel

_FLAT_SECTIONS = (
    *(("hyperparameters",), ("settings",), ("environment",)),
    *(("sagemaker", "tags"), ("sagemaker", "metrics")),
)
"""A dot in one of their keys is part of the key, as in model.depth."""
_MAX_KEYS = 32


class Override(NamedTuple):
    keys: Keys
    value: object
    place: Place


def from_text(assignment: str) -> Override:
    key, has_value, text = assignment.partition("=")
    if not (key and has_value):
        raise JobError("--set: expected KEY=VALUE, such as hyperparameters.lr=1e-4.")
    place = Place(f"--set {key}")
    return Override(_split(key), typed_value(text, place), place)


def from_value(key: str, value: object, place: str) -> Override:
    return Override(_split(key), value, Place(place))


def channel_folder(assignment: str) -> Override:
    """Like any path on a command line, the folder is relative to the working directory."""
    name, _, folder = assignment.partition("=")
    if not (name and folder):
        raise JobError(f"--channel: expected NAME=PATH, but got {assignment!r}.")
    path = Path(folder).expanduser().absolute()
    return Override(("channels", name, "local"), path, Place(f"--channel {name}"))


def apply(override: Override, document: Document) -> None:
    keys, parent = override.keys, document.root
    # Only for one that the file has: otherwise a mistyped key would become a hyperparameter.
    as_hyperparameter = ("hyperparameters", ".".join(keys))
    if keys[0] not in JobSpec.model_fields and as_hyperparameter in document.places:
        keys = as_hyperparameter
    for depth, key in enumerate(keys[:-1], start=1):
        # What else a whole section lacks, such as sagemaker.role, is not this option's fault.
        is_section = depth == 1 and key == "sagemaker"
        document.places.setdefault(
            keys[:depth], document.places[()] if is_section else override.place
        )
        child = parent.get(key, {})
        if keys[0] == "channels" and depth == 2:
            child = long_channel(child)
        if is_null(child):
            child = {}
        if not isinstance(child, dict):
            raise document.places.error(keys[:depth], NOT_A_MAPPING)
        parent[key] = child
        parent = child
    value = document.add(keys, override.value, override.place)
    if keys[:-1] == ("channels",) and is_null(value) and keys[-1] in parent:
        del parent[keys[-1]], document.places[keys]
    else:
        parent[keys[-1]] = value


def _split(key: str) -> Keys:
    keys = tuple(key.split("."))
    for section in _FLAT_SECTIONS:
        if keys[: len(section)] == section and keys != section:
            return (*section, ".".join(keys[len(section) :]))
    if len(keys) > _MAX_KEYS:
        raise JobError(f"{'.'.join(keys[:_MAX_KEYS])}... is deeper than any key of a job file.")
    return keys
