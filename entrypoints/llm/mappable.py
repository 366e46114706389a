"""Rewrites weights that transformers would otherwise assemble in every rank's memory.

Most are mapped from their files, and cost a rank no memory until it takes its shard. But a
mixture's experts are stored one by one, and fused while they are loaded.
"""

import copy
import itertools
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from ..shared.run import Run
from .export import WeightFiles, block_of


def mappable_weights(run: Run, config: Any, folder: Path) -> Path:
    conversions = get_model_conversion_mapping(_without_weights(config))
    files = sorted(folder.glob("model*.safetensors"))
    if not files or not any(isinstance(each, WeightConverter) for each in conversions):
        return folder
    run.say("Fusing the model's weights on disk, a block at a time.")
    return run.once_per_host("fused-weights", lambda into: fuse(config, files, into))


def fuse(config: Any, files: list[Path], folder: Path) -> None:
    model = _without_weights(config)
    conversions = get_model_conversion_mapping(model)
    opened = [safetensors.safe_open(file, "pt") for file in files]
    stored = {name: file.get_slice(name) for file in opened for name in file.offset_keys()}
    loading = LoadStateDictConfig(weight_mapping=conversions, dtype=model.dtype)
    fused = WeightFiles(folder)
    for _, names in itertools.groupby(sorted(stored, key=block_of), block_of):
        convert_and_load_state_dict_in_model(model, {name: stored[name] for name in names}, loading)
        fused.add({name: each for name, each in model.state_dict().items() if not each.is_meta})
        model.to("meta")
    fused.close()
    config.save_pretrained(folder)


def _without_weights(config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
