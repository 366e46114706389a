"""The llm model's declaration."""

from collections.abc import Mapping
from pathlib import Path

from trainshed.dispatch.declaration import (
    ChannelUse,
    MemoryEstimate,
    Model,
    Options,
    options_of,
    result_options_of,
)

from ..shared.hugging_face.arguments import check_arguments
from ..shared.hugging_face.options import MODEL_CHANNEL
from ..shared.metric_names import metric_regexes
from .options import LlmOptions

_OF_LORA = (
    *("lora-r", "lora-alpha", "lora-dropout", "lora-target-modules", "lora-modules-to-save"),
    *("use-rslora", "load-in-4bit", "merge-weights"),
)
_OF_4_BITS = ("bnb-4bit-quant-type", "use-bnb-nested-quant")
_REWARDS = ("reward_accuracy", "reward_margin")


def _check(given: Options, world_size: int) -> None:
    check_arguments(given)
    options = given.read(LlmOptions)
    defaults = {each.name: each.default for each in MODEL.options}
    changed = [name for name in defaults if given.own[name] != defaults[name]]
    for name in changed:
        if name in _OF_LORA and not options.use_peft:
            raise given.refusal(name, " needs use_peft.")
        if name in _OF_4_BITS and not options.load_in_4bit:
            raise given.refusal(name, " needs load_in_4bit.")
        if name in ("label-smoothing-factor", "ignore-mismatched-sizes"):
            raise given.refusal(name, " is not offered by the llm model.")
    if options.load_in_4bit and options.fsdp and world_size > 1:
        raise given.refusal("fsdp", " cannot shard 4-bit weights. Leave it out, or load_in_4bit.")


def _estimate_memory(
    given: Options, world_size: int, channels: Mapping[str, Path]
) -> MemoryEstimate | None:
    from .memory import estimate_ahead  # Every job of every model imports this declaration.

    return estimate_ahead(given, world_size, channels)


MODEL: Model = Model(
    name="llm",
    framework="torch",
    engine="torch",
    telltale_keys=frozenset({"use-peft"}),
    channels=(
        ChannelUse("training", "Examples, as JSON Lines, JSON, CSV or Parquet.", False, True),
        ChannelUse("train", "Another name for training.", False, True),
        ChannelUse("validation", "Examples to evaluate on.", False, True),
        MODEL_CHANNEL,
    ),
    options=options_of(LlmOptions),
    result_options=result_options_of(LlmOptions),
    passes_on_options=True,
    check=_check,
    estimate_memory=_estimate_memory,
    metrics=metric_regexes(
        *("loss", "grad_norm", "learning_rate", "tokens_per_second", *_REWARDS),
        *(f"eval_{name}" for name in ("loss", "perplexity", *_REWARDS)),
    ),
)
