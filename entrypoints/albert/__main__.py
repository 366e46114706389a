"""Checks the channel, which is quick, and only then imports TensorFlow."""

import os

from ..shared.imports import importing_framework
from ..shared.run import Run, run_model
from .declaration import MODEL
from .original_job import data_root, place_outputs
from .places import find_files


def main(run: Run) -> None:
    place_outputs(run)
    files = find_files(run, data_root(run), may_be_empty=bool(run.sharded_channels))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with importing_framework("torch"):
        from .job import pretrain
    pretrain(run, files)


if __name__ == "__main__":
    run_model(MODEL, main)
