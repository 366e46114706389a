"""Checks the options and the channels, which is quick, and only then imports torch."""

from ..shared.hugging_face.arguments import read_arguments
from ..shared.hugging_face.sources import check_model
from ..shared.imports import importing_framework
from ..shared.run import Run, run_model
from .declaration import MODEL
from .files import check_channels
from .options import LlmOptions


def main(run: Run) -> None:
    options = read_arguments(run, LlmOptions)
    check_model(run, options)
    check_channels(run)
    with importing_framework():
        from .job import fine_tune
    fine_tune(run, options)


if __name__ == "__main__":
    run_model(MODEL, main)
