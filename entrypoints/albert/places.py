"""Where the job's data and starting point are. This imports no framework."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainshed.checkpoints.manifests import checkpoints_in
from trainshed.contract.archives import is_archive
from trainshed.contract.errors import JobError

from ..shared.channels import list_names, unpack, visible_entries, walk
from ..shared.run import Run
from ..shared.splits import names_split
from . import original_job
from .declaration import AlbertOptions

_RECORDS = re.compile(r"\.tfrec(ord)?s?(-\d+-of-\d+)?(\.gz)?$")
_TEXT = re.compile(r"\.(txt|text|tokens|raw)(\.gz)?$|^wiki_\d+(\.gz|\.bz2)?$")


@dataclass(frozen=True)
class Files:
    is_text: bool
    train: list[Path]
    validation: list[Path]
    tokenizer: Path | None


@dataclass(frozen=True)
class Start:
    """What `checkpoint_name` names."""

    folder: Path
    """A checkpoint's or a model's."""
    is_fixed: bool
    """In the job's own folder, the newest checkpoint is another after every save."""


def find_start(run: Run) -> Start | None:
    name = run.options.read(AlbertOptions).checkpoint_name
    if not name:
        return None
    root = original_job.data_root(run)
    folders = (run.checkpoint_folder, root / original_job.CHECKPOINTS, root, *run.channels.values())
    for folder in folders:
        if (folder / name).is_dir():
            is_fixed = (folder / name).resolve() != run.checkpoint_folder.resolve()
            return Start(_folder_with_weights(run, folder / name), is_fixed)
    raise JobError(
        f"Hyperparameter 'checkpoint_name': there is no folder {name} in "
        f"{', '.join(dict.fromkeys(map(str, folders)))}."
    )


def _folder_with_weights(run: Run, folder: Path) -> Path:
    """A run's folder stands for its newest whole checkpoint."""
    if any(folder.glob("*.safetensors")):
        return folder
    for checkpoint in checkpoints_in(folder):
        if not checkpoint.flaw:
            return checkpoint.folder
        run.warn(f"Not starting from {checkpoint.folder}: {checkpoint.flaw.detail}.")
    raise JobError(f"Hyperparameter 'checkpoint_name': {folder} has no model or whole checkpoint.")


def find_files(
    run: Run, root: Path, may_be_empty: bool = False, is_unpacked: bool = False
) -> Files:
    options = run.options.read(AlbertOptions)
    start = root / original_job.RECORDS
    if not start.is_dir():
        start = root
    found = list(walk(start, skipped=original_job.NOT_DATA))
    records = [file for file in found if _RECORDS.search(file.name.lower())]
    texts = [file for file in found if _TEXT.search(file.name.lower()) and not _is_about(file)]
    archives = list(filter(is_archive, found))
    if archives and not (records or texts or is_unpacked):
        return find_files(run, unpack(run, "training", archives, start), may_be_empty, True)
    used = original_job.records_of_length(options.max_seq_length, records, start) or texts

    def named(split: str) -> list[Path]:
        return [file for file in used if names_split(str(file.relative_to(start)), split)]

    validation = named("validation") or named("test")
    held_out = {*validation, *named("test")}
    train = [file for file in used if file not in held_out]
    if not train and not may_be_empty:
        state = f"has only {list_names(found, start)}" if found else "is empty"
        raise JobError(
            f"Channel 'training' ({start}) {state}.\nExpected .tfrecord or .txt files to train on, "
            "or WikiExtractor's. Those with valid, dev or test in their path are held out."
        )
    models = [file for file in {*found, *visible_entries(root)} if file.suffix == ".model"]
    if unused := sorted({*found} - {*train, *validation, *models}):
        run.say(f"Not read: {list_names(unused, start)}.")
    return Files(
        not records, train, validation, _tokenizer(options.tokenizer, root, sorted(models))
    )


def _is_about(file: Path) -> bool:
    return file.name.lower().startswith(("readme", "licen", "vocab"))


def _tokenizer(name: str | None, root: Path, models: list[Path]) -> Path | None:
    if name:
        if not (root / name).is_file():
            raise JobError(f"Hyperparameter 'tokenizer': there is no {root / name}.")
        return Path(root / name)
    if len(models) > 1:
        raise JobError(f"Channel 'training' has {list_names(models, root)}. Set tokenizer to one.")
    return models[0] if models else None
