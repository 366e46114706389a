"""A run's training arguments, with the older spellings folded into the newer."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

from trainshed.checkpoints.manifests import MANIFEST
from trainshed.contract.errors import JobError

from ..run import Run
from .options import NOT_NEEDED

Arguments = SimpleNamespace
"""Each declared option, with underscores in its name."""


def read_arguments(run: Run) -> Arguments:
    args = Arguments(**{name.replace("-", "_"): value for name, value in run.options.own.items()})
    given = run.options.spelling
    if args.adafactor:
        args.optim = "adafactor"
    if args.group_by_length is not None and "train-sampling-strategy" not in given:
        args.train_sampling_strategy = "group_by_length" if args.group_by_length else "random"
    if args.evaluate_during_training and args.eval_strategy == "no":
        args.eval_strategy = "steps"
    if args.early_stopping_patience or args.early_stopping_threshold is not None:
        args.early_stopping_patience = args.early_stopping_patience or 1
        args.load_best_model_at_end = True
    if args.eval_strategy == "no" and not any(
        "strategy" in name and "eval" in name for name in given
    ):
        args.eval_strategy = (
            "steps" if args.eval_steps else "epoch" if args.load_best_model_at_end else "no"
        )
    if args.load_best_model_at_end and args.eval_strategy == "no":
        raise JobError("Keeping the best model needs evaluations, but eval_strategy is 'no'.")
    if args.bf16 and args.fp16:
        raise JobError("Hyperparameters 'bf16' and 'fp16' cannot both be on.")
    if args.fsdp and args.optim == "adafactor":
        raise JobError("Adafactor needs whole weights, so it cannot be used with 'fsdp'.")
    args.metric_for_best_model = args.metric_for_best_model.removeprefix("eval_")
    if args.greater_is_better is None:
        args.greater_is_better = not args.metric_for_best_model.endswith(("loss", "mse"))
    _judge_the_rest(run)
    return args


def require_metric(args: Arguments, names: tuple[str, ...]) -> None:
    if args.metric_for_best_model not in ("loss", *names):
        raise JobError(
            f"Hyperparameter 'metric_for_best_model': this task has no "
            f"{args.metric_for_best_model!r}. It has loss, {', '.join(names)}."
        )


def _judge_the_rest(run: Run) -> None:
    reasons = {name: reason for reason, names in NOT_NEEDED.items() for name in names}
    for name, text in run.options.passed_on.items():
        key = run.options.spelling[name]
        if name == "resume-from-checkpoint" and text:
            _refuse_other_checkpoint(run, key, Path(text))
        if name in reasons:
            run.say_not_needed([name], reasons[name])
            continue
        from transformers import TrainingArguments

        theirs = {
            f.name.replace("_", "-"): f.default for f in dataclasses.fields(TrainingArguments)
        }
        if name not in theirs:
            raise run.model.unknown_option(key, reasons)
        if text.lower() not in (str(theirs[name]).lower(), "" if theirs[name] else "false"):
            raise JobError(
                f"Hyperparameter {key!r} is one of transformers' that the {run.model.name} model "
                "does not offer. Leave it out, or use Trainer in a script of your own."
            )


def _refuse_other_checkpoint(run: Run, key: str, path: Path) -> None:
    """To pass over it would be to train from the beginning."""
    for folder in (path, *(channel / path for channel in run.channels.values())):
        if (folder / "trainer_state.json").exists() or any(folder.glob("*/trainer_state.json")):
            raise JobError(
                f"Hyperparameter {key!r}: {folder} is of transformers' Trainer, whose checkpoints "
                f"the {run.model.name} model cannot resume.\nTo start from the weights of one, "
                "give it as model_name_or_path."
            )
        is_elsewhere = not folder.resolve().is_relative_to(run.checkpoint_folder.resolve())
        if is_elsewhere and ((folder / MANIFEST).exists() or any(folder.glob(f"*/{MANIFEST}"))):
            raise JobError(
                f"Hyperparameter {key!r}: {folder} is not in the job's checkpoint folder.\n"
                "To resume from there, make it the job's checkpoint location."
            )
