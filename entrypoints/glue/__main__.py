"""Checks the options and the channels, which is quick, and only then imports torch."""

from ..shared.hugging_face.arguments import read_arguments
from ..shared.hugging_face.sources import check_model
from ..shared.imports import importing_framework
from ..shared.run import Run, run_model
from .data import open_data
from .declaration import MODEL
from .options import GlueOptions


def main(run: Run) -> None:
    args = read_arguments(run, GlueOptions)
    check_model(run, args)
    data = None if run.sharded_channels else open_data(run, args)
    with importing_framework():
        from .job import train_and_evaluate
    train_and_evaluate(run, args, data)


if __name__ == "__main__":
    run_model(MODEL, main)
