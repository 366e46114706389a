"""What a job written for transformers' Trainer means here. This imports no framework."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from trainshed.checkpoints.manifests import MANIFEST
from trainshed.contract.errors import JobError
from trainshed.dispatch.declaration import Options

from ..run import Run
from .options import Arguments

A = TypeVar("A", bound=Arguments)

NOT_NEEDED = {
    "checkpoints are resumed and deleted by themselves": (
        *(
            "resume-from-checkpoint",
            "overwrite-output-dir",
            "save-total-limit",
            "save-on-each-node",
        ),
        *("save-safetensors", "enable-jit-checkpoint", "restore-callback-states-from-checkpoint"),
    ),
    "metrics go to the log, metrics.jsonl and TensorBoard": (
        *("report-to", "disable-tqdm", "run-name", "log-level", "log-level-replica"),
        *("log-on-each-node", "skip-memory-metrics", "logging-nan-inf-filter"),
    ),
    "the job prepares its own batches": (
        *(
            "overwrite-cache",
            "remove-unused-columns",
            "dataloader-pin-memory",
            "use-fast-tokenizer",
        ),
        *("dataloader-persistent-workers", "dataloader-prefetch-factor", "eval-accumulation-steps"),
    ),
    "`train` sets up the ranks": ("local-rank", "ddp-backend", "ddp-timeout"),
    "torch's own mixed precision is used": (
        *("fp16-opt-level", "fp16-backend", "half-precision-backend"),
        *("fp16-full-eval", "bf16-full-eval"),
    ),
}
_REASONS = {name: reason for reason, names in NOT_NEEDED.items() for name in names}
_NOT_OFFERED_BY_DEFAULT = {
    "none": """accelerator-config activation-checkpointing-kwargs dataloader-multiprocessing-context
        ddp-broadcast-buffers ddp-static-graph deepspeed fsdp-config gradient-checkpointing-kwargs
        hub-model-id hub-private-repo hub-revision hub-token label-names liger-kernel-config
        neftune-noise-alpha optim-args optim-target-modules parallelism-config
        torch-compile-backend torch-compile-mode torch-empty-cache-steps trackio-bucket-id
        trackio-space-id trackio-static-space-id""",
    "false": """auto-find-batch-size batch-eval-metrics do-predict eval-use-gather-object
        hub-always-push ignore-data-skip prediction-loss-only push-to-hub save-only-model
        use-cache use-liger-kernel""",
    "true": "average-tokens-across-devices dataloader-in-order eval-do-concat-batches",
    "": "debug include-for-metrics",
    "no": "include-num-input-tokens-seen",
    "huggingface": "project",
    "every_save": "hub-strategy",
    "length": "length-column-name",
}
NOT_OFFERED = {
    name: default for default, names in _NOT_OFFERED_BY_DEFAULT.items() for name in names.split()
}
"""Trainer's other arguments, each with its default. A test holds this to transformers' own."""


def check_arguments(options: Options, _world_size: int = 1) -> None:
    """A declaration's `check`, or a part of it."""
    for name, text in options.passed_on.items():
        if name in _REASONS:
            continue
        if name not in NOT_OFFERED:
            raise options.unknown(name, [*_REASONS, *NOT_OFFERED])
        default = NOT_OFFERED[name]
        unset = "false" if default in ("none", "false", "") else ""
        if text.lower() not in (default, unset):
            raise options.refusal(
                name,
                f" is one of transformers' that the {options.model} model does not offer. Leave "
                "it out, or use Trainer in a script of your own.",
            )
    args = _in_todays_names(options, Arguments)
    if args.load_best_model_at_end and args.eval_strategy == "no":
        raise options.refusal("eval-strategy", " is 'no', but the best model needs evaluations.")
    if args.bf16 and args.fp16:
        raise options.refusal("fp16", " and 'bf16' cannot both be on.")
    if args.fsdp and args.optim == "adafactor":
        raise options.refusal("fsdp", " cannot be used, since Adafactor needs whole weights.")


def read_arguments(run: Run, kind: type[A]) -> A:
    """They have passed `check_arguments`."""
    for name, text in run.options.passed_on.items():
        if name == "resume-from-checkpoint" and text:
            _refuse_other_checkpoint(run, run.options.spelling[name], Path(text))
        if name in _REASONS:
            run.say_not_needed([name], _REASONS[name])
    return _in_todays_names(run.options, kind)


def _in_todays_names(options: Options, kind: type[A]) -> A:
    """Folds the older options into the newer, and settles those that follow from others."""
    args, given = options.read(kind), options.spelling
    new: dict[str, Any] = {}
    if args.adafactor:
        new["optim"] = "adafactor"
    if args.group_by_length is not None and "train-sampling-strategy" not in given:
        new["train_sampling_strategy"] = "group_by_length" if args.group_by_length else "random"
    # use_auth_token=true meant the stored token, which the Hub's client now sends by itself.
    if str(args.token).lower() in ("true", "false"):
        new["token"] = None
    stops_early = args.early_stopping_patience or args.early_stopping_threshold is not None
    if stops_early:
        new["early_stopping_patience"] = args.early_stopping_patience or 1
        new["load_best_model_at_end"] = True
    if args.eval_strategy == "no":
        is_open = "eval-strategy" not in given
        if args.evaluate_during_training or (is_open and args.eval_steps):
            new["eval_strategy"] = "steps"
        elif is_open and (stops_early or args.load_best_model_at_end):
            new["eval_strategy"] = "epoch"
    metric = new["metric_for_best_model"] = args.metric_for_best_model.removeprefix("eval_")
    if args.greater_is_better is None:
        new["greater_is_better"] = not metric.endswith(("loss", "mse"))
    return replace(args, **new)


def require_metric(args: Arguments, names: tuple[str, ...]) -> None:
    if args.metric_for_best_model not in ("loss", *names):
        raise JobError(
            f"Hyperparameter 'metric_for_best_model': this task has no "
            f"{args.metric_for_best_model!r}. It has loss, {', '.join(names)}."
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
