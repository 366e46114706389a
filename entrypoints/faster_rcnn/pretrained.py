"""Reads a backbone's published weights, from Keras's file or a Hugging Face folder."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import safetensors.numpy

from trainshed.contract.errors import JobError

from ..shared.text import read_json_object
from .architecture import BACKBONES, IMAGENET_MEAN, Arrays, Backbone, Convolution

_KERAS_MEAN = (123.68, 116.779, 103.939)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def read_backbone(path: Path) -> tuple[Backbone, Arrays]:
    try:
        return _from_hugging_face(path) if path.is_dir() else _from_keras(path)
    except KeyError as error:
        raise JobError(f"{path} is not a ResNet that this model reads: it lacks {error}.") from None
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise JobError(f"{path} cannot be read as a ResNet: {error}") from None


def _from_keras(path: Path) -> tuple[Backbone, Arrays]:
    backbone = dataclasses.replace(BACKBONES["resnet50"], strides_first=True, is_pretrained=True)
    with h5py.File(path, "r") as file:
        layers = file.get("model_weights", file)
        # Keras has published two files under one name, with different names for the layers.
        is_older = "bn_conv1" in layers

        def weights(layer: str) -> list[Any]:
            if layer not in layers:
                raise KeyError(layer)
            return [layers[layer][name][()] for name in layers[layer].attrs["weight_names"]]

        def read(each: Convolution) -> list[Any]:
            convolution, norm = _keras_names(each, is_older)
            (kernel, bias), (gamma, beta, mean, variance) = weights(convolution), weights(norm)
            return [kernel, gamma, beta, mean - bias, variance]

        arrays = _with_frozen_norms(backbone, read, 1e-3 if is_older else 1.001e-5)
    arrays["stem/kernel"] = arrays["stem/kernel"][:, :, ::-1]  # It was trained on BGR.
    return backbone, arrays | {"pixels/mean": np.array(_KERAS_MEAN), "pixels/scale": np.ones(3)}


def _keras_names(each: Convolution, is_older: bool) -> tuple[str, str]:
    if each.name == "stem":
        return ("conv1", "bn_conv1") if is_older else ("conv1_conv", "conv1_bn")
    _, stage, block, place = each.name.split("/")
    number = 0 if place == "shortcut" else int(place) + 1
    if is_older:
        name = f"{int(stage) + 2}{'abcdef'[int(block)]}_branch{('1', '2a', '2b', '2c')[number]}"
        return f"res{name}", f"bn{name}"
    name = f"conv{int(stage) + 2}_block{int(block) + 1}_{number}"
    return f"{name}_conv", f"{name}_bn"


def _from_hugging_face(folder: Path) -> tuple[Backbone, Arrays]:
    config = read_json_object(folder / "config.json")
    expected = {"model_type": "resnet", "hidden_act": "relu", "downsample_in_first_stage": False}
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise ValueError(f"its config's {key} is {config[key]!r}, and not {value!r}.")
    if len(config["depths"]) != 4:
        raise ValueError("it does not have four stages.")
    if not (folder / "model.safetensors").exists():
        raise KeyError("model.safetensors")
    backbone = Backbone(
        config["embedding_size"],
        tuple(config["depths"]),
        tuple(config["hidden_sizes"]),
        has_bottlenecks=config["layer_type"] == "bottleneck",
        strides_first=config.get("downsample_in_bottleneck", False),
        is_pretrained=True,
    )
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    stored = {name.removeprefix("resnet."): array for name, array in stored.items()}

    def read(each: Convolution) -> list[Any]:
        name = "embedder.embedder"
        if each.name != "stem":
            _, stage, block, place = each.name.split("/")
            part = place if place == "shortcut" else f"layer.{place}"
            name = f"encoder.stages.{stage}.layers.{block}.{part}"
        parts = ("weight", "bias", "running_mean", "running_var")
        kernel = stored[f"{name}.convolution.weight"].transpose(2, 3, 1, 0)
        return [kernel, *(stored[f"{name}.normalization.{part}"] for part in parts)]

    processor = folder / "preprocessor_config.json"
    pixels = read_json_object(processor) if processor.exists() else {}
    mean = 255 * np.array(pixels["image_mean"]) if "image_mean" in pixels else IMAGENET_MEAN
    scale = 1 / (255 * np.array(pixels.get("image_std", _IMAGENET_DEVIATION)))
    arrays = _with_frozen_norms(backbone, read, 1e-5)
    return backbone, arrays | {"pixels/mean": np.array(mean), "pixels/scale": scale}


def _with_frozen_norms(
    backbone: Backbone, read: Callable[[Convolution], list[Any]], epsilon: float
) -> Arrays:
    """`read` gives the kernel, and the batch norm's gamma, beta, mean and variance."""
    arrays: Arrays = {}
    for each in backbone.convolutions():
        kernel, gamma, beta, mean, variance = (np.float32(array) for array in read(each))
        if kernel.shape != (each.size, each.size, each.inputs, each.outputs):
            raise ValueError(f"the kernel of {each.name} has the shape {kernel.shape}.")
        scale = gamma / np.sqrt(variance + epsilon)
        parts = {"kernel": kernel, "scale": scale, "shift": beta - mean * scale}
        arrays |= {f"{each.name}/{part}": array for part, array in parts.items()}
    return arrays
