"""LoRA through peft: adds the adapter, turns it off for DPO's reference, and merges it."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from transformers.pytorch_utils import Conv1D

from trainshed.contract.errors import JobError, suggest

from ..shared.hugging_face.replica import whole
from .options import LlmOptions

_LINEAR = (torch.nn.Linear, Conv1D)


def add_adapter(model: Any, options: LlmOptions, also_on_head: bool) -> Any:
    """Changes the model in place, and returns the adapter's configuration."""
    names = [name for name, module in model.named_modules() if _is_trained(module)]
    head = next(n for n, each in model.named_modules() if each is model.get_output_embeddings())
    if not options.lora_target_modules:
        layers = (name for name in names if isinstance(model.get_submodule(name), _LINEAR))
        targets = [name for name in layers if name != head]
    else:
        targets = _matching(names, options.lora_target_modules, "lora_target_modules")
    kept_whole = _with_tied(
        model, _matching(names, options.lora_modules_to_save, "lora_modules_to_save")
    )
    targets = sorted({*targets, *[head] * also_on_head} - {*kept_whole})
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        use_rslora=options.use_rslora,
        target_modules=targets,
    )
    try:
        # peft warns of tied weights, which the export unties.
        with warnings.catch_warnings(action="ignore"):
            config = peft.get_peft_model(model, config).peft_config["default"]
    except ValueError as error:
        raise JobError(f"LoRA cannot be added to this model: {error}") from None
    for layer in filter(is_adapted, model.modules()):
        layer.cast_input_dtype_enabled = False  # Autocast would only cast it back from fp32.
    # peft would train copies of these, which doubles their memory and unties them.
    for name in kept_whole:
        model.get_submodule(name).requires_grad_(True)
    config.modules_to_save = kept_whole or None
    return config


@contextlib.contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """peft's own switch also changes requires_grad, which DDP and FSDP2 have taken note of."""
    layers = list(filter(is_adapted, model.modules()))
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def is_adapted(module: Any) -> bool:
    return isinstance(module, BaseTunerLayer)


def is_quantised(module: Any) -> bool:
    return hasattr(getattr(module, "weight", None), "quant_state")


def merged(layer: Any) -> dict[str, "torch.Tensor"]:
    """The whole fp32 weights of an adapted or a 4-bit layer, which itself stays as it is."""
    base = layer.get_base_layer() if is_adapted(layer) else layer
    if is_quantised(base):
        # The adapter has learned to go with the rounded weights, so it is added to those.
        weight = dequantize_module_weight(base).float()
        if is_adapted(layer):
            weight = weight + layer.get_delta_weight("default")
        return {"weight": weight} | ({} if base.bias is None else {"bias": base.bias})
    copies = {
        id(each): torch.nn.Parameter(whole(each.detach()).to(torch.float32, copy=True))
        for each in layer.parameters()
    }
    layer = copy.deepcopy(layer, copies)
    while is_adapted(layer):  # A mixture's experts have one adapter around another.
        layer.merge()
        layer = layer.base_layer
    return dict(layer.state_dict())


def _is_trained(module: Any) -> bool:
    """A vision tower is not, since text does not reach it."""
    return is_quantised(module) or any(each.requires_grad for each in module.parameters())


def _matching(names: list[str], wanted: frozenset[str], option: str) -> list[str]:
    """peft passes over a misspelt name if another one matches."""
    found = []
    for word in sorted(wanted):
        matches = [name for name in names if f".{name}".endswith(f".{word}")]
        if not matches:
            known = {name.rpartition(".")[2] for name in names}
            raise JobError(
                f"Hyperparameter {option!r}: the model has no {word!r}.{suggest(word, known)}"
            )
        found += matches
    return found


def _with_tied(model: Any, names: list[str]) -> list[str]:
    """To train the embeddings is to train a head that shares them."""
    weights = [getattr(model.get_submodule(name), "weight", None) for name in names]
    shared = {id(weight) for weight in weights if weight is not None}
    tied = [n for n, each in model.named_modules() if id(getattr(each, "weight", None)) in shared]
    return sorted({*names, *tied})
