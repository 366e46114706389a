"""A job as nested text, with the place of each key. So 1e-4, no and 1.10 stay as typed."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...contract.errors import JobError

Keys = tuple[str, ...]
"""The way to a value, such as ("sagemaker", "spot")."""
Value = str | list["Value"] | dict[str, "Value"]
_Entries = dict[str, tuple[yaml.Node, yaml.Node]]

NOT_A_MAPPING = "expected keys with values, like `name: value`."
MAX_FILE_BYTES = 2**20
_MAX_VALUES = 100_000
_MAX_DEPTH = 64
_TEXT_TAG = "tag:yaml.org,2002:str"
_STANDARD_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}


class Unquoted(str):
    """Text that had no quotes, and so may stand for a number, for true or for nothing."""


def is_null(value: object) -> bool:
    return isinstance(value, Unquoted) and value in ("", "~", "null")


class Place(NamedTuple):
    source: str
    """A file, or an option such as `--set hosts`."""
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else self.source

    def at(self, mark: Any) -> "Place":
        """The place of one of YAML's marks. An option has no lines."""
        return Place(self.source, mark.line + 1) if self.line and mark else self


class JobFileError(JobError):
    def __init__(self, place: Place, problem: str, keys: Keys = ()) -> None:
        super().__init__(f"{place}: {problem}")
        self.place, self.problem, self.keys = place, problem, keys

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it comes back whole from a pool of processes."""
        return type(self), (self.place, self.problem, self.keys)


class Places(dict[Keys, Place]):
    """Where each key was given."""

    def error(self, keys: Keys, problem: str) -> JobFileError:
        """For a key that was left out, the place is that of the mapping which lacks it."""
        given = keys
        while given not in self:
            given = given[:-1]
        return JobFileError(self[given], problem, keys)


class Document:
    def __init__(self, content: object, path: Path) -> None:
        """`content` is a YAML node or a Python value, as is whatever `add` takes."""
        self.places = Places()
        self._allowance = _Allowance()
        place = Place(str(path), 1 if isinstance(content, yaml.Node) else None)
        root = self.add((), content, place)
        if not (isinstance(root, dict) or is_null(root)):
            raise JobFileError(place.at(getattr(content, "start_mark", None)), NOT_A_MAPPING)
        self.root = root if isinstance(root, dict) else {}
        self.places[()] = Place(str(path))

    def add(self, keys: Keys, value: object, place: Place) -> Value:
        """The value as text. It counts toward the limits, and its places replace earlier ones."""
        for replaced in [each for each in self.places if each[: len(keys)] == keys]:
            del self.places[replaced]
        self.places[keys] = place
        return self._convert(value, keys, place, len(keys))

    def _convert(self, value: object, keys: Keys, place: Place, depth: int) -> Value:
        """Aliases become copies, so that a change to one leaves the others as they are."""
        if isinstance(value, yaml.Node):
            place = place.at(value.start_mark)
        self._allowance.spend(place, depth)
        if isinstance(value, yaml.SequenceNode | list | tuple):
            items = value.value if isinstance(value, yaml.Node) else value
            return [self._convert(item, keys, place, depth + 1) for item in items]
        if isinstance(value, yaml.MappingNode | Mapping):
            mapping = {}
            for name, (key, item) in self._entries(value, place, depth).items():
                self._allowance.spend(place, depth, values=0, text=name)
                self.places[(*keys, name)] = place.at(getattr(key, "start_mark", None))
                mapping[name] = self._convert(item, (*keys, name), place, depth + 1)
            return mapping
        text = _text(value, place)
        self._allowance.spend(place, depth, values=0, text=text)
        return text

    def _entries(self, mapping: object, place: Place, depth: int) -> _Entries:
        """Each key and its value by the key's text, with those that `<<` merges in."""
        if not isinstance(mapping, yaml.MappingNode | Mapping):
            raise JobFileError(place, NOT_A_MAPPING)
        merged: _Entries = {}
        own: _Entries = {}
        for key, value in mapping.value if isinstance(mapping, yaml.Node) else mapping.items():
            here = place.at(getattr(key, "start_mark", None))
            if isinstance(key, yaml.CollectionNode) or not (name := str(_text(key, here))):
                raise JobFileError(here, "a key needs a single value.")
            if name in own:
                raise JobFileError(here, f"{name!r} appears twice.")
            if name != "<<":
                own[name] = (key, value)
                continue
            for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                self._allowance.spend(here, depth + 1)
                if isinstance(other, yaml.ScalarNode) and is_null(_text(other, here)):
                    continue
                entries = self._entries(other, here, depth + 1)
                self._allowance.spend(here, depth + 1, values=len(entries))
                merged |= {each: entries[each] for each in entries if each not in merged}
        return merged | own


