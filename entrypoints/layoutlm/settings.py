"""Settles the options that depend on the channels and on the machine. It imports no framework."""

import os
from dataclasses import replace
from pathlib import Path

from trainshed.contract.errors import JobError, bad_value

from ..shared.hugging_face.arguments import read_arguments
from ..shared.run import Run
from .options import LayoutOptions

_SPARE_CORES = 2
_MOST_LOADERS = 8
_OF_PAGES = ("textract-prefix", "images-prefix", "dataproc-num-workers", "dataproc-batch-size")
_OF_MLM = ("mlm-probability", "tiam-probability", "tim-probability")
_UNUSED = {
    "ner": ("max-target-length", *_OF_MLM),
    "mlm": ("max-target-length", "num-labels", "annotation-attr"),
    "seq2seq": ("num-labels", *_OF_PAGES, *_OF_MLM),
}


def settle_arguments(run: Run) -> LayoutOptions:
    args = _settle_phases(run, read_arguments(run, LayoutOptions))
    loaders, readers = worker_counts(run.cpus, int(os.environ["LOCAL_WORLD_SIZE"]))
    if args.dataloader_num_workers is None:
        args = replace(args, dataloader_num_workers=loaders)
    if args.dataproc_num_workers is None:
        args = replace(args, dataproc_num_workers=readers)
    run.say_not_needed(_UNUSED[args.task_name], f"the task is {args.task_name}")
    if args.model_dir:
        args = replace(args, model_dir=_folder_for_copy(run, args.model_dir))
    return args


def worker_counts(cpus: int, ranks: int) -> tuple[int, int]:
    """Every rank has its own loaders, but one rank reads the pages while its neighbours wait."""
    return min(_MOST_LOADERS, max(0, cpus // ranks - _SPARE_CORES)), max(1, cpus - _SPARE_CORES)


def _settle_phases(run: Run, args: LayoutOptions) -> LayoutOptions:
    given, channels = run.options.spelling, run.channels
    if args.task_name != "seq2seq" and "textract" not in channels:
        raise JobError(
            f"The {args.task_name} task needs Textract's responses in a channel 'textract'."
        )
    if args.task_name == "ner" and args.do_train and "train" not in channels:
        raise JobError("The ner task needs Ground Truth manifests in a channel 'train'.")
    makes_dates = args.task_name == "seq2seq" and "train" not in channels
    can_evaluate = "validation" in channels or makes_dates
    if args.do_eval and not can_evaluate:
        raise JobError("do_eval needs a channel 'validation'.")
    if args.do_eval is None:
        args = replace(args, do_eval=can_evaluate)
    if not (args.do_train or args.do_eval):
        raise JobError("There is nothing to do: do_train is off, and nothing is to be evaluated.")
    if "eval-strategy" not in given and (args.eval_steps or args.evaluate_during_training):
        args = replace(args, eval_strategy="steps")
    if "save-strategy" not in given and "save-steps" in given:
        args = replace(args, save_strategy="steps")
    if not args.do_eval:
        reason = "do_eval is off" if can_evaluate else "there is no channel 'validation'"
        if args.load_best_model_at_end:
            raise JobError(
                f"Early stopping and keeping the best model need evaluations, but {reason}."
            )
        run.say_not_needed(("eval-strategy", "eval-steps", "eval-on-start"), reason)
        args = replace(args, eval_strategy="no", eval_on_start=False)
    return args


def _folder_for_copy(run: Run, name: str) -> str | None:
    """SageMaker keeps only its own model folder, so the model always goes there too."""
    folder = Path(name)
    if not folder.is_absolute():
        raise bad_value(run.options.spelling["model-dir"], name, "a folder's absolute path")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"model_dir: {folder} cannot be made: {error.strerror}.") from None
    if folder.resolve().is_relative_to(run.model_folder.resolve()):
        run.model_folder = folder
        return None
    return name
