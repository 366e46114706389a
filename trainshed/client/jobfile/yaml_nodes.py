"""YAML as nodes, which keep each scalar's text and line: 1e-4, no and 1.10 stay as typed."""

import contextlib
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from ...contract.errors import JobError, suggest

T = TypeVar("T")
Keys = tuple[str, ...]
"""The way to a value, such as ("sagemaker", "spot")."""

MAX_FILE_BYTES = 2**20
_MAX_VALUES = 100_000
_MAX_DEPTH = 64
_TEXT_TAG = "tag:yaml.org,2002:str"
_STANDARD_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_NO_LINE = -1


class Places(dict[Keys, str]):
    """Where each key was given: a file and its line, or an option."""

    def error(self, keys: Keys, problem: str) -> JobError:
        """For a key that was left out, the place is that of the mapping which lacks it."""
        while keys not in self:
            keys = keys[:-1]
        return JobError(f"{self[keys]}: {problem}")


class _Allowance:
    """Counts the values of a job, and refuses the first that is past a limit."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def spend(self, place: str, depth: int, text: str = "", is_key: bool = False) -> None:
        self._values += not is_key
        self._characters += len(text)
        if depth > _MAX_DEPTH:
            problem = f"a value contains itself, or is nested more than {_MAX_DEPTH} deep."
        elif self._values > _MAX_VALUES:
            problem = f"the job expands to more than {_MAX_VALUES:,} values."
        elif self._characters > MAX_FILE_BYTES:
            problem = "the job expands to more than 1 MiB of text."
        else:
            return
        raise JobError(f"{place}: {problem}")


class _Misread(JobError):
    """YAML would drop part of a value. That may be a password, so the message does not quote it."""


class _Loader(yaml.BaseLoader):
    def __init__(self, stream: Any, place_of: Callable[[Any], str]) -> None:
        super().__init__(stream)
        self._place_of, self._allowance, self._depth = place_of, _Allowance(), 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        place = self._place_of(event.start_mark)
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._allowance.spend(place, self._depth, is_key=is_key)
        if problem := self._misreading(event):
            raise _Misread(f"{place}: {problem} If that is part of the value, put it in quotes.")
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
    except OSError as error:
        raise JobError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise JobError(f"{path} is larger than a job file's limit of 1 MiB.")
    return content


def compose(content: bytes, path: Path) -> yaml.Node:
    stream = io.BytesIO(content)
    stream.name = str(path)
    try:
        root = _Loader(stream, lambda mark: f"{path}, line {mark.line + 1}").get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise JobError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = str(error).splitlines()[0]
        raise JobError(f"{path} is not valid YAML in UTF-8: {cause}.") from None
    if root is None:
        raise JobError(f"{path} is empty.")
    return root


def node_of(value: object, place: str) -> yaml.Node:
    """A Python value, as if it had been written at `place`."""
    mark, allowance = yaml.Mark(place, 0, _NO_LINE, 0, None, 0), _Allowance()

    def convert(value: object, depth: int, is_key: bool = False) -> yaml.Node:
        if isinstance(value, Mapping):
            allowance.spend(place, depth)
            pairs = [(convert(k, depth + 1, True), convert(v, depth + 1)) for k, v in value.items()]
            return yaml.MappingNode("", pairs, mark)
        if isinstance(value, list | tuple):
            allowance.spend(place, depth)
            return yaml.SequenceNode("", [convert(item, depth + 1) for item in value], mark)
        is_literal = value is None or isinstance(value, int | float)
        try:
            text = json.dumps(value) if is_literal else str(value)
        except ValueError:
            raise JobError(f"{place}: a number has too many digits.") from None
        allowance.spend(place, depth, text, is_key)
        return yaml.ScalarNode("", text, mark, style=None if is_literal else '"')

    return convert(value, 0)


def typed_node(text: str, place: str) -> yaml.Node:
    """A value from the command line: a list or mapping if it is one in YAML, and else its text."""
    if text.startswith(("[", "{")):
        stream = io.StringIO(text)
        stream.name = place
        with contextlib.suppress(_Misread, yaml.YAMLError, ValueError, OverflowError):
            if node := _Loader(stream, lambda _: place).get_single_node():
                return node
    return yaml.ScalarNode("", text, node_of(text, place).start_mark)


class Reader:
    def __init__(self, path: Path) -> None:
        self._name = str(path)
        self.places = Places({(): self._name})

    def error(self, node: yaml.Node, problem: str) -> JobError:
        return JobError(f"{self._place(node)}: {problem}")

    def check_size(self, root: yaml.Node) -> None:
        """Follows every alias and merge, so that no other method needs a limit of its own."""
        allowance, pending = _Allowance(), [(root, 0, False)]
        while pending:
            node, depth, is_key = pending.pop()
            is_scalar = isinstance(node, yaml.ScalarNode)
            text = node.value if is_scalar else ""
            allowance.spend(self._place(node), depth, text, is_key and is_scalar)
            if isinstance(node, yaml.SequenceNode):
                pending += ((item, depth + 1, False) for item in node.value)
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    pending += [(key, depth + 1, True), (value, depth + 1, False)]

    def mapping(
        self, node: yaml.Node | None, at: Keys | None = None, allowed: Sequence[str] = ()
    ) -> dict[str, yaml.Node]:
        """Given the keys that lead to the mapping, this notes the places of its own."""
        entries = self._entries(node)
        for key, (key_node, _) in entries.items():
            if allowed and key not in allowed:
                raise self.error(key_node, unknown_key(key, allowed))
            if at is not None:
                self.places[(*at, key)] = self._place(key_node)
        return {key: value for key, (_, value) in entries.items()}

    def scalar(self, key: str, node: yaml.Node, parse: Callable[[str], T]) -> T:
        if not isinstance(node, yaml.ScalarNode) or not node.value or is_null(node):
            raise self.error(node, f"{key} needs a single value.")
        try:
            return parse(node.value)
        except ValueError as expected:
            raise self.error(node, f"{key}: expected {expected}, but got {node.value!r}.") from None

    def texts(self, node: yaml.Node | None, at: Keys) -> Any:
        """Nested dicts and lists of text. A key without a value is left out."""
        if isinstance(node, yaml.ScalarNode) and not is_null(node):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.texts(item, at) for item in node.value]
        items = self.mapping(node, at).items()
        return {key: self.texts(item, (*at, key)) for key, item in items if not is_null(item)}

    def hyperparameter(self, node: yaml.Node) -> str:
        """A scalar's own text, or else JSON."""
        if isinstance(node, yaml.ScalarNode) and not is_null(node):
            return str(node.value)
        return self._json(node)

    def with_value(self, node: yaml.Node | None, keys: Keys, value: yaml.Node) -> yaml.Node:
        """A changed copy, since an alias may share the node."""
        if not keys:
            return value
        entries = self._entries(node)
        new_key = node_of(keys[0], self._place(value))
        old_key, old = entries.get(keys[0], (new_key, None))
        entries[keys[0]] = (old_key if keys[1:] else new_key, self.with_value(old, keys[1:], value))
        return yaml.MappingNode("", list(entries.values()), (node or value).start_mark)

    def without(self, node: yaml.Node, key: str) -> yaml.Node:
        kept = [entry for name, entry in self._entries(node).items() if name != key]
        return yaml.MappingNode("", kept, node.start_mark)

    def _entries(self, node: yaml.Node | None) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if node is None or is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, "expected keys with values, like `name: value`.")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key_node, value in node.value:
            if not isinstance(key := key_node.value, str) or not key:
                raise self.error(key_node, "a key needs a single value.")
            if key in own:
                raise self.error(key_node, f"{key!r} appears twice.")
            if key != "<<":
                own[key] = (key_node, value)
            else:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for name, entry in self._entries(other).items():
                        merged.setdefault(name, entry)
        return merged | own

    def _json(self, node: yaml.Node) -> str:
        if isinstance(node, yaml.SequenceNode):
            return "[" + ", ".join(map(self._json, node.value)) + "]"
        if isinstance(node, yaml.MappingNode):
            items = self.mapping(node).items()
            return "{" + ", ".join(f"{json.dumps(k)}: {self._json(v)}" for k, v in items) + "}"
        if is_null(node):
            return "null"
        text: Any = node.value
        is_literal = _is_plain(node) and _JSON_LITERAL.fullmatch(text)
        return str(text) if is_literal else json.dumps(text)

    def _place(self, node: yaml.Node) -> str:
        mark = node.start_mark
        is_in_file = mark.name == self._name and mark.line != _NO_LINE
        return f"{mark.name}, line {mark.line + 1}" if is_in_file else str(mark.name)


def unknown_key(key: str, allowed: Sequence[str]) -> str:
    return f"{key!r} is not a key here.{suggest(key, allowed)}\nThe keys are: {', '.join(allowed)}."


def _is_plain(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None


def is_null(node: yaml.Node) -> bool:
    return _is_plain(node) and node.value in ("", "~", "null")
