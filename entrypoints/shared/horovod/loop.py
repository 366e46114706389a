"""The training loop. A run can stop after any step, and go on exactly as if it had not."""

import json
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import safetensors.numpy

from ..metrics import Metrics, require_finite
from ..pacing import SaveTimer, Speed, Window, add_step, take_means
from ..run import Run, Stopped
from ..training.checkpoints import Saves
from .optimizers import Optimizer
from .ranks import Ranks
from .update import Batch, Update

WEIGHTS = "weights.safetensors"
_OPTIMIZER = "optimizer.safetensors"
_POSITION = "position.json"


class Task(Protocol):
    examples_per_step: int

    def batches(self, step: int) -> Sequence[Batch]:
        """This rank's, for that step. It runs in a thread, one step ahead."""

    def learning_rate(self, step: int) -> float: ...

    def evaluate(self) -> dict[str, float]:
        """All ranks call this together."""

    def export(self, folder: Path) -> None: ...

    def describe_weights(self, folder: Path) -> None:
        """Adds to a checkpoint what its weights would mean nothing without."""


@dataclass(frozen=True)
class Schedule:
    """In steps, but for the minutes."""

    last: int
    log: int
    evaluate: int
    save: int
    save_minutes: float


@dataclass
class _Position:
    step: int = 0
    evaluated_step: int = 0
    loss_scale: float = 1.0
    window: Window = field(default_factory=dict)


class Loop:
    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        task: Task,
        variables: Mapping[str, Any],
        optimizer: Optimizer,
        update: Update,
        schedule: Schedule,
        saves: Saves,
    ):
        self._run, self._ranks, self._task = run, ranks, task
        self._update, self._schedule = update, schedule
        self._files = {WEIGHTS: variables, _OPTIMIZER: optimizer.state}
        self._saves = saves
        self._position = _Position(loss_scale=update.loss_scale)
        self.metrics = self._restore()
        self._timer = SaveTimer(schedule.save_minutes, self.step)
        self._speed, self._waited_seconds = Speed(), 0.0

    @property
    def step(self) -> int:
        return self._position.step

    def train(self) -> dict[str, float]:
        """Leaves the model folder, also on a stop. Returns the final evaluation."""
        with self._run.noting_stop():
            try:
                self._take_steps()
            except Stopped:
                self._run.say(f"Stopping at step {self.step}.")
                self._save()
                self._export()
                self._ranks.leave()
                raise
            self._save()
            # After the checkpoint, since a run with a higher limit would not do this.
            self._log_window()
            self._ranks.require_equal_weights(self._files[WEIGHTS].values())
            self._export()
            self._ranks.wait_for_all()
        return self._evaluate()

    def _take_steps(self) -> None:
        schedule, position = self._schedule, self._position
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self._task.batches, self.step + 1)
            while self.step < schedule.last:
                if self.step % schedule.evaluate == 0 and position.evaluated_step != self.step:
                    self._evaluate()
                began, step, batches = time.monotonic(), self.step + 1, coming.result()
                self._waited_seconds += time.monotonic() - began
                coming = reader.submit(self._task.batches, step + 1)
                rate = self._task.learning_rate(step)
                values, (must_stop, is_overdue) = self._update(
                    batches, rate, step, self._run.stop_requested, self._timer.is_overdue
                )
                require_finite("training loss", values["loss"], step)
                require_finite("gradient's norm", values["grad_norm"], step)
                position.step = step
                self._run.report_step(step)
                add_step(position.window, values)
                self._speed.add(self._task.examples_per_step, began)
                if step % schedule.log == 0:
                    self._log_window()
                if must_stop:
                    raise Stopped
                if is_overdue or step % schedule.save == 0:
                    self._save()

    def _log_window(self) -> None:
        if not (values := take_means(self._position.window)):
            return
        values["learning_rate"] = self._task.learning_rate(self.step)
        if speed := self._speed.reported_as("samples_per_second"):
            waited = 100 * self._waited_seconds / self._speed.seconds
            values |= speed | {"input_wait_percent": waited, "traces": self._update.traces}
        self.metrics.log(self.step, values | self.metrics.progress(self.step, self._schedule.last))
        self._speed, self._waited_seconds = Speed(), 0.0

    def _evaluate(self) -> dict[str, float]:
        scores = self._task.evaluate()
        self.metrics.log(self.step, {f"eval_{name}": value for name, value in scores.items()})
        self._position.evaluated_step = self.step
        return scores

    def _export(self) -> None:
        if self._run.is_main:
            self._task.export(self._run.model_folder)

    def _save(self) -> None:
        if self._timer.saved_step != self.step:
            self._position.loss_scale = self._update.loss_scale
            self._saves.save(self.step, self._write_checkpoint)
        self._timer.note_saved(self.step)

    def _write_checkpoint(self, folder: Path) -> None:
        for file, variables in self._files.items():
            arrays = {name: each.numpy() for name, each in variables.items()}
            (folder / file).write_bytes(safetensors.numpy.save(arrays))
        self._task.describe_weights(folder)
        (folder / _POSITION).write_text(json.dumps(asdict(self._position)))
        self.metrics.copy_history(folder)

    def _restore(self) -> Metrics:
        folder = self._saves.resumed_from if self._run.is_main else None
        if folder:
            self._run.say(f"Resuming from {folder}.")
            self._position = _Position(**json.loads((folder / _POSITION).read_text()))
            for file, variables in self._files.items():
                stored = safetensors.numpy.load_file(folder / file)
                for name in stored.keys() & variables.keys():
                    variables[name].assign(stored[name])
        self._position = self._ranks.from_main(self._position)
        if self._update.loss_scale != 1:
            self._update.loss_scale = self._position.loss_scale
        self._ranks.copy_from_main(each for own in self._files.values() for each in own.values())
        return Metrics(self._run, self.step, folder)
