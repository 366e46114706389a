"""The llm model's options, under TRL's names. This imports no framework."""

from dataclasses import dataclass

from trainshed.contract.values import boolean, number, one_of, whole_number
from trainshed.dispatch.declaration import option

from ..shared.hugging_face.options import Arguments


def _names(text: str) -> frozenset[str]:
    words = (word.strip("\"'[]") for word in text.replace(",", " ").split())
    return frozenset(words) - {"", "all-linear"}


@dataclass(frozen=True)
class LlmOptions(Arguments):
    method: str | None = option(
        one_of("sft", "dpo"),
        None,
        "By default `dpo` for preferences, and `sft` for all else. `sft` learns chosen answers.",
    )
    max_length: int = option(
        whole_number(4, 2**24),
        1024,
        "The most tokens of an example, and of a packed row.",
        older_names=("max-seq-length",),
        shapes_result=True,
    )
    packing: bool = option(
        boolean,
        False,
        "Fill rows of `max_length` with examples. Batch sizes then count rows.",
        shapes_result=True,
    )
    packing_strategy: str | None = option(
        one_of("bfd", "bfd_split"),
        None,
        "`bfd` cuts a long example; `bfd_split` splits it. By default only plain text is split.",
    )
    assistant_only_loss: bool = option(
        boolean, True, "Off, every token of a conversation is learned."
    )
    completion_only_loss: bool = option(boolean, True, "Off, the prompt is learned too.")
    dataset_text_field: str | None = option(
        lambda text: text.strip().lower(), None, "Learn this column as plain text."
    )
    chat_template_path: str | None = option(
        str, None, "Another chat template: a Jinja file, a tokenizer's folder or a Hub id."
    )
    validation_split_percentage: float = option(
        number(0, 99),
        5,
        "Held out if there is no validation data, up to 1,000 examples.",
        shapes_result=True,
    )
    beta: float = option(
        number(0, exclusive=True),
        0.1,
        "How closely DPO keeps to the starting model.",
        shapes_result=True,
    )
    router_aux_loss_coef: float = option(
        number(0),
        0.001,
        "The weight of the loss that keeps a mixture's experts evenly used.",
        shapes_result=True,
    )
    use_peft: bool = option(boolean, False, "Train a LoRA adapter, and not all weights.")
    lora_r: int = option(whole_number(1, 4096), 16, "The adapter's rank.")
    lora_alpha: float = option(
        number(0, exclusive=True),
        32,
        "The adapter is scaled by this, over its rank.",
        shapes_result=True,
    )
    lora_dropout: float = option(
        number(0, 0.99), 0.05, "On the adapter's input. DPO uses none.", shapes_result=True
    )
    lora_target_modules: frozenset[str] = option(
        _names, frozenset(), "Such as `q_proj,v_proj`. By default `all-linear`: all but the head."
    )
    lora_modules_to_save: frozenset[str] = option(
        _names, frozenset(), "Layers that are trained whole, such as `embed_tokens`."
    )
    use_rslora: bool = option(
        boolean, False, "Scale by the rank's square root.", shapes_result=True
    )
    load_in_4bit: bool = option(
        boolean, False, "QLoRA: hold the frozen weights in 4 bits.", shapes_result=True
    )
    bnb_4bit_quant_type: str = option(one_of("nf4", "fp4"), "nf4", "Or `fp4`.", shapes_result=True)
    use_bnb_nested_quant: bool = option(
        boolean, False, "Quantise the scales too.", shapes_result=True
    )
    merge_weights: bool = option(boolean, True, "Off, the result is the adapter alone.")
    export_dtype: str | None = option(
        one_of("bfloat16", "float16", "float32"),
        None,
        "`bfloat16`, `float16` or `float32`. By default, the precision of the training.",
    )
    sample_generations: int = option(
        whole_number(0, 100), 3, "Prompts that the model answers before and after."
    )
    sample_max_new_tokens: int = option(whole_number(1), 256, "The longest such answer.")
    learning_rate: float = option(
        number(0),
        2e-5,
        "The schedule's peak. By default 1e-4 with LoRA, 1e-6 for DPO, and 1e-5 for both.",
        shapes_result=True,
    )
    train_sampling_strategy: str = option(
        one_of("random", "sequential", "group_by_length"),
        "random",
        "Or `sequential` or `group_by_length`.",
        shapes_result=True,
    )
    logging_steps: float = option(
        number(0, exclusive=True), 10, "Steps or, below 1, a share of all steps."
    )
    do_train: bool | None = option(boolean, None, "Off, the job only evaluates.")
    do_eval: bool | None = option(boolean, None, "Off, the job does not evaluate at its end.")
    label_smoothing_factor: float = option(number(0, 1), 0.0, "Not offered.")
    ignore_mismatched_sizes: bool = option(boolean, False, "Not offered.")
