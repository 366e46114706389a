"""Where the job's data, checkpoints and starting point are. This imports no framework."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from trainshed.checkpoints.manifests import checkpoints_in
from trainshed.contract.archives import is_archive
from trainshed.contract.errors import JobError
from trainshed.contract.layout import DEFAULT_ROOT, Layout

from ..shared.channels import list_names, unpack, visible_entries, walk
from ..shared.run import Run
from ..shared.splits import names_split

_RECORDS = re.compile(r"\.tfrec(ord)?s?(-\d+-of-\d+)?(\.gz)?$")
_TEXT = re.compile(r"\.(txt|text|tokens|raw)(\.gz)?$|^wiki_\d+(\.gz|\.bz2)?$")
_NOT_DATA = ("checkpoints", "logs")
_ORIGINAL_TREE = Path("albert_pretraining", "tfrecords")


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


def data_root(run: Run) -> Path:
    prefix = run.options.own["fsx-prefix"]
    if not prefix:
        return run.channels["training"]
    path = Path(prefix)
    if path.is_relative_to(DEFAULT_ROOT):  # As under `trainshed run` without Docker.
        path = Layout.from_environment(os.environ).root / path.relative_to(DEFAULT_ROOT)
    if not path.is_dir():
        raise JobError(f"Hyperparameter 'fsx_prefix': there is no folder {path}.")
    return path


def place_outputs(run: Run) -> None:
    own = run.options.own
    run.say_not_needed(["model-dir"], f"the model goes to {run.model_folder}")
    if own["name"]:
        run.tensorboard_folder /= own["name"]
    if (
        own["fsx-prefix"]
        and not run.checkpoint_folder.is_dir()
        and os.access(data_root(run), os.W_OK)
    ):
        name = own["name"] or os.environ.get("TRAINING_JOB_NAME", "run")
        run.checkpoint_folder = data_root(run) / "checkpoints" / "albert" / name
        run.say(f"The job has no checkpoint folder, so it uses {run.checkpoint_folder}.")


def find_start(run: Run) -> Start | None:
    if not (name := run.options.own["checkpoint-name"]):
        return None
    on_fsx = data_root(run) / "checkpoints" / "albert"
    folders = (run.checkpoint_folder, on_fsx, data_root(run), *run.channels.values())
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
    start = root / _ORIGINAL_TREE if (root / _ORIGINAL_TREE).is_dir() else root
    found = list(walk(start, skipped=_NOT_DATA))
    records = [file for file in found if _RECORDS.search(file.name.lower())]
    texts = [file for file in found if _TEXT.search(file.name.lower()) and not _is_about(file)]
    archives = list(filter(is_archive, found))
    if archives and not (records or texts or is_unpacked):
        return find_files(run, unpack(run, "training", archives, start), may_be_empty, True)
    used = _of_this_length(run, records, start) or texts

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
    return Files(not records, train, validation, _tokenizer(run, root, sorted(models)))


def _is_about(file: Path) -> bool:
    return file.name.lower().startswith(("readme", "licen", "vocab"))


def _of_this_length(run: Run, records: list[Path], root: Path) -> list[Path]:
    """The original tree has a folder for each length."""
    wanted = run.options.own["max-seq-length"]
    lengths = {
        file: re.search(r"max_seq_len_(\d+)", str(file.relative_to(root))) for file in records
    }
    fitting = [file for file, length in lengths.items() if not length or int(length[1]) == wanted]
    if records and not fitting:
        raise JobError(f"max_seq_length is {wanted}, but there are only records like {records[0]}.")
    return fitting


def _tokenizer(run: Run, root: Path, models: list[Path]) -> Path | None:
    if name := run.options.own["tokenizer"]:
        if not (root / name).is_file():
            raise JobError(f"Hyperparameter 'tokenizer': there is no {root / name}.")
        return Path(root / name)
    if len(models) > 1:
        raise JobError(f"Channel 'training' has {list_names(models, root)}. Set tokenizer to one.")
    return models[0] if models else None
