"""Reads and checks one COCO annotation file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainshed.contract.errors import JobError
from trainshed.contract.values import as_float

from ..shared.text import read_json_object


class Object(NamedTuple):
    box: tuple[float, float, float, float]
    """Left, top, width and height, in pixels."""
    category: int
    is_crowd: bool
    area: float


class Entry(NamedTuple):
    file_name: str
    size: tuple[int, int] | None
    """Width and height."""
    objects: list[Object]


@dataclass(frozen=True)
class Annotations:
    categories: dict[int, str]
    images: list[Entry]


def read_annotations(path: Path) -> Annotations:
    document = read_json_object(path, object_hook=_without_masks)
    categories: dict[int, str] = {}
    for where, record in _records(path, document, "categories"):
        key = _whole(record.get("id"), where, "id")
        if key in categories:
            raise JobError(f"{where}: the id {key} occurs twice.")
        categories[key] = str(record.get("name") or key).strip()
    images: dict[str, Entry] = {}
    for where, record in _records(path, document, "images"):
        if record.get("id") is None or not isinstance(record.get("file_name"), str):
            raise JobError(f"{where}: expected an id and a file_name.")
        if _image_key(record["id"]) in images:
            raise JobError(f"{where}: the id {record['id']!r} occurs twice.")
        width, height = (_whole(record.get(side) or 0, where, side) for side in ("width", "height"))
        size = (width, height) if width and height else None
        images[_image_key(record["id"])] = Entry(record["file_name"], size, [])
    if not categories or not images:
        raise JobError(f"{path} lists no {'images' if categories else 'categories'}.")
    for where, record in _records(path, document, "annotations"):
        image = images.get(_image_key(record.get("image_id")))
        if image is None:
            raise JobError(f"{where}: image_id {record.get('image_id')!r} is not among the images.")
        image.objects.append(_object(record, where, categories))
    return Annotations(dict(sorted(categories.items())), list(images.values()))


def _without_masks(record: dict[str, Any]) -> dict[str, Any]:
    record.pop("segmentation", None)  # Most of a file, and gigabytes as Python's lists.
    return record


def _records(path: Path, document: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    records = document.get(key)
    if not isinstance(records, list):
        raise JobError(f"{path} has no list of {key}, so it is not a COCO annotation file.")
    for number, record in enumerate(records):
        if not isinstance(record, dict):
            raise JobError(f"{path}, {key}[{number}]: expected an object.")
        own_id = f" (id {record['id']})" if "id" in record else ""
        yield f"{path}, {key}[{number}]{own_id}", record


def _object(record: dict[str, Any], where: str, categories: dict[int, str]) -> Object:
    category = _whole(record.get("category_id"), where, "category_id")
    if category not in categories:
        raise JobError(f"{where}: category_id {category} is not among the categories.")
    box = record.get("bbox")
    values = list(map(as_float, box)) if isinstance(box, list) else []
    if len(values) != 4 or not all(map(math.isfinite, values)) or min(values[2:]) < 0:
        raise JobError(f"{where}: bbox is {box!r:.80}, but expected [left, top, width, height].")
    left, top, width, height = values
    area = as_float(record.get("area"))
    is_crowd = str(record.get("iscrowd")).lower() in ("1", "1.0", "true")
    return Object(
        (left, top, width, height), category, is_crowd, area if area > 0 else width * height
    )


def _image_key(value: Any) -> str:
    """Tools write one id as 7, 7.0 and "7"."""
    return str(value).removesuffix(".0")


def _whole(value: Any, where: str, name: str) -> int:
    number = as_float(value)
    if not (number.is_integer() and 0 <= number < 2**53):
        raise JobError(f"{where}: {name} is {value!r:.80}, but expected a whole number.")
    return int(number)
