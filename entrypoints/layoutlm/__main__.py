"""Checks the options, the channels and the manifests, and only then imports torch."""

from ..shared.hugging_face.sources import check_model
from ..shared.imports import importing_framework
from ..shared.run import Run, run_model
from .declaration import MODEL
from .inputs import Documents, Texts
from .settings import settle_arguments


def main(run: Run) -> None:
    args = settle_arguments(run)
    check_model(run, args)
    inputs = Texts(run, args) if args.task_name == "seq2seq" else Documents(run, args)
    with importing_framework():
        from .job import train_and_evaluate
    train_and_evaluate(run, args, inputs)


if __name__ == "__main__":
    run_model(MODEL, main)
