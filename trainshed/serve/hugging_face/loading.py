"""Loads a transformers folder whole, or says what it lacks."""

import json
import os
from typing import Any

import torch
import transformers

from ...contract.errors import JobError
from ...onednn import speed_up_linear_layers
from ..predictor import ADAPTER_CONFIG, Setup, is_lone_adapter

_NO_LIMIT = 10**6


def load_config(setup: Setup) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place = _base_of_adapter(setup) or setup.folder
    return transformers.AutoConfig.from_pretrained(place, trust_remote_code=trusts_code())


def load_model(setup: Setup, model_class: Any) -> Any:
    base = _base_of_adapter(setup)
    model, report = model_class.from_pretrained(
        base or setup.folder,
        config=load_config(setup),
        # Most CPUs are slow in 16 bits, and there a batch would change the answers.
        dtype=torch.float32 if setup.gpu is None else "auto",
        trust_remote_code=trusts_code(),
        output_loading_info=True,
    )
    if base:
        return _placed(_with_adapter(model, setup), setup)
    # No task that is served uses a bare encoder's pooler, and many folders lack it.
    missing = sorted(name for name in report["missing_keys"] if not name.startswith("pooler."))
    if missing:
        raise JobError(
            f"{setup.folder} has no weights for {', '.join(missing[:4])}, so a "
            f"{type(model).__name__} would answer at random. Train it, or set HF_TASK to its task."
        )
    return _placed(model, setup)


def load_tokenizer(setup: Setup) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        setup.folder, trust_remote_code=trusts_code()
    )
    # Without its files, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise JobError(f"{setup.folder} has no tokenizer. Save one beside the model.")
    return tokenizer


def longest_input(model: Any, tokenizer: Any) -> int:
    """In tokens. The tokenizer's own figure counts only where the model has none."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if positions <= 0:
        return int(min(tokenizer.model_max_length, _NO_LIMIT))
    # RoBERTa and its kin number their positions from after the padding token's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return int(positions if padding is None else positions - padding - 1)


def can_pad(model: Any, tokenizer: Any) -> bool:
    """Whether inputs of several lengths can share a batch, and keep their answers."""
    padding = tokenizer.pad_token_id
    agrees = padding is not None and padding == getattr(model.config, "pad_token_id", None)
    return agrees and "attention_mask" in tokenizer.model_input_names


def _placed(model: Any, setup: Setup) -> Any:
    if setup.gpu is None:
        speed_up_linear_layers(model)
    return model.to(setup.device).eval()


def _base_of_adapter(setup: Setup) -> str | None:
    """The model that a lone adapter of peft's was trained on."""
    if not is_lone_adapter(setup.folder):
        return None
    stated = json.loads((setup.folder / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
    base = os.environ.get("HF_MODEL_ID") or stated
    if not base or (os.path.isabs(base) and not os.path.isdir(base)):
        raise JobError(
            f"{setup.folder} has only an adapter, and its base model is not at {base}. "
            "Name that with HF_MODEL_ID, or export the merged weights."
        )
    return str(base)


def _with_adapter(model: Any, setup: Setup) -> Any:
    import peft

    model = peft.PeftModel.from_pretrained(model, setup.folder).merge_and_unload()
    if (setup.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(setup.folder)
    return model


def trusts_code() -> bool:
    return os.environ.get("HF_TRUST_REMOTE_CODE", "").lower() in ("true", "1", "yes", "on")
