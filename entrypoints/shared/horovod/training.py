"""A TensorFlow model as the training loop sees it. A subclass gives batches, rates and scores."""

import contextlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.numpy

from ..run import Run, Stopped
from ..training.checkpoints import Saves
from ..training.loop import Loop
from ..training.pacing import Due, Schedule
from ..training.position import Position
from ..training.trainable import Outcome, Trainable, Votes
from .ranks import Ranks
from .update import Batch, Update

WEIGHTS = "weights.safetensors"
_OPTIMIZER = "optimizer.safetensors"


class Training(Trainable):
    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        saves: Saves,
        variables: Mapping[str, Any],
        update: Update,
        schedule: Schedule,
    ) -> None:
        self.schedule, self.position = schedule, Position(loss_scale=update.loss_scale)
        self._run, self._ranks, self._saves, self._update = run, ranks, saves, update
        self._files = {WEIGHTS: variables, _OPTIMIZER: update.optimizer.state}
        self._reader = ThreadPoolExecutor(1)
        self._coming: Future[Sequence[Batch]] | None = None

    @abstractmethod
    def batches(self, step: int) -> Sequence[Batch]:
        """This rank's, for that step. It runs in a thread, one step ahead."""

    @abstractmethod
    def learning_rate(self, step: int) -> float: ...

    def flops(self, batch: Batch) -> float:
        """Of training on it, where a formula gives them."""
        return 0

    def run_to_end(self, logged_results: tuple[str, ...] = ()) -> None:
        """results.json gets those figures of the log, and the scores of the finished model."""
        loop = Loop(self._run, self._ranks, self, self._saves)
        # Only rank 0 has read the starting weights, or the checkpoint.
        for variables in self._files.values():
            self._ranks.copy_from_main(variables.values())
        with contextlib.closing(loop.metrics):
            try:
                loop.train()
            except Stopped:
                self._ranks.leave()
                raise
            values = loop.evaluate().values
            scores = {name.removeprefix("eval_"): value for name, value in values.items()}
            loop.metrics.write_results(loop.step, logged_results, scores)
        self._ranks.leave()

    def due(self, step: int) -> Due:
        """The last step is evaluated only once the model is safely written."""
        due = self.schedule.due(step)
        return due._replace(evaluate=due.evaluate and step < self.schedule.last)

    def next_batches(self, step: int) -> Sequence[Batch]:
        present = self._coming or self._reader.submit(self.batches, step)
        self._coming = self._reader.submit(self.batches, step + 1)
        return present.result()

    def take_step(self, batches: Sequence[Batch], step: int, votes: Votes) -> Outcome:
        values, tally = self._update(batches, self.learning_rate(step), step, votes)
        flops = sum(map(self.flops, batches))
        return Outcome(values, samples=self._saves.examples_per_step, votes=tally, flops=flops)

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        rate = self.learning_rate(self.position.step)
        return means | {"learning_rate": rate, "traces": self._update.traces}

    def save(self, folder: Path) -> None:
        self.position.loss_scale = self._update.loss_scale
        if self._run.is_main:
            for file, variables in self._files.items():
                arrays = {name: each.numpy() for name, each in variables.items()}
                (folder / file).write_bytes(safetensors.numpy.save(arrays))

    def load(self, saves: Saves) -> None:
        if self._update.loss_scale != 1:
            self._update.loss_scale = self.position.loss_scale
        files = self._files if self._run.is_main else {}
        folder = saves.fetch(files)
        for file, variables in files.items():
            stored = safetensors.numpy.load_file(folder / file)
            for name in stored.keys() & variables.keys():
                variables[name].assign(stored[name])

    def require_equal_weights(self) -> None:
        self._ranks.require_equal_weights(self._files[WEIGHTS].values())
