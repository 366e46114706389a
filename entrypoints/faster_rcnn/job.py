"""The faster-rcnn job from its checked data to its end."""

import contextlib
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

from ..shared.horovod.loop import Loop, Schedule
from ..shared.horovod.optimizers import Momentum
from ..shared.horovod.ranks import Ranks
from ..shared.horovod.update import Update
from ..shared.run import Run
from ..shared.training.checkpoints import Saves
from .architecture import BACKBONES, Architecture, Arrays, Backbone, new_backbone, new_heads
from .batches import steps_per_epoch
from .data import Data
from .detection import Detection
from .network import Network
from .pretrained import read_backbone


def train_detector(run: Run, weights: Path | None, train: Data, validation: Data) -> None:
    own = run.options.own
    ranks = Ranks(run, own["precision"] or (None if own["fp16"] else "fp32"))
    if not ranks.has_gpu:
        # With several threads, the gradient of crop_and_resize loses some of its additions.
        tf.config.experimental.enable_op_determinism()
        if own["fp16"] and "fp16" in run.options.spelling and not own["precision"]:
            run.say("Hyperparameter 'fp16' applies to GPUs. precision=fp16 forces it on a CPU.")
    ranks.require_same((train.digest(), validation.digest()), "annotations or images")
    run.inputs[TRAINING_DATA] = digest([train.digest()])
    network = _build_network(run, weights, len(train.categories), ranks.dtype)
    saves = Saves(run, ranks, _recipe(run, network.architecture, train))
    task = Detection(run, ranks, network, train, validation, saves.examples_per_step)
    is_trained = network.architecture.is_trained
    optimizer = Momentum(
        {name: each for name, each in network.variables.items() if is_trained(name)}
    )
    # XLA would compile anew for each image size and each number of proposals.
    update = Update(
        ranks, optimizer, task.measure, own["max-grad-norm"], False, task.reader.signature
    )
    epoch = task.reader.steps_per_epoch
    schedule = Schedule(
        last=_last_step(run, train, saves.examples_per_step),
        log=own["log-frequency"],
        evaluate=own["validate-frequency"] or epoch,
        save=own["checkpoint-frequency"] or epoch,
        save_minutes=own["checkpoint-minutes"],
    )
    run.say(
        f"An epoch has {epoch:,} steps of {task.examples_per_step} images. "
        f"Training takes {schedule.last:,} steps."
    )
    loop = Loop(run, ranks, task, network.variables, optimizer, update, schedule, saves)
    with contextlib.closing(loop.metrics):
        scores = loop.train()
        loop.metrics.write_results(loop.step, ("loss",), scores)
    ranks.leave()


def _recipe(run: Run, architecture: Architecture, train: Data) -> Recipe:
    own, shape = run.options.own, dataclasses.asdict(architecture)
    return Recipe(
        identity={**shape.pop("backbone"), **shape, "list of category ids": list(train.categories)},
        choices={name: own[name] for name in run.model.result_options},
        examples_per_replica=own["batch-size-per-device"],
        replicas=run.world_size,
        is_past_limit=lambda saved, per_step: saved.step > _last_step(run, train, per_step),
    )


def _last_step(run: Run, train: Data, per_step: int) -> int:
    own = run.options.own
    return int(own["max-steps"] or own["epochs"] * steps_per_epoch(train, per_step))


def _build_network(run: Run, weights: Path | None, categories: int, dtype: object) -> Network:
    own = run.options.own
    backbone, arrays = _starting_backbone(run, weights)
    architecture = Architecture(
        backbone,
        pyramid_width=own["pyramid-width"] or (64 if own["backbone"] == "tiny" else 256),
        classes=categories + 1,
        has_conv_head=own["use-conv"],
        has_head_norms=own["use-rcnn-bn"],
        anchor_size=own["anchor-size"],
    )
    variables = {
        name: tf.Variable(np.float32(array), trainable=architecture.is_trained(name))
        for name, array in (arrays | new_heads(architecture, own["seed"])).items()
    }
    return Network(architecture, variables, dtype)


def _starting_backbone(run: Run, weights: Path | None) -> tuple[Backbone, Arrays]:
    own = run.options.own
    named = BACKBONES[own["backbone"] or "resnet50"]
    if not weights:
        run.say("There is no 'weights' channel, so the backbone starts from scratch.")
        return named, new_backbone(named, own["seed"])
    backbone, arrays = read_backbone(weights)
    if run.is_main:
        file = weights / "model.safetensors" if weights.is_dir() else weights
        run.inputs[STARTING_WEIGHTS] = digest_of_files([file])
    plain = dataclasses.replace(backbone, strides_first=False, is_pretrained=False)
    if own["backbone"] and plain != named:
        raise JobError(
            f"Hyperparameter 'backbone' is {own['backbone']}, but {weights} is another ResNet. "
            "Leave out one of the two."
        )
    run.say(f"The backbone starts from {weights}. Its norms, stem and first stage are frozen.")
    return backbone, arrays
