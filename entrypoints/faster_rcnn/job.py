"""The faster-rcnn job from its checked data to its end."""

import dataclasses
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainshed.checkpoints.recipes import (
    STARTING_WEIGHTS,
    TRAINING_DATA,
    Recipe,
    digest,
    digest_of_files,
)
from trainshed.contract.errors import JobError

from ..shared.horovod.ranks import Ranks
from ..shared.run import Run
from ..shared.training.checkpoints import Saves
from .architecture import BACKBONES, Architecture, Arrays, Backbone, new_backbone, new_heads
from .data import Data
from .declaration import DetectorOptions
from .detection import Detection
from .network import Network
from .original_job import wanted_precision
from .pretrained import read_backbone
from .schedule import last_step


def train_detector(run: Run, weights: Path | None, train: Data, validation: Data) -> None:
    options = run.options.read(DetectorOptions)
    ranks = Ranks(run, wanted_precision(options.fp16, options.precision))
    if not ranks.has_gpu:
        # With several threads, the gradient of crop_and_resize loses some of its additions.
        tf.config.experimental.enable_op_determinism()
        if options.fp16 and "fp16" in run.options.spelling and not options.precision:
            run.say("Hyperparameter 'fp16' applies to GPUs. precision=fp16 forces it on a CPU.")
    ranks.require_same((train.digest(), validation.digest()), "annotations or images")
    run.inputs[TRAINING_DATA] = digest([train.digest()])
    network = _build_network(run, weights, len(train.categories), ranks.dtype)
    saves = Saves(run, ranks, _recipe(run, network.architecture, train))
    Detection(run, ranks, saves, network, train, validation).run_to_end(("loss",))


def _recipe(run: Run, architecture: Architecture, train: Data) -> Recipe:
    options, images = run.options.read(DetectorOptions), len(train.examples)
    shape = dataclasses.asdict(architecture)
    return Recipe(
        identity={**shape.pop("backbone"), **shape, "list of category ids": list(train.categories)},
        choices={name: run.options.own[name] for name in run.model.result_options},
        examples_per_replica=options.batch_size_per_device,
        replicas=run.world_size,
        is_past_limit=lambda saved, per_step: saved.step > last_step(options, images, per_step),
    )


def _build_network(run: Run, weights: Path | None, categories: int, dtype: object) -> Network:
    options = run.options.read(DetectorOptions)
    backbone, arrays = _starting_backbone(run, weights)
    architecture = Architecture(
        backbone,
        pyramid_width=options.pyramid_width or (64 if options.backbone == "tiny" else 256),
        classes=categories + 1,
        has_conv_head=options.use_conv,
        has_head_norms=options.use_rcnn_bn,
        anchor_size=options.anchor_size,
    )
    variables = {
        name: tf.Variable(np.float32(array), trainable=architecture.is_trained(name))
        for name, array in (arrays | new_heads(architecture, options.seed)).items()
    }
    return Network(architecture, variables, dtype)


def _starting_backbone(run: Run, weights: Path | None) -> tuple[Backbone, Arrays]:
    options = run.options.read(DetectorOptions)
    named = BACKBONES[options.backbone or "resnet50"]
    if not weights:
        run.say("There is no 'weights' channel, so the backbone starts from scratch.")
        return named, new_backbone(named, options.seed)
    backbone, arrays = read_backbone(weights)
    if run.is_main:
        file = weights / "model.safetensors" if weights.is_dir() else weights
        run.inputs[STARTING_WEIGHTS] = digest_of_files([file])
    plain = dataclasses.replace(backbone, strides_first=False, is_pretrained=False)
    if options.backbone and plain != named:
        raise JobError(
            f"Hyperparameter 'backbone' is {options.backbone}, but {weights} is another ResNet. "
            "Leave out one of the two."
        )
    run.say(f"The backbone starts from {weights}. Its norms, stem and first stage are frozen.")
    return backbone, arrays
