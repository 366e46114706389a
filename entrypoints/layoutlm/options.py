"""The layoutlm model's options."""

from dataclasses import dataclass

from trainshed.contract.values import boolean, number, one_of, whole_number
from trainshed.dispatch.declaration import option

from ..shared.hugging_face.options import STRATEGY, Arguments

TASKS = ("ner", "mlm", "seq2seq")
_SHARE = number(0, 1)


@dataclass(frozen=True)
class LayoutOptions(Arguments):
    task_name: str = option(one_of(*TASKS), "ner", "Or `mlm` or `seq2seq`.")
    annotation_attr: str = option(str, "labels", "The manifests' key that holds the boxes.")
    num_labels: int = option(whole_number(2, 2**15), 2, 'The classes, and "other" as the last.')
    textract_prefix: str | None = option(
        str, None, "The S3 prefix that the `textract` channel stands for."
    )
    images_prefix: str | None = option(str, None, "The same for the `images` channel.")
    max_seq_length: int = option(
        whole_number(4, 2**16), 512, "Longer pages are split.", shapes_result=True
    )
    max_target_length: int = option(
        whole_number(2, 2**16), 64, "The most tokens that seq2seq writes.", shapes_result=True
    )
    pad_to_multiple_of: int = option(whole_number(1, 2**16), 8, "Each batch's width.")
    mlm_probability: float = option(
        number(0, 1, exclusive=True), 0.15, "The share of masked tokens.", shapes_result=True
    )
    tiam_probability: float = option(
        _SHARE, 0.15, "The share of covered lines. 0 turns that loss off.", shapes_result=True
    )
    tim_probability: float = option(
        _SHARE, 0.2, "The share of swapped images. 0 turns that loss off.", shapes_result=True
    )
    dataproc_num_workers: int | None = option(
        whole_number(0, 256),
        None,
        "Processes on each host that read the pages. By default, its cores less 2, or 1.",
    )
    dataproc_batch_size: int = option(whole_number(1), 16, "Documents that each takes at a time.")
    model_dir: str | None = option(
        str, None, "Gets a copy of the model. Under `/opt/ml/model`, the only one."
    )

    # Trainer's arguments, where the original job has other defaults.
    do_train: bool | None = option(boolean, True, "Train.")
    do_eval: bool | None = option(
        boolean, None, "Evaluate. By default, if there is validation data."
    )
    per_device_train_batch_size: int = option(
        whole_number(1), 4, "For each replica.", older_names=("per-gpu-train-batch-size",)
    )
    eval_strategy: str = option(
        STRATEGY,
        "epoch",
        "Or `steps` or `no`. Without evaluation it is `no`.",
        older_names=("evaluation-strategy",),
    )
    save_strategy: str = option(STRATEGY, "epoch", "Or `steps` or `no`. A stop always saves.")
    dataloader_num_workers: int | None = option(
        whole_number(0, 256),
        None,
        "Processes for each rank that make its batches. By default, the rank's share of the cores "
        "less 2, and at most 8.",
    )
    ddp_find_unused_parameters: bool = option(
        boolean, True, "For weights that get no gradient, as in v2."
    )
