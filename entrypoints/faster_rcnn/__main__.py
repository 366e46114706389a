"""Checks the channels, which is quick, and only then imports TensorFlow."""

import os

from ..shared.imports import importing_framework
from ..shared.run import Run, run_model
from .data import open_data
from .declaration import MODEL
from .original_job import NOT_NEEDED
from .places import find_weights


def main(run: Run) -> None:
    for name, why in NOT_NEEDED.items():
        run.say_not_needed([name], why)
    weights = find_weights(run)
    train, validation = open_data(run)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Where it was tried, with AVX2, oneDNN's convolutions made a step a hundred times slower.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    with importing_framework("torch"):
        from .job import train_detector
    train_detector(run, weights, train, validation)


if __name__ == "__main__":
    run_model(MODEL, main)
