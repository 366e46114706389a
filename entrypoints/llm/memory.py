"""Estimates what a job needs of each GPU's memory. This imports no framework."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainshed.contract.errors import JobError
from trainshed.dispatch.declaration import MemoryEstimate, Options

from ..shared.text import read_json_object
from .files import has_preferences
from .options import LlmOptions

LOGITS_AT_ONCE = 2**26
_OVERHEAD = 1.5 * 2**30
"""CUDA's context, NCCL's buffers and the allocator's gaps."""
_BYTES_IN_4_BITS = 0.5625
"""With an fp32 scale for each 64 weights."""


class Shape(NamedTuple):
    layers: int
    width: int
    key_width: int
    mlp_width: int
    """Of all the experts that a token passes through."""
    block_weights: int
    vocabulary: int
    is_tied: bool

    @property
    def outer_weights(self) -> int:
        return self.vocabulary * self.width * (1 if self.is_tied else 2)

    @property
    def weights(self) -> int:
        return self.layers * self.block_weights + self.outer_weights


def shape_of(config: Mapping[str, Any]) -> Shape | None:
    """From a config.json that has Llama's names, as nearly all do."""
    text = config.get("text_config") or config
    try:
        width, heads = int(text["hidden_size"]), int(text["num_attention_heads"])
        head_width = int(text.get("head_dim") or width // heads)
        key_width = head_width * int(text.get("num_key_value_heads") or heads)
        names = ("num_local_experts", "num_experts", "n_routed_experts")
        experts = next((int(text[name]) for name in names if text.get(name)), 1)
        inner = int(text.get("moe_intermediate_size") or text["intermediate_size"])
        return Shape(
            layers=int(text["num_hidden_layers"]),
            width=width,
            key_width=key_width,
            mlp_width=inner * int(text.get("num_experts_per_tok") or 1),
            block_weights=width * (2 * heads * head_width + 2 * key_width + 3 * inner * experts),
            vocabulary=int(text["vocab_size"]),
            is_tied=bool(text.get("tie_word_embeddings")),
        )
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        return None


def shape_from_name(name: str) -> Shape | None:
    """Llama's proportions, at the size that a name such as Qwen3-8B or Mixtral-8x7B states."""
    size = re.search(r"(?<![a-z\d.])(?:(\d+)x)?(\d+(?:\.\d+)?)([bm])(?![a-z])", name.lower())
    if not size or not float(size[2]):
        return None
    weights = int(size[1] or 1) * float(size[2]) * (1e9 if size[3] == "b" else 1e6)
    scale = (weights / 8e9) ** (1 / 3)
    layers, width = max(1, round(32 * scale)), max(1, round(4096 * scale))
    vocabulary = min(128_000, round(weights / 4 / width))
    block = round((weights - 2 * vocabulary * width) / layers)
    return Shape(layers, width, width // 4, round(3.5 * width), block, vocabulary, is_tied=False)


def estimate_ahead(
    given: Options, gpus: int, channels: Mapping[str, Path]
) -> MemoryEstimate | None:
    """From the files that are at hand, without the network."""
    options, shape = given.read(LlmOptions), None
    with contextlib.suppress(
        JobError, OSError
    ):  # The job itself says what is wrong with its files.
        if folder := channels.get("model_name_or_path"):
            file = min(folder.rglob("config.json"), key=lambda path: len(path.parts), default=None)
            shape = shape_of(read_json_object(file)) if file else None
    shape = shape or shape_from_name(options.model_name_or_path or "")
    data = channels.get("training") or channels.get("train")
    is_dpo = options.method == "dpo" or bool(not options.method and data and has_preferences(data))
    return estimate(shape, options, gpus, is_dpo) if shape else None


def estimate(shape: Shape, options: LlmOptions, gpus: int, is_dpo: bool) -> MemoryEstimate:
    """For a step whose examples all reach max_length."""
    is_sharded = bool(options.fsdp) and gpus > 1
    shares = gpus if is_sharded else 1
    half = 4 if options.bf16 is False and not options.fp16 else 2
    trained = _adapter_weights(shape, options) if options.use_peft else shape.weights
    held = 4.0 * trained
    if options.load_in_4bit:
        held += _BYTES_IN_4_BITS * shape.layers * shape.block_weights + half * shape.outer_weights
    elif options.use_peft:
        held += half * shape.weights
    if is_dpo and (not options.use_peft or options.lora_modules_to_save):
        held += (half if options.use_peft else 4) * shape.weights
    states = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1}.get(options.optim, 2)
    tokens = options.per_device_train_batch_size * options.max_length * (2 if is_dpo else 1)
    parts = {
        "weights": held / shares + _working_copies(shape, options, is_sharded, half),
        "gradients and optimizer": 4 * (1 + states) * trained / shares,
        "activations": tokens * activation_bytes(shape, options, half, is_sharded),
        "logits": 12 * min(LOGITS_AT_ONCE, tokens * shape.vocabulary),
        "overhead": _OVERHEAD,
    }
    basis = f"{shape.weights / 1e9:.3g} billion weights and {tokens:,} tokens to a batch"
    return MemoryEstimate(parts, basis, _remedies(options, gpus))


def activation_bytes(shape: Shape, options: LlmOptions, half: int, is_sharded: bool) -> float:
    """What the backward pass keeps of each token."""
    width, inner = shape.width, shape.mlp_width
    attention = half * 2 * (width + shape.key_width)
    if options.use_peft:
        # Each adapter keeps its input, and its dropout's mask.
        adapters = (half + (options.lora_dropout > 0)) * (6 * width + inner)
        layer = 8 * width + attention + 3 * half * inner + adapters
    else:
        # Under autocast, each projection keeps its own copy of its input.
        inputs = 2 if is_sharded or half == 4 else 5
        layer = (16 + inputs * half) * width + attention + 4 * half * inner
    if options.gradient_checkpointing:
        return shape.layers * 4 * width + 2 * layer
    return shape.layers * layer


def _adapter_weights(shape: Shape, options: LlmOptions) -> int:
    """As if on every linear layer."""
    ends = 9 * shape.width + 2 * shape.key_width + 3 * shape.mlp_width
    whole = shape.outer_weights if options.lora_modules_to_save else 0
    return shape.layers * options.lora_r * ends + whole


def _working_copies(shape: Shape, options: LlmOptions, is_sharded: bool, half: int) -> float:
    if not is_sharded:
        return 0 if options.use_peft or half == 4 else half * shape.weights
    in_use = shape.outer_weights + 2 * shape.block_weights
    gathered = shape.weights if "shard_grad_op" in options.fsdp else in_use
    return half * gathered + (0 if options.use_peft else (half + 4) * in_use)


def _remedies(options: LlmOptions, gpus: int) -> str:
    remedies = {
        "a lower per_device_train_batch_size": options.per_device_train_batch_size > 1,
        "gradient_checkpointing": not options.gradient_checkpointing,
        "fsdp: full_shard": gpus > 1 and not options.fsdp and not options.load_in_4bit,
        "use_peft": not options.use_peft,
        "load_in_4bit": options.use_peft and not options.load_in_4bit and not options.fsdp,
    }
    return ", ".join(name for name, helps in remedies.items() if helps) or "a lower max_length"
