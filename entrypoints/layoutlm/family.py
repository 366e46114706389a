"""What differs between LayoutLM's versions: their classes, their images and where they start."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from trainshed.contract.errors import JobError

from ..shared.hugging_face.pretrained import Pretrained
from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.task import Batch
from ..shared.run import Run
from ..shared.text import read_json_object
from .options import LayoutOptions

V1, V2, V3 = "LayoutLM", "LayoutLMv2", "LayoutLMv3"
_VERSIONS = {"bert": V1, "layoutlm": V1, "layoutlmv2": V2, "layoutxlm": V2, "layoutlmv3": V3}
_V2_IMAGE_SIDE = 224
_V3_SCALING = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class PageImages:
    """How a model takes the pages' thumbnails."""

    def __init__(self, version: str, config: Any, folder: Path | None) -> None:
        self._version = version
        self.can_be_seen: bool = version == V2 or (version == V3 and config.visual_embed)
        self.side: int = config.input_size if version == V3 else _V2_IMAGE_SIDE
        self.scaling = _scaling_in(folder) if version == V3 else {}

    def as_input(self, thumbnails: "np.ndarray") -> Batch:
        """What the version's own image processor would make of them."""
        pixels = torch.from_numpy(thumbnails).float()
        if self._version == V2:
            return {"image": pixels.flip(-1).permute(0, 3, 1, 2).contiguous()}
        mean, deviation = (torch.tensor(self.scaling[name]) for name in _V3_SCALING)
        scaled = (pixels / 255 - mean) / deviation
        return {"pixel_values": scaled.permute(0, 3, 1, 2).contiguous()}


class Family:
    def __init__(self, run: Run, args: LayoutOptions, pretrained: Pretrained) -> None:
        self._run, self._pretrained = run, pretrained
        self.version = version_of(pretrained.config, args.task_name)
        self.tokenizer = pretrained.tokenizer
        _check_tokenizer(pretrained, args.task_name)
        config_class = self.named("Config")
        if type(pretrained.config) is not config_class:  # BERT's or LayoutXLM's.
            values = pretrained.config.to_dict()
            del values["model_type"]
            pretrained.config = config_class(**values)
        self.config = pretrained.config
        self.longest = pretrained.longest_input(args.max_seq_length)
        source = pretrained.folder or pretrained.tokenizer_folder
        self._images = PageImages(self.version, self.config, source)
        self.image_side = self._images.side
        self.sees_pages = self._decide_on_images()

    def named(self, ending: str) -> Any:
        return named(self.version, ending)

    def load(self, model_class: Any) -> Any:
        folder = self._pretrained.folder
        is_from_bert = self.version == V1 and _json_in(folder, "config").get("model_type") == "bert"
        renaming = {"key_mapping": {r"^bert\.": "layoutlm."}} if is_from_bert else {}
        model = self._pretrained.load(model_class, **renaming)
        if is_from_bert:
            self._run.say(
                "LayoutLM starts from BERT's weights, with its layout embeddings at zero."
            )
            # Random ones would drown the words, which are all that BERT knows.
            for axis in "xyhw":
                table = getattr(model.base_model.embeddings, f"{axis}_position_embeddings")
                torch.nn.init.zeros_(table.weight)
        if pooler := getattr(model.base_model, "pooler", None):
            pooler.requires_grad_(False)  # No task uses it, and DDP would wait for its gradients.
        return model

    def image_input(self, thumbnails: "np.ndarray") -> Batch:
        return self._images.as_input(thumbnails)

    def save(self, model_class: Any, replica: Replica, folder: Path) -> None:
        self._pretrained.save(model_class, replica, folder)
        if self.version == V1 or not self._run.is_main:
            return
        is_xlm = "XLM" in type(self.tokenizer).__name__
        processor = {
            "processor_class": f"{'LayoutXLM' if is_xlm else self.version}Processor",
            "image_processor_type": f"{self.version}ImageProcessor",
            "apply_ocr": False,  # The words are Textract's.
            "size": {"height": self.image_side, "width": self.image_side},
            **self._images.scaling,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2) + "\n")

    def _decide_on_images(self) -> bool:
        can_see = self._images.can_be_seen
        has_images = "images" in self._run.channels
        if can_see and has_images:
            return True
        if self.version == V2:
            raise JobError(
                "LayoutLMv2 and LayoutXLM need the pages' images, in a channel 'images'."
            )
        reason = "there is no channel 'images'" if can_see else "this model takes no images"
        if can_see or has_images:
            self._run.say(f"Only words and their boxes are used: {reason}.")
        self._run.say_not_needed(("images-prefix", "tiam-probability", "tim-probability"), reason)
        return False


def named(version: str, ending: str) -> Any:
    return getattr(transformers, version + ending)


def version_of(config: Any, task: str) -> str:
    if config.model_type not in _VERSIONS:
        raise JobError(
            f"The {task} task needs a LayoutLM, or a BERT to start one from, but this model's "
            f"type is {config.model_type!r}."
        )
    if _VERSIONS[config.model_type] == V2 and not importlib.util.find_spec("detectron2"):
        raise JobError(
            "LayoutLMv2 and LayoutXLM need detectron2, which is not installed.\nUse LayoutLM v1 "
            "or v3, or an image with conda-forge's detectron2, as docs/layoutlm.md describes."
        )
    return _VERSIONS[config.model_type]


def _check_tokenizer(pretrained: Pretrained, task: str) -> None:
    needs = ["backend_tokenizer", "cls_token", "sep_token", "unk_token"]
    for need in needs + ["mask_token"] * (task == "mlm"):
        if getattr(pretrained.tokenizer, need, None) is None:
            raise JobError(f"{pretrained.tokenizer_folder}: the tokenizer has no {need}.")


def _scaling_in(folder: Path | None) -> dict[str, Any]:
    saved = _json_in(folder, "processor_config").get("image_processor")
    saved = saved or _json_in(folder, "preprocessor_config")
    return {name: saved.get(name) or usual for name, usual in _V3_SCALING.items()}


def _json_in(folder: Path | None, stem: str) -> dict[str, Any]:
    if folder is None or not (file := folder / f"{stem}.json").exists():
        return {}
    return read_json_object(file)
