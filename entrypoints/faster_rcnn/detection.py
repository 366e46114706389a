"""Detection as the training loop sees it: batches, losses, evaluation and the export."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ..shared.horovod.ranks import Ranks
from ..shared.horovod.update import Batch
from ..shared.run import Run, Stopped
from .batches import Batches, Scaling
from .data import Data
from .detector import Detector
from .images import read_image
from .losses import batch_losses
from .network import Network
from .pictures import draw
from .schedule import learning_rate
from .scoring import Detections, score

_PICTURES = 8
_REFERENCE_SHAPE = 1333 / 800


class Detection:
    def __init__(
        self, run: Run, ranks: Ranks, network: Network, train: Data, validation: Data, per_step: int
    ):
        self._run, self._ranks, self._network, self._validation = run, ranks, network, validation
        self._own = own = run.options.own
        long_side = own["max-image-size"] or round(own["image-size"] * _REFERENCE_SHAPE)
        scaling = Scaling(own["image-size"], long_side)
        self.reader = Batches(train, scaling, own, run.rank, run.world_size, per_step)
        self.examples_per_step = per_step
        # In float32, so that the saved model also runs on a CPU, and scores as it did here.
        exact = dataclasses.replace(network, dtype=tf.float32)
        self._detector = Detector(exact, scaling, own["proposals"], train.categories)

    def batches(self, step: int) -> Sequence[Batch]:
        return self.reader.for_step(step)

    def learning_rate(self, step: int) -> float:
        return learning_rate(self._own, step, self.examples_per_step, self.reader.steps_per_epoch)

    def measure(self, batch: Batch) -> dict[str, Any]:
        sums = batch_losses(self._network, batch, self._own, self._ranks.sum)
        losses = {name: value / self.examples_per_step for name, value in sums.items()}
        return {"loss": tf.add_n(list(losses.values())), **losses}

    def evaluate(self) -> dict[str, float]:
        run, examples = self._run, self._validation.examples
        own: dict[int, Detections] = {}
        for index in range(run.rank, len(examples), run.world_size):
            if run.stop_requested:  # A whole evaluation can outlast the time to save.
                break
            image = np.asarray(read_image(examples[index].path, examples[index].orientation))
            own[index] = {name: each.numpy() for name, each in self._detector.detect(image).items()}
        found = {index: each for part in self._ranks.gather(own) for index, each in part.items()}
        if len(found) < len(examples):
            raise Stopped
        if not run.is_main:
            return {}
        for index in range(min(_PICTURES, len(examples))):
            name = f"{index}-{examples[index].path.stem}.jpg"
            draw(examples[index], found[index], run.output_folder / "pictures" / name)
        return score(self._validation, found) | {"samples": len(found)}

    def export(self, folder: Path) -> None:
        self._detector.save(folder)

    def describe_weights(self, folder: Path) -> None:
        """The manifest has the categories."""
