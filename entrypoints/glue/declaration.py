"""The glue model's declaration."""

import re
from pathlib import Path

from trainshed.dispatch.declaration import (
    ChannelUse,
    Export,
    Model,
    Options,
    options_of,
    result_options_of,
)

from ..shared.exports import read_notes
from ..shared.hugging_face.arguments import check_arguments
from ..shared.hugging_face.options import MODEL_CHANNEL
from ..shared.metric_names import metric_regexes
from .options import GlueOptions
from .parallelism import Parallelism, check_parallelism
from .tasks import task_name

_CARD = rb"---\nlibrary_name: transformers\n.*\n---\n\n\w+ForSequenceClassification, fine-tuned on "
_SCORES = (
    *("loss", "accuracy", "f1", "macro_f1", "micro_f1", "matthews_correlation"),
    *("pearson", "spearmanr", "mse", "combined_score"),
)


def _check(options: Options, world_size: int) -> None:
    check_arguments(options)
    args = options.read(GlueOptions)
    check_parallelism(args.mp_parameters or Parallelism(), args, world_size)


def _is_export(folder: Path) -> bool:
    """One of version 0.1.0 is known by its card."""
    card = folder / "README.md"
    has_our_card = card.is_file() and re.match(_CARD, card.read_bytes()) is not None
    return has_our_card or read_notes(folder).get("model") == "glue"


MODEL = Model(
    name="glue",
    framework="torch",
    engine="torch",
    export=Export(_is_export, "torch"),
    telltale_keys=frozenset({"task-name"}),
    telltale_values={"task-name": task_name},
    result_options=result_options_of(GlueOptions),
    passes_on_options=True,
    check=_check,
    channels=(
        ChannelUse(
            "training",
            "train.tsv, dev.tsv and test.tsv, tables named like them, or one table.",
            False,
            True,
        ),
        ChannelUse("train", "Tables to train on.", False, True),
        ChannelUse("validation", "Tables to evaluate on.", False, True),
        ChannelUse("test", "Tables to predict.", False, True),
        MODEL_CHANNEL,
    ),
    options=options_of(GlueOptions),
    metrics=metric_regexes(
        "loss",
        "learning_rate",
        "samples_per_second",
        *(f"eval_{name}{suffix}" for suffix in ("", "_mm") for name in _SCORES),
    ),
)
