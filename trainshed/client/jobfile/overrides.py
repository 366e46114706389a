"""Changes to a job file that come from the command line or from Python."""

from pathlib import Path
from typing import NamedTuple

import yaml

from ...contract.errors import JobError
from .yaml_nodes import Keys, Reader, is_null, node_of, typed_node

_FLAT_SECTIONS = (
    *(("hyperparameters",), ("settings",), ("environment",)),
    *(("sagemaker", "tags"), ("sagemaker", "metrics")),
)
"""A dot in one of their keys is part of the key, as in model.depth."""
_MAX_KEYS = 32


class Override(NamedTuple):
    keys: Keys
    value: yaml.Node


def from_text(assignment: str) -> Override:
    key, has_value, text = assignment.partition("=")
    if not (key and has_value):
        raise JobError("--set: expected KEY=VALUE, such as hyperparameters.lr=1e-4.")
    return Override(_split(key), typed_node(text, f"--set {key}"))


def from_value(key: str, value: object, place: str) -> Override:
    return Override(_split(key), node_of(value, place))


def channel_folder(assignment: str) -> Override:
    """Like any path on a command line, the folder is relative to the working directory."""
    name, _, folder = assignment.partition("=")
    if not (name and folder):
        raise JobError(f"--channel: expected NAME=PATH, but got {assignment!r}.")
    path, place = Path(folder).expanduser().absolute(), f"--channel {name}"
    return Override(("channels", name, "local"), node_of(path, place))


def long_channel(node: yaml.Node) -> yaml.Node:
    """A channel that is only a folder or a URI, as the mapping that this stands for."""
    if not isinstance(node, yaml.ScalarNode):
        return node
    key = yaml.ScalarNode("", "s3" if "://" in node.value else "local", node.start_mark)
    return yaml.MappingNode("", [(key, node)], node.start_mark)


def apply(override: Override, root: yaml.Node, reader: Reader, top_keys: Keys) -> yaml.Node:
    keys, sections = override.keys, reader.mapping(root)
    # Only for one that the file has: otherwise a mistyped key would become a hyperparameter.
    if keys[0] not in top_keys and ".".join(keys) in reader.mapping(
        sections.get("hyperparameters")
    ):
        keys = ("hyperparameters", ".".join(keys))
    is_of_channel = keys[0] == "channels" and keys[1:]
    if is_of_channel and (channel := reader.mapping(sections.get("channels")).get(keys[1])):
        if keys[2:]:
            root = reader.with_value(root, keys[:2], long_channel(channel))
        elif is_null(override.value):
            return reader.with_value(root, keys[:1], reader.without(sections["channels"], keys[1]))
    return reader.with_value(root, keys, override.value)


def _split(key: str) -> Keys:
    keys = tuple(key.split("."))
    for section in _FLAT_SECTIONS:
        if keys[: len(section)] == section and keys != section:
            return (*section, ".".join(keys[len(section) :]))
    if len(keys) > _MAX_KEYS:
        raise JobError(f"{'.'.join(keys[:_MAX_KEYS])}... is deeper than any key of a job file.")
    return keys