def _text(scalar: object, place: Place) -> str:
    if isinstance(scalar, yaml.ScalarNode):
        return str(scalar.value) if scalar.style else Unquoted(scalar.value)
    if scalar is None or isinstance(scalar, int | float):
        try:
            return Unquoted(json.dumps(scalar))
        except ValueError:
            raise JobFileError(place, "a number has too many digits.") from None
    return scalar if isinstance(scalar, Unquoted) else str(scalar)


class _Allowance:
    """Counts the values of a job, and refuses the first that is past a limit."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def spend(self, place: Place, depth: int, values: int = 1, text: str = "") -> None:
        self._values += values
        self._characters += len(text)
        if depth > _MAX_DEPTH:
            problem = f"a value contains itself, or is nested more than {_MAX_DEPTH} deep."
        elif self._values > _MAX_VALUES:
            problem = f"the job expands to more than {_MAX_VALUES:,} values."
        elif self._characters > MAX_FILE_BYTES:
            problem = "the job expands to more than 1 MiB of text."
        else:
            return
        raise JobFileError(place, problem)


class _Misread(JobFileError):
    """YAML would drop part of a value. That may be a password, so the message does not quote it."""


class _Loader(yaml.BaseLoader):
    def __init__(self, stream: str | bytes, place: Place) -> None:
        super().__init__(stream)
        self._place, self._allowance, self._depth = place, _Allowance(), 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        place = self._place.at(event.start_mark)
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._allowance.spend(place, self._depth, values=0 if is_key else 1)
        if problem := self._misreading(event):
            raise _Misread(place, f"{problem} If that is part of the value, put it in quotes.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.ScalarNode) and getattr(event, "tag", "") == _TEXT_TAG:
            node.style = '"'
        return node

    def _misreading(self, event: Any) -> str | None:
        if isinstance(event, yaml.AliasEvent):
            return None if event.anchor in self.anchors else "* begins an alias, but of no anchor."
        if event.tag and event.tag not in _STANDARD_TAGS:
            return "! begins a YAML tag, and a job file has no tags such as !include or !env."
        is_empty = isinstance(event, yaml.ScalarEvent) and not event.value and not event.style
        if is_empty and event.anchor:
            return "& begins a YAML anchor, which leaves this value empty."
        return None


def read_content(path: Path) -> bytes:
    if path.suffix in (".py", ".sh"):
        raise JobError(
            f"{path} is a script, not a job file. Write a job.yaml beside it that says "
            f"`script: {path.name}`, and give that."
        )
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise JobError(f"There is no job file {path}. `trainshed init` writes one.") from None
    except IsADirectoryError:
        raise JobError(
            f"{path} is a folder. Name its job file, such as {path / 'job.yaml'}."
        ) from None
    except OSError as error:
        raise JobError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise JobError(f"{path} is larger than a job file's limit of 1 MiB.")
    return content


def compose(content: bytes, path: Path) -> yaml.Node:
    start = Place(str(path), 1)
    try:
        root = _Loader(content, start).get_single_node()
    except yaml.MarkedYAMLError as error:
        problem = f"not valid YAML: {error.problem}."
        raise JobFileError(start.at(error.problem_mark), problem) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = str(error).splitlines()[0]
        raise JobError(f"{path} is not valid YAML in UTF-8: {cause}.") from None
    if root is None:
        raise JobError(f"{path} is empty.")
    return root


def typed_value(text: str, place: Place) -> yaml.Node | Unquoted:
    """A value from the command line: a list or mapping if it is one in YAML, and else its text."""
    if text.startswith(("[", "{")):
        with contextlib.suppress(_Misread, yaml.YAMLError, ValueError, OverflowError):
            if node := _Loader(text, place).get_single_node():
                return node
    return Unquoted(text)
