"""Reads texts and labels from a split's tables. This imports no framework."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainshed.contract.errors import JobError, suggest
from trainshed.contract.values import as_float

from ..shared.tables import Row, read_rows
from .options import GlueOptions
from .tasks import MULTI_LABEL, TASKS

_LABEL_COLUMNS = (
    "label",
    "labels",
    "gold_label",
    "quality",
    "is_duplicate",
    "score",
    "target",
    "class",
)
USUAL_TEXTS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(
        ("#1 string", "#2 string"),
        ("question", "sentence"),
        ("text1", "text2"),
        ("text_a", "text_b"),
    ),
    *(("text", "text_pair"), ("sentence",), ("text",)),
)
_NOT_TEXT = re.compile(r"|index|idx|(.*[_ ])?id|unnamed: \d+")


class Example(NamedTuple):
    place: str
    texts: list[str]
    label: str | None
    """A list of labels is text too, as JSON."""


class Columns:
    """Which columns hold what. The first table decides, and the others must agree."""

    def __init__(self, args: GlueOptions) -> None:
        self._args = args
        self.texts: Sequence[tuple[str, ...]] | None = None
        """For each text, the names that its column may have."""
        if args.text_columns:
            self.texts = [(name,) for name in args.text_columns]
        elif args.task_name:
            self.texts = TASKS[args.task_name].texts
        self._labels = (args.label_column,) if args.label_column else _LABEL_COLUMNS
        self.keeps_undecided = False
        self.undecided: Counter[Path] = Counter()
        """For each file, how many rows were left out since their annotators did not agree."""

    def read(self, files: Sequence[Path], with_labels: bool) -> Iterator[Example]:
        for file in files:
            self.undecided[file] = 0
            known = {
                name for names in (self._labels, *(self.texts or USUAL_TEXTS)) for name in names
            }
            for row in read_rows(file, known, self._headerless):
                self.texts = self.texts or self._choose_texts(row)
                texts = [_text(row, _column(row, names, "text_columns")) for names in self.texts]
                label = None
                if with_labels:
                    column = _column(row, self._labels, "label_column")
                    label = _label(row, column, self._args.problem_type == MULTI_LABEL)
                    if self._is_undecided(row, column, label):
                        self.undecided[file] += 1
                        continue
                yield Example(row.place, texts, label)

    def _is_undecided(self, row: Row, column: str, label: str) -> bool:
        """MNLI and SNLI mark such rows with -, or on the Hub -1. Elsewhere those are classes."""
        if self._args.task_name == "mnli":
            return label in ("-", "-1")
        if self.keeps_undecided:
            return False
        return label == "-" and (column == "gold_label" or "hypothesis" in row.values)

    def _headerless(self, cells: list[str]) -> Sequence[str] | None:
        is_cola = self._args.task_name == "cola" and len(cells) == 4 and cells[1] in ("0", "1")
        return ("source", "label", "mark", "sentence") if is_cola else None

    def _choose_texts(self, row: Row) -> list[tuple[str, ...]]:
        label = next((name for name in self._labels if name in row.values), None)
        usual = next((names for names in USUAL_TEXTS if set(names) <= row.values.keys()), None)
        others = [name for name in row.values if name != label and not _NOT_TEXT.fullmatch(name)]
        if not usual and label and not 1 <= len(others) <= 2:
            raise JobError(
                f"{row.place}: it is not clear which of the columns {', '.join(row.values)} hold "
                "the text. Set text_columns."
            )
        return [(name,) for name in usual or others[:2] or ["text"]]


def _column(row: Row, names: Sequence[str], option: str) -> str:
    for name in names:
        if name in row.values:
            return name
    shown = ", ".join(repr(name[:30]) for name in list(row.values)[:20])
    raise JobError(
        f"{row.place}: there is no column {names[0]!r}.{suggest(names[0], row.values)}\n"
        f"The columns are {shown}. A file needs a header; {option} names another column."
    )


def _text(row: Row, column: str) -> str:
    value = row.values[column]
    if value is None or isinstance(value, dict | list | bytes):
        raise JobError(f"{row.place}: expected text in {column!r}, but got {str(value)[:40]}.")
    return plain_text(str(value))


def plain_text(text: str) -> str:
    return text.strip().encode(errors="replace").decode()


def _label(row: Row, column: str, may_be_empty: bool) -> str:
    value: Any = row.values[column]
    if isinstance(value, list) and all(isinstance(each, str | int | float) for each in value):
        return json.dumps(value, ensure_ascii=False)
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    text = "" if is_missing else plain_label(str(value))
    if isinstance(value, dict | list) or not (text or may_be_empty):
        raise JobError(f"{row.place}: expected one label in {column!r}, but got {value!r}.")
    return text


def plain_label(text: str) -> str:
    """1, 1.0 and "1" are one label, and so are true and True."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", text) else text


def as_number(label: str) -> float | None:
    return number if math.isfinite(number := as_float(label)) else None
