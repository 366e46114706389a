"""What the original job's options for its FSx file system mean here. This imports no framework."""

import os
import re
from pathlib import Path

from trainshed.contract.errors import JobError
from trainshed.contract.layout import DEFAULT_ROOT, Layout

from ..shared.run import Run
from .declaration import AlbertOptions

CHECKPOINTS = Path("checkpoints", "albert")
RECORDS = Path("albert_pretraining", "tfrecords")
NOT_DATA = ("checkpoints", "logs")


def data_root(run: Run) -> Path:
    prefix = run.options.read(AlbertOptions).fsx_prefix
    if not prefix:
        return run.channels["training"]
    path = Path(prefix)
    if path.is_relative_to(DEFAULT_ROOT):  # As under `trainshed run` without Docker.
        path = Layout.from_environment(os.environ).root / path.relative_to(DEFAULT_ROOT)
    if not path.is_dir():
        raise JobError(f"Hyperparameter 'fsx_prefix': there is no folder {path}.")
    return path


def place_outputs(run: Run) -> None:
    options = run.options.read(AlbertOptions)
    run.say_not_needed(["model-dir"], f"the model goes to {run.model_folder}")
    if options.name:
        run.tensorboard_folder /= options.name
    may_use_fsx = options.fsx_prefix and os.access(data_root(run), os.W_OK)
    if may_use_fsx and not run.checkpoint_folder.is_dir():
        name = options.name or os.environ.get("TRAINING_JOB_NAME", "run")
        run.checkpoint_folder = data_root(run) / CHECKPOINTS / name
        run.say(f"The job has no checkpoint folder, so it uses {run.checkpoint_folder}.")


def records_of_length(wanted: int, records: list[Path], root: Path) -> list[Path]:
    """The original tree has a folder for each length."""
    fitting = []
    for file in records:
        length = re.search(r"max_seq_len_(\d+)", str(file.relative_to(root)))
        if not length or int(length[1]) == wanted:
            fitting.append(file)
    if records and not fitting:
        raise JobError(f"max_seq_length is {wanted}, but there are only records like {records[0]}.")
    return fitting
