"""Imports torch only once the options are checked."""

from ..shared.imports import importing_framework
from ..shared.run import Run, run_model
from .declaration import MODEL


def main(run: Run) -> None:
    with importing_framework():
        from .job import test_cluster
    test_cluster(run)


if __name__ == "__main__":
    run_model(MODEL, main)
