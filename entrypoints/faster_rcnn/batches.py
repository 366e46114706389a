"""Training batches, which are a function of the seed and the step alone."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from ..shared.horovod.update import Batch
from .data import Data, Example
from .declaration import DetectorOptions
from .images import read_image
from .schedule import steps_per_epoch

CANVAS_MULTIPLE = 32
"""The backbone's stride, so that each level of the pyramid is exactly half of the last."""
CROWD, PADDING = -1, 0
"""In a batch's "classes", where the categories count from 1."""


@dataclass(frozen=True)
class Scaling:
    short_side: int
    long_side: int

    def size(self, width: int, height: int) -> tuple[int, int]:
        factor = min(self.short_side / min(width, height), self.long_side / max(width, height))
        return max(1, round(width * factor)), max(1, round(height * factor))


class Batches:
    def __init__(
        self,
        data: Data,
        scaling: Scaling,
        options: DetectorOptions,
        rank: int,
        world_size: int,
        per_step: int,
    ) -> None:
        self._examples, self._scaling = data.examples, scaling
        self._ids = np.array(list(data.categories))
        self._seed, self._flip_probability = options.seed, options.flip_probability
        # A step keeps its size when a job resumes on other ranks. Each then has more batches, or
        # smaller ones.
        self._count = min(options.batch_size_per_device, math.ceil(per_step / world_size))
        at_once = self._count * world_size
        self._firsts = [start + rank * self._count for start in range(0, per_step, at_once)]
        self.per_step = per_step
        self.steps_per_epoch = steps_per_epoch(len(data.examples), per_step)
        self._order = functools.lru_cache(1)(self._epoch_order)
        self._readers = ThreadPoolExecutor(self._count)

    @property
    def signature(self) -> dict[str, Any]:
        """Open in every size that varies, so that the step is traced once."""
        return {
            "images": tf.TensorSpec([self._count, None, None, 3], tf.uint8),
            "sizes": tf.TensorSpec([self._count, 2], tf.float32),
            "boxes": tf.TensorSpec([self._count, None, 4], tf.float32),
            "classes": tf.TensorSpec([self._count, None], tf.int32),
            "seeds": tf.TensorSpec([self._count, 2], tf.int64),
            "present": tf.TensorSpec([self._count], tf.float32),
        }

    def for_step(self, step: int) -> list[Batch]:
        return [self._batch(step, first) for first in self._firsts]

    def _batch(self, step: int, first: int) -> Batch:
        """Rows past the step's end are repeats, with a `present` of 0."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        everyone = [self._examples[index] for index in self._order(epoch)[place]]
        random = np.random.default_rng([self._seed, 1, step])
        flips = random.random(self.per_step) < self._flip_probability
        seeds = random.integers(2**31, size=(self.per_step, 2))
        places = np.arange(first, first + self._count)
        mine = places % self.per_step
        examples = [everyone[place] for place in mine]
        # Padding shows in the features, so it must not depend on how the ranks divide the step.
        # That costs little, since all wait for the rank with the largest image anyway.
        sizes = np.array([self._scaling.size(*each.size) for each in everyone])
        width, height = -(-sizes.max(0) // CANVAS_MULTIPLE) * CANVAS_MULTIPLE
        most = max(1, *(len(each.boxes) for each in examples))
        batch = {
            "images": np.zeros((self._count, height, width, 3), np.uint8),
            "sizes": sizes[mine].astype(np.float32),
            "boxes": np.zeros((self._count, most, 4), np.float32),
            "classes": np.full((self._count, most), PADDING, np.int32),
            "seeds": seeds[mine],
            "present": (places < self.per_step).astype(np.float32),
        }
        fill = functools.partial(self._fill, batch)
        list(self._readers.map(fill, range(self._count), examples, flips[mine]))
        return batch

    def _epoch_order(self, epoch: int) -> Any:
        """Wide and tall images go into different steps. The last step is filled with repeats."""
        random = np.random.default_rng([self._seed, 0, epoch])
        shuffled = random.permutation(len(self._examples))
        is_tall = [each.size[0] < each.size[1] for each in self._examples]
        grouped = shuffled[np.argsort(np.array(is_tall)[shuffled], kind="stable")]
        steps = np.resize(grouped[::-1], (self.steps_per_epoch, self.per_step))
        return steps[random.permutation(len(steps))]

    def _fill(self, batch: Batch, row: int, example: Example, flip: bool) -> None:
        width, height = size = self._scaling.size(*example.size)
        image = read_image(example.path, example.orientation)
        image = image.resize(size, Image.Resampling.BILINEAR)
        kept = example.has_extent()
        boxes = example.corners()[kept] * np.tile(np.divide(size, example.size), 2)
        if flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        classes = np.where(
            example.is_crowd, CROWD, 1 + np.searchsorted(self._ids, example.categories)
        )
        batch["images"][row, :height, :width] = image
        batch["boxes"][row, : len(boxes)] = boxes
        batch["classes"][row, : len(boxes)] = classes[kept]
