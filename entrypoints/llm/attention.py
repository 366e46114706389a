"""Attention over examples that lie end to end in one row, each of which sees only itself.

A mask would do that too, but at the cost of the whole row's attention, and of the fused kernels.
"""

from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

EACH_EXAMPLE = "each_example"
FAMILIES = (
    *("cohere", "cohere2", "deepseek_v3", "exaone4", "gemma", "gemma3_text", "glm4", "glm4_moe"),
    *("gpt2", "gpt_bigcode", "gpt_neox", "granite", "granitemoe", "llama", "ministral"),
    *("ministral3", "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "opt", "phi", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)
"""A test shows that these score an example alike alone and packed. Others get padded rows.

No attribute of a model tells: a recurrence leaks, and some state their window only in a mask.
"""


def can_keep_examples_apart(model: Any) -> bool:
    return model.config.model_type in FAMILIES and model.config._attn_implementation == "sdpa"


def _attend(
    module: "torch.nn.Module",
    query: "torch.Tensor",
    key: "torch.Tensor",
    value: "torch.Tensor",
    attention_mask: None,
    *,
    example_lengths: list[int],
    sliding_window: int | None = None,
    **options: Any,
) -> tuple["torch.Tensor", None]:
    """The tensors are 1 x heads x tokens x width."""
    parts = [tensor.split(example_lengths, dim=2) for tensor in (query, key, value)]
    outputs = []
    for length, *tensors in zip(example_lengths, *parts, strict=True):
        mask = None
        if sliding_window and length > sliding_window:
            everything = torch.ones(1, 1, length, length, dtype=torch.bool, device=query.device)
            mask = everything.tril().triu(1 - sliding_window)
        outputs.append(sdpa_attention_forward(module, *tensors, mask, **options)[0])
    return torch.cat(outputs, dim=1), None


transformers.AttentionInterface.register(EACH_EXAMPLE, _attend)
