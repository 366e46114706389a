"""transformers' training arguments, as the base of a model's options. This imports no framework."""

from dataclasses import dataclass
from typing import Any

from trainshed.contract.values import boolean, json_object, names, number, one_of, whole_number
from trainshed.dispatch.declaration import ChannelUse, option

from ..common_options import CheckpointOptions

MODEL_CHANNEL = ChannelUse(
    "model_name_or_path", "A model's folder, or its model.tar.gz.", required=False
)
OPTIMIZERS = (
    "adamw_torch_fused",
    "adamw_torch",
    "adamw_hf",
    "adafactor",
    "adagrad",
    "rmsprop",
    "sgd",
)
_SCHEDULES = (
    *("linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "polynomial"),
    *("constant", "constant_with_warmup", "inverse_sqrt", "warmup_stable_decay"),
)
_FSDP_WORDS = ("full_shard", "shard_grad_op", "auto_wrap")
STRATEGY = one_of("no", "steps", "epoch")
_COUNT, _POSITIVE, _SHARE = whole_number(1), number(0, exclusive=True), number(0, 1)


def _fsdp_words(text: str) -> frozenset[str]:
    plain = text.lower().strip()
    given = frozenset(names({"true": "full_shard", "false": ""}.get(plain, plain)))
    if not given <= set(_FSDP_WORDS):
        raise ValueError("any of " + ", ".join(_FSDP_WORDS))
    return given


@dataclass(frozen=True)
class Arguments(CheckpointOptions):
    """The data, the starting weights, the batch size and the optimizer shape the result too, but
    checkpoints compare them apart."""

    model_name_or_path: str | None = option(
        str, None, "A Hub id, a folder or an archive. The channel of that name replaces it."
    )
    config_name: str | None = option(
        str, None, "Another configuration. Alone, it trains from scratch."
    )
    tokenizer_name: str | None = option(str, None, "Another tokenizer.")
    model_revision: str = option(str, "main", "The Hub's branch, tag or commit.")
    token: str | None = option(
        str, None, "The Hub's access token. `HF_TOKEN` works too.", older_names=("use-auth-token",)
    )
    cache_dir: str | None = option(str, None, "Where downloads from the Hub are kept.")
    ignore_mismatched_sizes: bool = option(
        boolean, False, "Start afresh where a weight has another shape."
    )
    do_train: bool | None = option(boolean, None, "Train.")
    do_eval: bool | None = option(boolean, None, "Evaluate at the end.")
    output_dir: str | None = option(
        str, None, "Gets a copy of the result files. Checkpoints never go there."
    )
    per_device_train_batch_size: int = option(
        _COUNT, 8, "For each replica.", older_names=("per-gpu-train-batch-size",)
    )
    per_device_eval_batch_size: int = option(
        _COUNT, 8, "For each replica.", older_names=("per-gpu-eval-batch-size",)
    )
    gradient_accumulation_steps: int = option(_COUNT, 1, "Batches to a step.")
    num_train_epochs: float = option(_POSITIVE, 3.0, "May be a fraction.")
    max_steps: int = option(whole_number(-1), -1, "If positive, it replaces the epochs.")
    max_train_samples: int | None = option(_COUNT, None, "Train on only the first so many.")
    max_eval_samples: int | None = option(
        _COUNT, None, "Evaluate only the first so many.", older_names=("max-val-samples",)
    )
    learning_rate: float = option(number(0), 5e-5, "The schedule's peak.", shapes_result=True)
    lr_scheduler_type: str = option(
        one_of(*_SCHEDULES),
        "linear",
        "As in `get_scheduler`, but not the kinds that watch a metric.",
        shapes_result=True,
    )
    lr_scheduler_kwargs: dict[str, Any] | None = option(
        json_object, None, "The schedule's own arguments, as JSON.", shapes_result=True
    )
    warmup_steps: float = option(
        number(0), 0, "Steps or, below 1, a share of all steps.", shapes_result=True
    )
    warmup_ratio: float = option(
        _SHARE, 0, "A share of all steps, unless `warmup-steps` is given.", shapes_result=True
    )
    optim: str = option(
        one_of(*OPTIMIZERS),
        "adamw_torch_fused",
        "Or " + ", ".join(f"`{name}`" for name in OPTIMIZERS[1:]) + ".",
    )
    adafactor: bool = option(boolean, False, "The older way to choose that optimizer.")
    weight_decay: float = option(
        number(0), 0.0, "Biases and normalisation weights get none.", shapes_result=True
    )
    adam_beta1: float = option(_SHARE, 0.9, "AdamW's first decay.", shapes_result=True)
    adam_beta2: float = option(_SHARE, 0.999, "AdamW's second decay.", shapes_result=True)
    adam_epsilon: float = option(_POSITIVE, 1e-8, "AdamW's epsilon.", shapes_result=True)
    max_grad_norm: float = option(number(0), 1.0, "0 turns clipping off.", shapes_result=True)
    label_smoothing_factor: float = option(_SHARE, 0.0, "For classes.", shapes_result=True)
    bf16: bool | None = option(boolean, None, "By default on, on a GPU that has it.")
    fp16: bool | None = option(
        boolean, None, "By default on, on a GPU without bf16. It needs a GPU."
    )
    tf32: bool | None = option(boolean, None, "Allow TF32 in a GPU's full-precision products.")
    use_cpu: bool = option(boolean, False, "Leave the GPUs unused.", older_names=("no-cuda",))
    gradient_checkpointing: bool = option(
        boolean,
        False,
        "Recompute activations, to save memory.",
        older_names=("activation-checkpointing",),
    )
    torch_compile: bool = option(boolean, False, "Compile the model.")
    fsdp: frozenset[str] = option(
        _fsdp_words,
        frozenset(),
        "`full_shard` or `shard_grad_op`: shard the model over the ranks, with FSDP2.",
    )
    ddp_find_unused_parameters: bool = option(
        boolean, False, "For a model of which some weights get no gradient."
    )
    ddp_bucket_cap_mb: int | None = option(_COUNT, None, "The size of DDP's buckets.")
    seed: int = option(
        whole_number(0, 2**32),
        42,
        "For new weights, dropout and the order of examples.",
        shapes_result=True,
    )
    data_seed: int | None = option(
        whole_number(0, 2**32), None, "Another one for the order of examples.", shapes_result=True
    )
    full_determinism: bool = option(boolean, False, "Use only deterministic kernels.")
    train_sampling_strategy: str = option(
        one_of("group_by_length", "random", "sequential"),
        "group_by_length",
        "Or `random` or `sequential`. Grouping saves padding.",
        shapes_result=True,
    )
    group_by_length: bool | None = option(boolean, None, "The older way to choose that.")
    dataloader_drop_last: bool = option(
        boolean, False, "Leave out each epoch's incomplete step.", shapes_result=True
    )
    dataloader_num_workers: int | None = option(
        whole_number(0, 256), 0, "Processes for each rank that make its batches."
    )
    logging_strategy: str = option(STRATEGY, "steps", "Or `epoch` or `no`.")
    logging_steps: float = option(_POSITIVE, 50, "Steps or, below 1, a share of all steps.")
    logging_first_step: bool = option(boolean, False, "Log step 1 too.")
    logging_dir: str | None = option(str, None, "The folder for TensorBoard's events.")
    eval_strategy: str = option(
        STRATEGY,
        "no",
        "`steps` or `epoch` evaluates during training.",
        older_names=("evaluation-strategy",),
    )
    evaluate_during_training: bool = option(boolean, False, "The oldest way to choose `steps`.")
    eval_steps: float | None = option(_POSITIVE, None, "By default, `logging-steps`.")
    eval_delay: float = option(number(0), 0, "Steps, or epochs, before the first evaluation.")
    eval_on_start: bool = option(boolean, False, "Evaluate before the first step.")
    save_strategy: str = option(STRATEGY, "steps", "Or `epoch` or `no`. A stop always saves.")
    save_steps: float = option(_POSITIVE, 500, "Steps or, below 1, a share of all steps.")
    load_best_model_at_end: bool = option(
        boolean, False, "The result is the model that evaluated best.", shapes_result=True
    )
    metric_for_best_model: str = option(str, "loss", "With or without `eval_`.", shapes_result=True)
    greater_is_better: bool | None = option(
        boolean, None, "By default, unless the metric is a loss.", shapes_result=True
    )
    early_stopping_patience: int | None = option(
        _COUNT, None, "End after so many evaluations without a gain, and keep the best."
    )
    early_stopping_threshold: float | None = option(
        number(0), None, "The least that counts as a gain. Alone, it means a patience of 1."
    )
