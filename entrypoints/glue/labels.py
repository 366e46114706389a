"""The classes of a task, or its lack of them. This imports no framework."""

import ast
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from trainshed.contract.errors import JobError, suggest

from .examples import Example, as_number, plain_label
from .tasks import MULTI_LABEL, SINGLE_LABEL

MAX_CLASSES = 100_000
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_JOINERS = "[,;|]"
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


@dataclass(frozen=True)
class Labels:
    names: Sequence[str]
    """A regression has none."""
    numbered: Sequence[str] = ()
    """The classes that the labels 0, 1 and so on stand for, where they stand for any."""
    is_multiple: bool = False
    """Whether an example has any number of the classes, and not just one."""
    as_flags: bool = False
    """Whether such a label has a 0 or a 1 for every class, as [1, 0, 1] has for [0, 2]."""

    @property
    def problem_type(self) -> str:
        if self.is_multiple:
            return MULTI_LABEL
        return SINGLE_LABEL if self.names else "regression"

    def value(self, example: Example) -> float:
        """The example's one class, or its number in a regression."""
        assert example.label is not None
        if self.names:
            return self._class(example.place, example.label)
        if (number := as_number(example.label)) is None:
            raise _unknown(example.place, example.label, ())
        return number

    def classes(self, example: Example) -> list[int]:
        assert example.label is not None
        if not self.is_multiple:
            return [self._class(example.place, example.label)] if self.names else []
        members = _members(example.label)
        if self.as_flags:
            if len(members) != len(self.names) or not {*members} <= _FLAGS.keys():
                raise JobError(
                    f"{example.place}: expected a 0 or a 1 for each of {len(self.names)} classes, "
                    f"but got {example.label[:60]}."
                )
            members = tuple(str(number) for number, flag in enumerate(members) if _FLAGS[flag])
        return sorted({self._class(example.place, member) for member in members})

    @property
    def positive(self) -> int:
        """The class that F1 is of: the second of two, whatever order a model has them in."""
        return self.names.index((self.numbered or sorted(self.names))[1]) if self.names else 0

    def _class(self, place: str, label: str) -> int:
        number = self._numbers.get(label, self._numbers.get(label.casefold()))
        if number is None:
            raise _unknown(place, label, self.names)
        return number

    @cached_property
    def _numbers(self) -> dict[str, int]:
        by_name = {name: number for number, name in enumerate(self.names)}
        numbered = {str(number): by_name[name] for number, name in enumerate(self.numbered)}
        return numbered | {name.casefold(): number for name, number in by_name.items()} | by_name


def labels_of(examples: Iterable[Example], problem_type: str | None) -> Labels:
    """From the training examples of the user's own task."""
    if problem_type == "regression":
        return Labels(())
    places = _first_places(examples)
    last = next(reversed(places.values()), "")
    is_multiple = problem_type == MULTI_LABEL if problem_type else _has_several(places)
    if is_multiple and (width := _width_of_flags(places)):
        return Labels([str(number) for number in range(width)], is_multiple=True, as_flags=True)
    if is_multiple:
        places = _places_of_members(places)
    _require_one_spelling(places)
    numbers = [number for number in map(as_number, places) if number is not None]
    has_fractions = not all(number.is_integer() for number in numbers)
    # One stray word among fractions is an error in a regression, not a class.
    if has_fractions and 2 * len(numbers) > len(places):
        if is_multiple:
            raise JobError(f"{last}: a list of labels must have classes, and not fractions.")
        if not problem_type:
            return Labels(())
    if not 2 <= len(places) <= MAX_CLASSES:
        raise JobError(
            f"{last}: the training labels make {len(places):,} classes, but there must be from 2 "
            f"to {MAX_CLASSES:,}."
        )
    names = sorted(places, key=float) if len(numbers) == len(places) else sorted(places)
    return Labels(names, is_multiple=is_multiple)


