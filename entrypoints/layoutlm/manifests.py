"""Reads SageMaker Ground Truth's manifests: which pages there are, and their labelled boxes."""

import contextlib
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainshed.contract import values as parsers
from trainshed.contract.errors import JobError, suggest

from ..shared.tables import Row, json_rows
from .textract import Box

OTHER = "other"


class Annotation(NamedTuple):
    class_id: int
    box: Box


class Entry(NamedTuple):
    place: str
    textract_ref: str
    page_number: int | None = None
    """From 1. Without one, the entry stands for every page."""
    source_ref: str | None = None
    annotations: tuple[Annotation, ...] = ()


class Classes:
    """Checks class ids, and collects their names: each line has only those of its own page."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._named: dict[int, tuple[str, str]] = {}

    @property
    def names(self) -> dict[int, str]:
        return {number: name for number, (name, _) in self._named.items()}

    def note(self, place: str, class_id: int, name: str | None) -> None:
        is_other = class_id == self.count - 1 and str(name).lower() in (OTHER, "o")
        if not (0 <= class_id < self.count - 1 or is_other):
            raise JobError(
                f"{place}: class id {class_id} does not fit num_labels={self.count}, where the "
                f'classes are 0 to {self.count - 2} and {self.count - 1} is "{OTHER}".\n'
                "Set num_labels to the number of classes plus one."
            )
        if not name:
            return
        known, first_place = self._named.setdefault(class_id, (name, place))
        if known.casefold() != name.casefold():
            raise JobError(
                f"{place}: class {class_id} is named {name!r}, but {known!r} in {first_place}."
            )


def read_entries(files: Iterable[Path], attribute: str, classes: Classes | None) -> Iterator[Entry]:
    """Without `classes`, the boxes are not wanted."""
    for file in files:
        for row in json_rows(file):
            values = {key.replace("_", "-"): value for key, value in row.values.items()}
            reference, source = values.get("textract-ref"), values.get("source-ref")
            if not reference or not isinstance(reference, str):
                raise JobError(f"{row.place}: expected 'textract-ref', an S3 URI or a path.")
            if not isinstance(source, str | None):
                raise JobError(f"{row.place}: expected 'source-ref' to be an S3 URI or a path.")
            with expecting(row.place, "'page-num' to be a whole number"):
                page = None if values.get("page-num") is None else _whole(values["page-num"])
            annotations = _annotations(row, attribute, classes) if classes else ()
            yield Entry(row.place, reference, page, source, annotations)


def labelling_of(row: Row, attribute: str) -> tuple[Mapping[str, Any], dict[int, str]]:
    """What the labelling job found on the row's page, and the names of those classes."""
    key = attribute.strip().lower()
    found, metadata = row.values.get(key), row.values.get(f"{key}-metadata") or {}
    with expecting(row.place, f"'{attribute}-metadata' to have a 'class-map' of ids and names"):
        names = {_whole(n): _plain(name) for n, name in (metadata.get("class-map") or {}).items()}
    if isinstance(found, dict):
        return found, names
    if reason := metadata.get("failure-reason"):
        raise JobError(f"{row.place}: Ground Truth did not label this page: {reason}")
    others = [
        n for n, each in row.values.items() if isinstance(each, dict) and "annotations" in each
    ]
    advice = f" Set annotation_attr to {others[0]!r}." if others else suggest(key, row.values)
    raise JobError(f"{row.place}: there are no labels under {attribute!r}.{advice}")


@contextlib.contextmanager
def expecting(place: str, what: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise JobError(f"{place}: expected {what}.") from None


def _annotations(row: Row, attribute: str, classes: Classes) -> tuple[Annotation, ...]:
    found, names = labelling_of(row, attribute)
    with expecting(row.place, "'image_size' to be a list of one positive width and height"):
        (size,) = found["image_size"]
        width, height = (_number(size[side], least=1e-9) for side in ("width", "height"))
    with expecting(row.place, "a list of 'annotations'"):
        boxes = [*found["annotations"]]
    annotations = []
    for number, box in enumerate(boxes, 1):
        with expecting(row.place, f"box {number} to have a class_id, left, top, width and height"):
            class_id, left, top = _whole(box["class_id"]), _number(box["left"]), _number(box["top"])
            right, bottom = left + _number(box["width"], 0), top + _number(box["height"], 0)
        classes.note(row.place, class_id, names.get(class_id))
        corners = (left / width, top / height, right / width, bottom / height)
        annotations.append(Annotation(class_id, corners))
    return tuple(annotations)


def _plain(name: str | None) -> str:
    return " ".join(unicodedata.normalize("NFKC", name or "").split())


def _number(value: Any, least: float = -math.inf) -> float:
    return parsers.number(least)(str(value))


def _whole(value: Any) -> int:
    return parsers.whole_number(-(2**53))(str(value))
