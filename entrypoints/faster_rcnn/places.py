"""Where the annotations, the images and the backbone's weights are. This imports no framework."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from trainshed.contract.archives import is_archive
from trainshed.contract.errors import JobError

from ..shared.channels import MAX_DEPTH, Search, list_names, only_one, unpack, walk
from ..shared.run import Run
from ..shared.splits import SPLIT_WORDS, names_split
from .declaration import DetectorOptions

KERAS_SUFFIXES = (".h5", ".hdf5")
_JSON = re.compile(r"\.json(\.gz)?$", re.IGNORECASE)
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "stuff", "panoptic")
_COCOS_OWN_WORDS = {"train": ("trainval",), "validation": ("minival",)}
_SAMPLED_NAMES = 20
_WEIGHTS = Search(
    "weights",
    lambda file: file.name == "config.json" or file.suffix.lower() in KERAS_SUFFIXES,
    "Keras's ResNet-50 .h5 file, or a Hugging Face ResNet's config.json and model.safetensors",
)


def find_weights(run: Run) -> Path | None:
    """A Hugging Face folder or a Keras file."""
    if "weights" not in run.channels:
        return None
    folder = _WEIGHTS.open(run)
    if (folder / "config.json").exists():
        return folder
    return only_one(list(filter(_WEIGHTS.wanted, walk(folder, 0))), folder, "weights files")


def find_annotations(run: Run) -> tuple[Path, Path, Path | None]:
    """The data's root, the training file, and the validation file if there is one."""
    root, files = _unpacked(run)
    found = [
        file
        for file in files
        if _JSON.search(file.name) and not file.name.lower().startswith(_OTHER_TASKS)
    ]

    def named(split: str) -> list[Path]:
        return [file for file in found if _split_of(file.relative_to(root)) == split]

    def choose(split: str, name: str | None, candidates: list[Path]) -> Path | None:
        option = f"{split}_annotations"
        if name:
            parts = Path(name).parts
            candidates = [file for file in files if file.parts[-len(parts) :] == parts]
            if not candidates:
                there = list_names(found, root) or "no JSON file"
                raise JobError(
                    f"Hyperparameter {option!r}: channel 'coco' has no {name}, but {there}."
                )
        if len(candidates) > 1:
            raise JobError(
                f"Channel 'coco' has {list_names(candidates, root)}. Set {option} to one."
            )
        return candidates[0] if candidates else None

    options = run.options.read(DetectorOptions)
    train = choose("train", options.train_annotations, named("train") or named(""))
    if not train:
        state = f"has only {list_names(found or files, root)}" if files else "is empty"
        raise JobError(
            f"Channel 'coco' ({run.channels['coco']}) {state}.\nExpected COCO annotations to train "
            "on, such as annotations/instances_train2017.json."
        )
    validation = choose(
        "validation", options.validation_annotations, named("validation") or named("test")
    )
    if unused := [file for file in found if file not in (train, validation)]:
        run.say(f"Not read: {list_names(unused, root)}.")
    return root, train, validation


def find_images(
    root: Path, annotations: Path, names: Sequence[str], split: str, given: str | None
) -> Path:
    """The folder of an annotation file's images. Other folders may have the same file names."""
    if given:
        folder = root / given
        if not folder.is_dir():
            raise JobError(f"Hyperparameter '{split}_images': there is no folder {folder}.")
        return folder
    stem = _JSON.sub("", annotations.name).removeprefix("instances_")
    near = [folder for folder in annotations.parents[:3] if folder.is_relative_to(root)]
    below = (stem, f"images/{stem}", "", "images", "data")
    usual = [folder / name for folder in near for name in below]
    sample = names[:: max(1, len(names) // _SAMPLED_NAMES)]
    own_split = _split_of(annotations.relative_to(root))

    def merit(folder: Path, found: list[Path]) -> tuple[int, ...]:
        place = found[0].parent.relative_to(root)
        return (
            any(file.parent != folder for file in found),  # The names' own folders are there.
            _split_of(place) == own_split,
            _split_of(place) in ("", own_split or split),
            len(found),
            stem in place.parts,
            -usual.index(folder) if folder in usual else -len(usual),
            sum(folder.is_relative_to(each) for each in near),
        )

    merits, images = {}, {}
    for folder in dict.fromkeys([*usual, *_folders_with_files(root)]):
        if found := list(filter(None, (locate(folder, name) for name in sample))):
            merits[folder], images[folder] = merit(folder, found), found[0].resolve()
    if not merits:
        raise JobError(f"{annotations} lists the image {names[0]}, which is not in {root}.")
    highest = max(merits.values())
    # Links to one folder are no tie.
    best = list({images[each]: each for each in merits if merits[each] == highest}.values())
    if len(best) > 1:
        raise JobError(
            f"The images of {annotations.relative_to(root)} could be those in any of "
            f"{list_names(best, root)}. Set {split}_images to one."
        )
    return best[0]


def _folders_with_files(root: Path) -> list[Path]:
    """Those that have them deeper down too."""
    direct = {file.parent for file in walk(root, MAX_DEPTH)}
    above = {folder for each in direct for folder in each.parents if folder.is_relative_to(root)}
    return sorted(direct | above)


def locate(folder: Path, name: str) -> Path | None:
    """Exported files often keep the folders of the computer that they were made on."""
    path = Path(name.replace("\\", "/"))
    stays_inside = not path.is_absolute() and ".." not in path.parts
    places = [folder / path, folder / path.name] if stays_inside else [folder / path.name]
    return next((place for place in places if os.path.isfile(place)), None)


def _split_of(path: Path) -> str:
    """The file's name says more than its folder's."""
    for part in reversed(path.parts):
        for split in SPLIT_WORDS:
            if names_split(part, split, *_COCOS_OWN_WORDS.get(split, ())):
                return split
    return ""


def _unpacked(run: Run) -> tuple[Path, list[Path]]:
    root = run.channels["coco"]
    files = list(walk(root, MAX_DEPTH))
    archives = list(filter(is_archive, files))
    if any(_JSON.search(file.name) for file in files) or not archives:
        return root, files
    root = unpack(run, "coco", archives, root)
    return root, list(walk(root, MAX_DEPTH))
