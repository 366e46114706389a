"""The checked images and boxes. One rank of each host reads the annotations for all of them."""

import hashlib
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainshed.contract.errors import JobError

from ..shared.run import Run
from .annotations import Entry, read_annotations
from .declaration import DetectorOptions
from .images import AS_STORED, fingerprint, read_header, turned
from .places import find_annotations, find_images, locate

MAX_CATEGORIES = 5000
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 5000
_HEADER_READERS = 32
"""Under FastFile, each header is a request to S3."""
_OVERHANG = 1.02
"""A box that is drawn by hand may end a little past the edge."""


class Example(NamedTuple):
    path: Path
    size: tuple[int, int]
    """Width and height."""
    boxes: Any
    """Left, top, width and height, as the annotations have them."""
    categories: Any
    is_crowd: Any
    areas: Any
    fingerprint: bytes = b""
    orientation: int = AS_STORED
    """The EXIF orientation to apply."""
    is_stated_upright: bool = False
    """Whether the annotations have a size that only the turned photo has."""

    def as_stored(self) -> "Example":
        if self.is_stated_upright:
            return self
        return self._replace(size=turned(self.size, self.orientation), orientation=AS_STORED)

    def boxes_fit(self) -> bool:
        ends = self.boxes[:, :2] + self.boxes[:, 2:]
        return bool((ends <= np.multiply(self.size, _OVERHANG)).all())

    def corners(self) -> Any:
        """Left, top, right and bottom, inside the image."""
        corners = np.concatenate([self.boxes[:, :2], self.boxes[:, :2] + self.boxes[:, 2:]], 1)
        return np.clip(corners, 0, self.size * 2).astype(np.float32)

    def has_extent(self) -> Any:
        corners = self.corners()
        return (corners[:, 2:] - corners[:, :2]).min(1) >= 1


@dataclass(frozen=True)
class Data:
    categories: dict[int, str]
    """Names by id, in the order of the classes."""
    examples: list[Example]

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.categories).encode())
        for each in self.examples:
            digest.update(each.fingerprint)
            digest.update(bytes([each.orientation]))
            for column in (each.boxes, each.categories, each.is_crowd):
                digest.update(column.tobytes())
        return digest.hexdigest()


def open_data(run: Run) -> tuple[Data, Data]:
    """To train on, and to evaluate on."""

    def prepare(folder: Path) -> None:
        (folder / "data.pickle").write_bytes(pickle.dumps(_read_splits(run)))

    folder = run.once_per_host("coco-index", prepare)
    splits: tuple[Data, Data] = pickle.loads((folder / "data.pickle").read_bytes())
    return splits


def _read_splits(run: Run) -> tuple[Data, Data]:
    options = run.options.read(DetectorOptions)
    root, train_file, validation_file = find_annotations(run)
    train = _read(run, root, train_file, "train", options.train_images)
    if len(train.categories) > MAX_CATEGORIES:
        raise JobError(f"{train_file} has more than {MAX_CATEGORIES:,} categories.")
    if validation_file:
        validation = _read(run, root, validation_file, "validation", options.validation_images)
        train, validation = _oriented(run, options.exif_orientation, [train, validation])
        if validation_file != train_file and not options.validation_images:
            _require_own_images(train, validation, validation_file)
        for key, name in validation.categories.items():
            if train.categories.get(key) != name:
                there = repr(train.categories[key]) if key in train.categories else "not"
                raise JobError(
                    f"Category {key} is {name!r} in {validation_file}, but {there} in {train_file}."
                )
    else:
        (train,) = _oriented(run, options.exif_orientation, [train])
        train, validation = _hold_out(run, train)
    if not any((each.has_extent() & ~each.is_crowd).any() for each in train.examples):
        raise JobError(f"{train_file} leaves no object to train on.")
    if all(each.is_crowd.all() for each in validation.examples):
        raise JobError(f"{validation_file or train_file} leaves no object to evaluate on.")
    return train, replace(validation, categories=train.categories)


def _hold_out(run: Run, data: Data) -> tuple[Data, Data]:
    """Not the last ones, since a file is often in the order of its categories."""
    count = max(1, min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(data.examples))))
    chosen = set(np.random.default_rng(0).permutation(len(data.examples))[:count].tolist())
    kept = [each for index, each in enumerate(data.examples) if index not in chosen]
    held_out = [data.examples[index] for index in sorted(chosen)]
    run.say(f"There are no validation annotations, so {count:,} of the images are held out.")
    return replace(data, examples=kept), replace(data, examples=held_out)


def _require_own_images(train: Data, validation: Data, file: Path) -> None:
    """Where one split's folder is missing, the other's may have files of the same names."""
    boxes = {each.path: each.boxes for each in train.examples}
    for each in validation.examples:
        if sorted(boxes.get(each.path, each.boxes).tolist()) != sorted(each.boxes.tolist()):
            raise JobError(
                f"{file.name} and the training annotations have different boxes for {each.path}, "
                "so one of them means another image.\nIf each has a folder of its own, or they do "
                "share this one, set train_images and validation_images."
            )


def _oriented(run: Run, choice: str, splits: list[Data]) -> list[Data]:
    """One choice for all: an upside-down or square photo has no evidence of its own."""
    photos = [each for data in splits for each in data.examples if each.orientation != AS_STORED]
    if not photos:
        return splits
    why = f"exif_orientation is {choice}"
    if choice == "auto":
        fits = [(each.boxes_fit(), each.as_stored().boxes_fit()) for each in photos]
        for_upright = fits.count((True, False)) + sum(each.is_stated_upright for each in photos)
        for_stored = fits.count((False, True))
        choice = "stored" if for_stored > for_upright else "upright"
        why = f"the annotations of {for_upright:,} fit only upright, and {for_stored:,} only stored"
    if choice == "stored":
        splits = [replace(d, examples=[each.as_stored() for each in d.examples]) for d in splits]
    count = sum(each.orientation != AS_STORED for data in splits for each in data.examples)
    run.say(f"{count:,} of the {len(photos):,} photos with an EXIF rotation are turned: {why}.")
    return splits


def _read(run: Run, root: Path, file: Path, split: str, images: str | None) -> Data:
    annotations = read_annotations(file)
    names = [entry.file_name for entry in annotations.images]
    folder = find_images(root, file, names, split, images)

    def check(entry: Entry) -> Example:
        path = locate(folder, entry.file_name)
        if path is None:
            raise JobError(f"{file} lists the image {entry.file_name}, which is not in {folder}.")
        columns = list(zip(*entry.objects, strict=True)) or [()] * 4
        kinds = (np.float64, np.int64, np.bool_, np.float64)
        boxes, classes, crowds, areas = map(np.array, columns, kinds)
        size, orientation = read_header(path, entry.size, file)
        is_stated_upright = entry.size not in (None, turned(size, orientation))
        objects = boxes.reshape(-1, 4), classes, crowds, areas
        return Example(path, size, *objects, fingerprint(path), orientation, is_stated_upright)

    with ThreadPoolExecutor(_HEADER_READERS) as readers:
        examples = list(readers.map(check, annotations.images))
    run.say(
        f"{file.relative_to(root)} has {len(examples):,} images in {folder}, "
        f"{sum(not len(each.boxes) for each in examples):,} of them empty, and "
        f"{sum(len(each.boxes) for each in examples):,} boxes. Of those, "
        f"{sum(each.is_crowd.sum() for each in examples):,} are crowds and "
        f"{sum((~each.has_extent()).sum() for each in examples):,} are thinner than a pixel, "
        "which are no targets."
    )
    return Data(annotations.categories, examples)
