"""Checks the channels, which is quick, and only then imports torch and fairseq."""

import logging
import sys
import warnings

from ..shared.imports import importing_framework
from ..shared.run import Run, run_model
from .corpus import check_channels
from .declaration import MODEL


def main(run: Run) -> None:
    check_channels(run)
    _set_up_logging(run)
    with importing_framework():
        from .job import train_and_evaluate
    train_and_evaluate(run)


def _set_up_logging(run: Run) -> None:
    level = logging.INFO if run.is_main else logging.ERROR
    logging.basicConfig(format="%(name)s: %(message)s", level=level, stream=sys.stdout)
    for chatty in ("fairseq.data.data_utils", "fairseq.data.iterators"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    # fairseq is older than its libraries, and a job's owner can do nothing about that.
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", category=UserWarning, module=r"(fairseq|hydra|torch)\.")
    warnings.filterwarnings("ignore", message=r"(?s).*hydra\.cc")


if __name__ == "__main__":
    run_model(MODEL, main)
