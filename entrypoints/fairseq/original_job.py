"""What a job written for the fairseq of 2018 means today: its flags' names and its defaults."""

from argparse import Namespace
from collections.abc import Mapping

from trainshed.contract.errors import JobError

LEARNING_RATE_FLOOR = 1e-5
DEFAULT_MAX_TOKENS = "6000"

RENAMED = {"sampling-temperature": "temperature", "min-lr": "stop-min-lr"}
"""Applied only where the parser lacks the old name: the cosine schedule has a min-lr of its own."""

NOT_APPLICABLE = {
    **dict.fromkeys(
        ("momentum", "weight-decay", "lr-shrink", "force-anneal"),
        "this optimizer or schedule has no use for it",
    ),
    **dict.fromkeys(("output-word-probs", "output-word-stats"), "it is for language models"),
    "raw-text": "the data's format is detected",
}
"""2018's parser took these in every job. Today's takes them only where they apply, if at all."""


def with_defaults(flags: Mapping[str, str]) -> dict[str, str]:
    defaults = {}
    if not {"max-tokens", "batch-size", "max-sentences"} & flags.keys():
        defaults["max-tokens"] = DEFAULT_MAX_TOKENS
    if is_from_2018(flags):
        has_schedule = "force-anneal" in flags or "," in flags.get("lr", "")
        defaults["optimizer"] = "nag"
        defaults["clip-norm"] = "25"
        defaults["lr-scheduler"] = "fixed" if has_schedule else "reduce_lr_on_plateau"
    return defaults | dict(flags)


def is_from_2018(flags: Mapping[str, str]) -> bool:
    """Today's fairseq has no default optimizer, so a job without one was not written for it."""
    return "optimizer" not in flags


def settle_floor(args: Namespace, flags: Mapping[str, str], was_given: bool) -> None:
    """2018's jobs end when the rate sinks to the floor. A modern job with its own end does not."""
    if was_given:
        if args.stop_min_lr >= max(args.lr):
            raise JobError(
                f"Hyperparameter 'min-lr' ({args.stop_min_lr:g}) must be below 'lr' "
                f"({max(args.lr):g}): training ends when the rate sinks to it."
            )
        return
    has_end = args.max_epoch or args.max_update or args.stop_time_hours or args.patience > 0
    is_old = is_from_2018(flags) or args.arch.startswith("fconv")
    if (is_old or not has_end) and max(args.lr) > LEARNING_RATE_FLOOR:
        args.stop_min_lr = LEARNING_RATE_FLOOR
