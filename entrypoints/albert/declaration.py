"""The albert model's declaration."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainshed.contract.values import boolean, number, one_of, whole_number
from trainshed.dispatch.declaration import (
    ChannelUse,
    Export,
    Model,
    Options,
    option,
    options_of,
    result_options_of,
)

from ..shared.common_options import HOROVOD_METRICS, HorovodOptions
from ..shared.exports import read_config
from ..shared.metric_names import metric_regexes

_COUNT = whole_number(1)
_FIGURES = ("loss", "mlm_loss", "sop_loss", "mlm_accuracy", "sop_accuracy")


def _run_name(text: str) -> str:
    if not re.fullmatch(r"(\w[\w.-]{0,99})?", text):
        raise ValueError("up to 100 letters, digits, dots, hyphens and underscores")
    return text


@dataclass(frozen=True)
class AlbertOptions(HorovodOptions):
    model_size: str = option(
        one_of("tiny", "base", "large"), "base", "Or `large`, or `tiny` for a laptop."
    )
    load_from: str = option(
        one_of("scratch", "huggingface", "huggingfacepreds", "checkpoint"),
        "scratch",
        "`huggingface` takes the published encoder, and `huggingfacepreds` its heads too.",
        shapes_result=True,
    )
    checkpoint_name: str | None = option(
        str,
        None,
        "A checkpoint whose weights to start from, at step 0.",
        older_names=("checkpoint-path",),
    )
    batch_size: int = option(_COUNT, 32, "For each rank, in each accumulated batch.")
    gradient_accumulation_steps: int = option(_COUNT, 2, "Batches to a step.")
    max_seq_length: int = option(
        whole_number(8, 512), 512, "The examples' length, in tokens.", shapes_result=True
    )
    max_predictions_per_seq: int = option(
        _COUNT, 20, "The most masked tokens in an example.", shapes_result=True
    )
    warmup_steps: int = option(
        whole_number(0), 3125, "The rate rises from 0 over these.", shapes_result=True
    )
    total_steps: int = option(_COUNT, 125_000, "By then it has fallen to 3e-5.")
    learning_rate: float = option(
        number(0), 0.00176, "The peak. It is not scaled by the ranks.", shapes_result=True
    )
    max_grad_norm: float = option(
        number(0), 1.0, "For the averaged gradient. 0 turns clipping off.", shapes_result=True
    )
    optimizer: str = option(
        one_of("lamb", "adam"), "lamb", "LAMB has a weight decay of 0.01, and `adam` none."
    )
    skip_xla: bool = option(boolean, False, "Do not compile the steps. They then start sooner.")
    eager: bool = option(boolean, False, "Trace no graphs, for debugging.")
    skip_sop: bool = option(
        boolean, False, "Leave the sentence-order loss out.", shapes_result=True
    )
    skip_mlm: bool = option(boolean, False, "Leave the masked-LM loss out.", shapes_result=True)
    name: str | None = option(
        _run_name,
        None,
        "Names the run's TensorBoard folder, and its checkpoints under `fsx-prefix`.",
    )
    fsx_prefix: str | None = option(
        str, None, "The data's folder, and the checkpoints' if the job has no other."
    )
    num_eval_batches: int = option(_COUNT, 100, "The most batches that a rank evaluates.")
    tokenizer: str | None = option(
        str, None, "A SentencePiece model in the channel. By default, its only `.model` file."
    )
    vocab_size: int | None = option(
        whole_number(32, 10**6),
        None,
        "Of a tokenizer that the job trains, or of records without one. By default 30,000.",
    )
    log_frequency: int = option(_COUNT, 100, "Steps between lines of the log.")
    validate_frequency: int = option(_COUNT, 2000, "Steps between evaluations.")
    checkpoint_frequency: int = option(_COUNT, 5000, "Steps between checkpoints.")
    seed: int = option(
        whole_number(0, 2**32),
        0,
        "For new weights, the order of examples and the masks.",
        shapes_result=True,
    )
    model_dir: str | None = option(str, None, "The SDK sends this. It is not needed.")


def _check(given: Options, _world_size: int) -> None:
    options = given.read(AlbertOptions)
    if options.skip_mlm and options.skip_sop:
        raise given.refusal("skip-sop", " and skip_mlm together leave no loss to train.")
    if options.load_from == "checkpoint" and not options.checkpoint_name:
        raise given.refusal("load-from", " is checkpoint, so set checkpoint_name too.")
    if options.load_from.startswith("huggingface") and options.checkpoint_name:
        raise given.refusal("load-from", " and checkpoint_name name two starting points.")


def _is_export(folder: Path) -> bool:
    return read_config(folder).get("architectures") == ["AlbertForPreTraining"]


MODEL = Model(
    name="albert",
    framework="tensorflow",
    engine="mpi",
    export=Export(_is_export, "torch"),
    telltale_keys=frozenset({"model-size", "total-steps"}),
    result_options=result_options_of(AlbertOptions),
    check=_check,
    channels=(
        ChannelUse(
            "training", "TFRecord files of masked examples, or plain text.", takes_shards=True
        ),
        ChannelUse("model_name_or_path", "Published weights, for load_from.", required=False),
    ),
    options=options_of(AlbertOptions),
    metrics=metric_regexes(*_FIGURES, *HOROVOD_METRICS, *(f"eval_{name}" for name in _FIGURES)),
)