def labels_of_model(names: Sequence[str], is_multiple: bool, examples: Iterable[Example]) -> Labels:
    """For a job that does not train. Its examples only show how their labels are written."""
    if len(names) < 2:
        return Labels(())
    as_flags = is_multiple and _width_of_flags(_first_places(examples)) == len(names)
    # Where the names are numbers themselves, 1 does not stand for the second.
    is_named = any(as_number(name) is None for name in names)
    return Labels(names, names if is_named or as_flags else (), is_multiple, as_flags)


def may_be_several(label: str) -> bool:
    return _members(label) != (label,)


def _first_places(examples: Iterable[Example]) -> dict[str, str]:
    places: dict[str, str] = {}
    for example in examples:
        places.setdefault(example.label or "", example.place)
        # A regression's numbers need not all be kept. Lists do: few classes make many of them.
        if len(places) > MAX_CLASSES and as_number(example.label or "") is not None:
            break
    return places


def _places_of_members(places: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for label, place in places.items():
        for member in _members(label):
            found.setdefault(member, place)
    return found


def _has_several(places: Mapping[str, str]) -> bool:
    """Lists tell of several labels, and so does a|b where a and b are labels too."""
    if any(
        re.fullmatch(r"\[\s*(['\"].*|[^,]*,.*|[\d.\s]*)\]", label, re.DOTALL) for label in places
    ):
        return True
    joined = [
        label
        for label in places
        if len(members := _members(label)) > 1 and all(each in places for each in members)
    ]
    if joined and all(re.fullmatch(r"\d+,\d+", label) for label in joined):
        raise JobError(
            f"{places[joined[0]]}: the label {joined[0]!r} may be two classes or a fraction. Set "
            f"problem_type to {MULTI_LABEL}, or write fractions with a point."
        )
    return bool(joined)


@lru_cache(4096)
def _members(label: str) -> tuple[str, ...]:
    """Of a list as JSON, Python or NumPy writes it, or of labels with , ; or | between them."""
    is_list = label.startswith("[") and label.endswith("]")
    inside = label[1:-1].strip() if is_list else label
    if is_list and re.fullmatch(rf"(?:(?:{_QUOTED})[,\s]*)+", inside):
        parts = list(map(_unquoted, re.findall(_QUOTED, inside)))
    elif is_list and re.fullmatch(r"[-\d.\s]*", inside):
        parts = [part.removesuffix(".") for part in inside.split()]
    else:
        parts = re.split(_JOINERS, inside)
    return tuple(plain_label(part) for part in parts if part.strip())


def _unquoted(text: str) -> str:
    try:
        return str(json.loads(text) if text.startswith('"') else ast.literal_eval(text))
    except (ValueError, SyntaxError):  # A backslash that escapes nothing.
        return text[1:-1]


def _width_of_flags(labels: Collection[str]) -> int:
    """0, unless every label is a row of 0s and 1s that cannot be meant as classes."""
    rows = {_members(label) for label in labels}
    if not rows or any(not {*row} <= _FLAGS.keys() for row in rows):
        return 0
    widths = set(map(len, rows))
    # Rows of several widths are flags too if one is too long for two classes: one is faulty.
    return max(widths) if widths == {2} or max(widths) > 2 else 0


def _require_one_spelling(places: Mapping[str, str]) -> None:
    spellings: dict[str, str] = {}
    for label, place in places.items():
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if len(plain) > 1 and spellings.setdefault(plain, label) != label:
            raise JobError(
                f"{place}: the label {label!r} would be a class apart from "
                f"{spellings[plain]!r}. Spell them alike."
            )


def _unknown(place: str, label: str, names: Sequence[str]) -> JobError:
    expected = f"one of {', '.join(names[:20])}" if names else "a number"
    return JobError(
        f"{place}: the label {label[:60]!r} is unknown; expected {expected}."
        f"{suggest(label, names[:1000])}"
    )
