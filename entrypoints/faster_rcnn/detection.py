"""Detection as the training loop sees it: batches, losses, evaluation and the export."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ..shared.horovod.optimizers import Momentum
from ..shared.horovod.ranks import Ranks
from ..shared.horovod.training import Training
from ..shared.horovod.update import Batch, Update
from ..shared.run import Run, Stopped
from ..shared.training.checkpoints import Saves
from ..shared.training.pacing import Schedule
from ..shared.training.trainable import Evaluation
from .batches import Batches, Scaling
from .data import Data
from .declaration import DetectorOptions
from .detector import Detector
from .evaluation import Detections, draw, score
from .images import read_image
from .losses import batch_losses
from .network import Network
from .schedule import last_step, learning_rate

_PICTURES = 8
_REFERENCE_SHAPE = 1333 / 800


class Detection(Training):
    def __init__(
        self, run: Run, ranks: Ranks, saves: Saves, network: Network, train: Data, validation: Data
    ):
        self._options = options = run.options.read(DetectorOptions)
        self._network, self._validation = network, validation
        self._per_step = saves.examples_per_step
        long_side = options.max_image_size or round(options.image_size * _REFERENCE_SHAPE)
        scaling = Scaling(options.image_size, long_side)
        self._batches = Batches(train, scaling, options, run.rank, run.world_size, self._per_step)
        # In float32, so that the saved model also runs on a CPU, and scores as it did here.
        exact = dataclasses.replace(network, dtype=tf.float32)
        self._detector = Detector(exact, scaling, options.proposals, train.categories)

        optimizer = Momentum({n: each for n, each in network.variables.items() if each.trainable})
        # XLA would compile anew for each image size and each number of proposals.
        use_xla, signature = False, self._batches.signature
        update = Update(
            run, ranks, optimizer, self._measure, options.max_grad_norm, use_xla, signature
        )
        epoch = self._batches.steps_per_epoch
        schedule = Schedule(
            last=last_step(options, len(train.examples), self._per_step),
            log=options.log_frequency,
            evaluate=options.validate_frequency or epoch,
            save=options.checkpoint_frequency or epoch,
            save_minutes=options.checkpoint_minutes,
        )
        run.say(
            f"An epoch has {epoch:,} steps of {self._per_step} images. "
            f"Training takes {schedule.last:,} steps."
        )
        super().__init__(run, ranks, saves, network.variables, update, schedule)

    def batches(self, step: int) -> Sequence[Batch]:
        return self._batches.for_step(step)

    def learning_rate(self, step: int) -> float:
        return learning_rate(self._options, step, self._per_step, self._batches.steps_per_epoch)

    def evaluate(self) -> Evaluation:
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
            return Evaluation({})
        for index in range(min(_PICTURES, len(examples))):
            name = f"{index}-{examples[index].path.stem}.jpg"
            draw(examples[index], found[index], run.output_folder / "pictures" / name)
        scores = score(self._validation, found) | {"samples": len(found)}
        return Evaluation({f"eval_{name}": value for name, value in scores.items()})

    def export(self, folder: Path) -> None:
        if self._run.is_main:
            self._detector.save(folder)

    def _measure(self, batch: Batch) -> dict[str, Any]:
        sums = batch_losses(self._network, batch, self._options, self._ranks.sum)
        losses = {name: value / self._per_step for name, value in sums.items()}
        return {"loss": tf.add_n(list(losses.values())), **losses}
