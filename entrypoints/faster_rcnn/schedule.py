"""How many steps training takes, and the learning rate of each."""

import math

from .declaration import DetectorOptions

_REFERENCE_BATCH = 8
_DROP_EPOCHS = (8, 10)
_COSINE_EPOCHS = 12


def steps_per_epoch(images: int, per_step: int) -> int:
    return math.ceil(images / per_step)


def last_step(options: DetectorOptions, images: int, per_step: int) -> int:
    return options.max_steps or options.epochs * steps_per_epoch(images, per_step)


def learning_rate(options: DetectorOptions, step: int, per_step: int, epoch_steps: int) -> float:
    peak = options.base_learning_rate * per_step / _REFERENCE_BATCH
    done, warm_up = step - 1, options.warmup_steps
    if done < warm_up:
        first = peak / options.warmup_init_lr_scale
        return first + (peak - first) * done / warm_up
    epochs = (done - warm_up) / (options.schedule_epoch_steps or epoch_steps)
    if options.schedule == "cosine":
        return peak * (1 + math.cos(math.pi * (epochs / _COSINE_EPOCHS % 1))) / 2
    drops = sum(epochs >= drop for drop in _DROP_EPOCHS)
    return peak * math.pow(0.1, drops)
