"""Writes the weights a layer at a time, so that no rank ever holds the whole model."""

import copy
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.core_model_loading import revert_weight_conversion

from ..shared.hugging_face.replica import whole
from .adapter import is_adapted, is_quantised, merged

FILE_BYTES = 2**30
"""A file is closed after the block that brings it to this size."""

Tensors = dict[str, "torch.Tensor"]
Named = Iterator[tuple[str, "torch.Tensor"]]


def export_model(model: Any, dtype: "torch.dtype", folder: Path | None) -> None:
    """With any adapter merged in. A rank that has no `folder` only sends its shards."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    stays_tied = not any(map(is_adapted, ends))
    left_out = set(model.all_tied_weights_keys) if stays_tied else set()
    tensors = ((name, each) for name, each in _plain_tensors(model) if name not in left_out)
    if folder is None:
        for _ in tensors:
            pass
        return
    files = WeightFiles(folder)
    for _, block in itertools.groupby(tensors, lambda pair: block_of(pair[0])):
        stored = {name: _for_storage(model, name, tensor, dtype) for name, tensor in block}
        # Under the names of the published files, which other programs know too.
        files.add(revert_weight_conversion(model, stored))
    files.close()
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config()):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
        if not stays_tied:
            part.tie_word_embeddings = False
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)  # Last, so that an export that was cut short does not load.


def export_adapter(model: Any, config: Any, folder: Path | None) -> None:
    """In peft's format."""
    tensors = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            tensor = whole(parameter.detach())
            if folder:
                key = "base_model.model." + name.replace(".default", "")
                tensors[key] = tensor.to("cpu", copy=True)
    if folder:
        folder.mkdir(exist_ok=True)
        _write(tensors, folder / "adapter_model.safetensors")
        config.save_pretrained(folder)


class WeightFiles:
    """A model's safetensors files and their index, as transformers reads them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: Tensors = {}
        self._written: list[list[str]] = []
        self._total_bytes = 0

    def add(self, tensors: Tensors) -> None:
        if sum(tensor.nbytes for tensor in self._waiting.values()) >= FILE_BYTES:
            self._flush()
        self._waiting |= tensors

    def close(self) -> None:
        self._flush()
        count = len(self._written)
        if count == 1:
            (self._folder / "1.part").rename(self._folder / "model.safetensors")
            return
        places: dict[str, str] = {}
        for number, names in enumerate(self._written, 1):
            file = f"model-{number:05}-of-{count:05}.safetensors"
            (self._folder / f"{number}.part").rename(self._folder / file)
            places |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _flush(self) -> None:
        self._written.append(list(self._waiting))
        self._total_bytes += sum(tensor.nbytes for tensor in self._waiting.values())
        _write(self._waiting, self._folder / f"{len(self._written)}.part")
        self._waiting = {}


def block_of(name: str) -> str:
    """Of "model.layers.3.mlp.weight", "model.layers.3". Outside the blocks, a weight's module."""
    numbered = re.match(r".*?\.\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def _plain_tensors(module: Any, prefix: str = "") -> Named:
    """What the state dict would be if the model were whole, merged and not quantised."""
    if is_adapted(module) or is_quantised(module):
        yield from ((prefix + name, tensor) for name, tensor in merged(module).items())
        return
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, tensor in own:
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, whole(tensor.detach())
    for name, child in module.named_children():
        yield from _plain_tensors(child, f"{prefix}{name}.")


def _for_storage(model: Any, name: str, tensor: "torch.Tensor", dtype: Any) -> "torch.Tensor":
    stays_exact = any(word in name for word in model._keep_in_fp32_modules_strict or ())
    is_cast = tensor.is_floating_point() and not stays_exact
    return tensor.to("cpu", dtype if is_cast else None, copy=True)


def _write(tensors: Tensors, file: Path) -> None:
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(contiguous, file, metadata={"format": "pt"})
    file.chmod(0o644)
