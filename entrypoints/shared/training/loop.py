"""The training loop. A run can stop after any step, and go on exactly as if it had not."""

import shutil
import time
from pathlib import Path

from ..agreement import Agreement
from ..metrics import HISTORY, Metrics, require_finite
from ..run import Run, Stopped
from .checkpoints import Saves
from .pacing import Pace
from .position import POSITION
from .trainable import Evaluation, Trainable, Votes

_MUST_BE_FINITE = {"loss": "training loss", "grad_norm": "gradient's norm"}


class Loop:
    def __init__(self, run: Run, ranks: Agreement, model: Trainable, saves: Saves) -> None:
        self._run, self._ranks, self._model, self._saves = run, ranks, model, saves
        self._clock = run.clock
        self.position = model.position
        self.metrics = self._resume()
        self.pace = Pace()
        """Of all the steps that this process has taken."""
        self._window_pace = Pace()
        self._is_saved = saves.resumed_from is not None
        self._saved_at = time.monotonic()

    @property
    def step(self) -> int:
        return self.position.step

    def train(self) -> None:
        """Leaves the model folder, also on a stop."""
        self._clock.turn_to("other")
        with self._run.noting_stop():
            try:
                self._take_steps()
                self._finish()
            except Stopped:
                self._run.say(f"Stopping at step {self.step}.")
                if self._model.schedule.saves_on_stop:
                    self._save()
                self._export()
                raise
            self._export()

    def evaluate(self) -> Evaluation:
        with self._clock.spending("evaluating"):
            evaluation = self._model.evaluate()
        self.metrics.log(self.step, evaluation.values)
        self._clock.report()
        return evaluation

    def _take_steps(self) -> None:
        self._close_step()  # A stop may have come between a step and its evaluation.
        while not (ending := self._ending()):
            votes = self._take_step()
            due = self._model.due(self.step)
            if due.log:
                self._log_window()
            if votes.stop:
                raise Stopped
            self._close_step()
            if due.save or votes.save:
                self._save()
        self._run.say(f"Training ends at step {self.step}: {ending}.")

    def _finish(self) -> None:
        if self._model.schedule.saves_at_end:
            self._save()
        # These come after the checkpoint, since a run with a higher limit would not do them.
        self._log_window()
        if self._model.schedule.evaluates_at_end:
            self._judge_step()
        self._model.require_equal_weights()

    def _ending(self) -> str | None:
        goal = self._model.goal
        if goal and 0 < goal.patience <= self.position.evaluations_without_gain:
            return "evaluation has stopped improving"
        return self._model.ending(self.step)

    def _take_step(self) -> Votes:
        step, began = self.step + 1, time.monotonic()
        with self._clock.spending("data"):
            batches = self._model.next_batches(step)
        now = time.monotonic()
        is_save_overdue = 0 < 60 * self._model.schedule.save_minutes <= now - self._saved_at
        own = Votes(stop=self._run.stop_requested, save=is_save_overdue)
        with self._clock.spending("computing"):
            outcome = self._model.take_step(batches, step, own)
        with self._clock.spending("waiting"):
            votes = outcome.votes or Votes(*self._ranks.any(*own))
        for name, words in _MUST_BE_FINITE.items():
            require_finite(words, outcome.values.get(name, 0), step)
        if outcome.is_counted:
            self.position.step = step
            self.position.add_to_window(outcome.values)
        else:  # It may have ended an epoch, whose evaluation is then still to come.
            self.position.evaluated_step = -1
        for pace in (self.pace, self._window_pace):
            pace.add(outcome.samples, outcome.tokens, time.monotonic() - began, now - began)
        self._is_saved = False
        self._run.report_step(self.step)
        self._clock.flops += outcome.flops
        self._clock.report()
        return votes

    def _close_step(self) -> None:
        is_due = self._model.due(self.step).evaluate
        self._model.finish_step(self._judge_step() if is_due else None)

    def _judge_step(self) -> float | None:
        """Evaluates a step once, and keeps its weights if they are the best so far."""
        if self.position.evaluated_step == self.step:
            return None
        score, goal = self.evaluate().score, self._model.goal
        self.position.evaluated_step = self.step
        self._is_saved = False
        if goal and score is not None and self.position.note_score(score, goal):
            with self._clock.spending("saving"):
                self._model.keep_as_best()
        return score

    def _log_window(self) -> None:
        if not self.position.window:
            return
        values = self._model.figures(self.position.take_means())
        rates = self._window_pace.rates()
        values |= {name: rates[name] for name in rates if name in self._run.model.metrics}
        values |= self.metrics.progress(self.step, self._model.schedule.last)
        self.metrics.log(self.step, values)
        self._window_pace = Pace()

    def _save(self) -> None:
        if self._is_saved:
            return
        with self._clock.spending("saving"):
            folder = self._saves.store.save(self.step, self._write_checkpoint)
        if folder:
            self._run.say(f"Saved the checkpoint {folder}.")
        self._is_saved, self._saved_at = True, time.monotonic()
        self._clock.report()

    def _write_checkpoint(self, folder: Path) -> None:
        self._model.save(folder)
        if self._run.is_main:
            (folder / POSITION).write_text(self.position.to_json())
            self.metrics.copy_history(folder)

    def _export(self) -> None:
        with self._clock.spending("saving"):
            self._model.export(self._run.model_folder)
            self._ranks.wait_for_all()

    def _resume(self) -> Metrics:
        saves, position, goal = self._saves, self.position, self._model.goal
        if not saves.checkpoint:
            return Metrics(self._run, position.step, None)
        self._run.say(f"Resuming from {saves.resumed_from}.")
        position.load(saves.checkpoint.read(POSITION))
        position.step = saves.checkpoint.step
        if saves.changed:
            position.evaluations_without_gain = 0
        if goal and saves.changed.intersection(goal.judged_by):
            position.best_score, position.best_step, position.evaluated_step = None, 0, -1
        self._model.load(saves)
        history = saves.fetch([HISTORY] if self._run.is_main else [])
        metrics = Metrics(self._run, position.step, history)
        self._ranks.on_each_host(lambda: shutil.rmtree(saves.copies, ignore_errors=True))
        return metrics
