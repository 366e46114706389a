"""Tiny causal language models with new weights, and SmolLM2's real tokenizer."""

import functools
import json

from make_chats import conversations

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "ffn_dim": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "sliding_window": 4,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "vocab_size": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "initializer_range": 0.2,
}


@functools.cache
def published_tokenizer(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


@functools.cache
def small_tokenizer(*name):
    """The same special tokens and template. All its words would take most of a job's time."""
    texts = [each["content"] for row in conversations() for each in row["messages"]]
    texts.append(published_tokenizer().chat_template)
    return published_tokenizer(*name).train_new_from_iterator(texts, 450, show_progress=False)


def tiny_model(family="llama", **changes):
    import torch
    import transformers

    usual = transformers.AutoConfig.for_model(family)
    sizes = {
        name: size
        for name, size in SIZES.items()
        if hasattr(usual, name) and not isinstance(getattr(type(usual), name, None), property)
    }
    if hasattr(usual, "qk_rope_head_dim"):  # DeepSeek's attention has sizes of its own.
        del sizes["head_dim"], sizes["num_key_value_heads"]
        sizes |= {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(type(usual)(**sizes | changes)).eval()


def write_model(folder, tokenizer, family="llama", **changes):
    """In bf16 and with tied embeddings, as small models are published."""
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    changes = {"vocab_size": len(tokenizer), "tie_word_embeddings": True, **ends, **changes}
    tiny_model(family, **changes).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
