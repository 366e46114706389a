"""The training loop around fairseq's Trainer. A run can stop after any update and go on exactly."""

import math
import time
from typing import Any

from fairseq.data import iterators
from fairseq.logging import metrics as fairseq_metrics
from fairseq.logging import progress_bar

from trainshed.contract.errors import JobError

from ..shared.metrics import Metrics, diverged, require_finite
from ..shared.pacing import SaveTimer, Speed
from ..shared.run import Run, Stopped
from ..shared.torch_ranks import Ranks
from .state import State
from .validation import validate

_WINDOW = "train_inner"
"""fairseq's name for the meters that average over one log interval."""
_LOGGED_METERS = ("loss", "nll_loss", "gnorm")


class Loop:
    def __init__(self, run: Run, ranks: Ranks, trainer: Any, state: State, metrics: Metrics):
        self._run = run
        self._ranks = ranks
        self._trainer = trainer
        self._cfg = trainer.cfg
        self._state = state
        self._position = state.position
        self._metrics = metrics
        self._last_step: float = self._cfg.optimization.max_update or math.inf
        minutes = run.options.own["checkpoint-minutes"]
        self._timer = SaveTimer(minutes, self.step if state.resumed_from else -1)
        self._save_is_overdue = False
        self._speed = Speed()

    @property
    def step(self) -> int:
        return int(self._trainer.get_num_updates())

    def train(self) -> None:
        try:
            if self._position.step_is_open:
                self._close_step()
            while not (ending := self._ending()):
                self._train_epoch()
            self._run.say(f"Training ends at step {self.step}: {ending}.")
            if self._timer.saved_step != self.step:
                self._save()
            # These come after the checkpoint, since a run with a higher limit would not do them.
            self._log_window()
            if self._position.validated_step != self.step and self._validation_is_on():
                self._validate()
        except Stopped:
            self._run.say(f"Stopping at step {self.step}.")
            if self._timer.saved_step != self.step:
                self._save()
            raise

    def _ending(self) -> str | None:
        limits, position = self._cfg.optimization, self._position
        if 0 < limits.max_update <= self.step:
            return "max-update is reached"
        if 0 < limits.max_epoch < position.epoch:
            return "max-epoch is reached"
        if 0 < self._cfg.checkpoint.patience <= position.validations_without_gain:
            return "validation has stopped improving (patience)"
        # Only an update makes the ranks agree on the time.
        may_look_at_clock = limits.stop_time_hours > 0 and self.step != self._metrics.first_step
        if may_look_at_clock and self._trainer.cumulative_training_time() > (
            3600 * limits.stop_time_hours
        ):
            return "stop-time-hours is reached"
        between_epochs = position.batches == 0 and position.epoch > 1
        if between_epochs and self._trainer.get_lr() <= limits.stop_min_lr:
            warm_up = getattr(self._cfg.lr_scheduler, "warmup_updates", 0)
            if self.step > warm_up:
                return f"the learning rate has sunk to min-lr, {limits.stop_min_lr:g}"
        return None

    def _train_epoch(self) -> None:
        position = self._position
        batches = self._batches()
        updates = iterators.GroupedIterator(
            batches, self._update_freq(position.epoch), self._cfg.optimization.skip_remainder_batch
        )
        if not updates.has_next():
            if not position.batches:
                raise JobError("Hyperparameter 'skip-remainder-batch' leaves no batch to train on.")
            position.epoch_is_over = True
            self._close_step()
            return
        self._estimate_last_step(updates, len(batches))
        self._trainer.begin_epoch(position.epoch)
        bar = self._progress_bar(updates)
        started = time.monotonic()
        for samples in bar:
            self._speed.add(self._update(samples), started)
            position.batches, position.epoch_is_over = batches.n, not updates.has_next()
            position.step_is_open = True
            if self.step % self._cfg.common.log_interval == 0:
                bar.log(fairseq_metrics.get_smoothed_values(_WINDOW), tag=_WINDOW, step=self.step)
                self._log_window()
            self._agree_to_go_on()
            self._close_step()
            if self._ending():
                return
            started = time.monotonic()

    def _batches(self) -> Any:
        """What is left of the current epoch."""
        cfg, position, task = self._cfg, self._position, self._trainer.task
        is_loaded = cfg.dataset.train_subset in task.datasets
        epochs = self._trainer.get_train_iterator(position.epoch, load_dataset=not is_loaded)
        shuffle = position.epoch > cfg.dataset.curriculum
        # With that option, fairseq's own way of jumping ahead ends the epoch too soon.
        if not cfg.optimization.skip_remainder_batch and 0 < position.batches < len(epochs):
            place = {"epoch": position.epoch, "iterations_in_epoch": position.batches}
            epochs.load_state_dict({"version": 2, "shuffle": shuffle, **place})
        batches = epochs.next_epoch_itr(shuffle=shuffle)
        return batches.skip(min(position.batches, len(batches)) - batches.n)

    def _update(self, samples: list[Any]) -> float:
        """Returns the tokens that it trained on."""
        try:
            with fairseq_metrics.aggregate(_WINDOW) as window:
                # Without raise_oom, fairseq drops a batch that does not fit and carries on.
                output = self._trainer.train_step(samples, raise_oom=True)
        except Exception as error:
            # fairseq's search for the first NaN can itself fail, and hide the error that began it.
            for cause in (error, error.__context__):
                if isinstance(cause, FloatingPointError):
                    raise diverged(f"fairseq reports {cause.args[0]!r}", self.step + 1) from None
            raise
        tokens = 0.0
        if output is not None:  # fp16 skips the update when the gradients overflow.
            require_finite("training loss", float(output["loss"]), self.step)
            tokens = float(window["wpb"].val) if "wpb" in window else 0
        self._run.report_step(self.step)
        return tokens

    def _agree_to_go_on(self) -> None:
        votes = self._run.stop_requested, self._timer.is_overdue
        stop, self._save_is_overdue = self._ranks.any(*votes)
        if stop:
            raise Stopped

    def _close_step(self) -> None:
        """What follows an update. A stop during validation leaves it all for the next run."""
        position, saving, dataset = self._position, self._cfg.checkpoint, self._cfg.dataset
        save = self._is_due(saving.save_interval, saving.save_interval_updates)
        validation = self._is_due(dataset.validate_interval, dataset.validate_interval_updates)
        score = None
        if (validation or (save and not position.epoch_is_over)) and self._validation_is_on():
            score = self._validate()
        if position.epoch_is_over:
            self._trainer.lr_step(position.epoch, score)
            fairseq_metrics.reset_meters("train")
            position.epoch, position.batches, position.epoch_is_over = position.epoch + 1, 0, False
        position.step_is_open = False
        if save or self._save_is_overdue:
            self._save()

    def _is_due(self, epochs: int, updates: int) -> bool:
        if self._position.epoch_is_over and self._position.epoch % epochs == 0:
            return True
        return updates > 0 and self.step > 0 and self.step % updates == 0

    def _validation_is_on(self) -> bool:
        dataset = self._cfg.dataset
        return not dataset.disable_validation and self.step >= dataset.validate_after_updates

    def _validate(self) -> float:
        position, choice = self._position, self._cfg.checkpoint
        values, score = validate(self._trainer, position.epoch, self._agree_to_go_on)
        self._metrics.log(self.step, values)
        position.validated_step = self.step
        sign = 1 if choice.maximize_best_checkpoint_metric else -1
        gain = math.inf if position.best_score is None else sign * (score - position.best_score)
        position.validations_without_gain = 0 if gain > 0 else position.validations_without_gain + 1
        if gain >= 0:
            position.best_score, position.best_step = score, self.step
            self._state.keep_as_best()
        return score

    def _save(self) -> None:
        self._state.save(self._metrics)
        self._timer.note_saved(self.step)
        self._save_is_overdue = False

    def _log_window(self) -> None:
        meters = fairseq_metrics.get_meters(_WINDOW) or {}
        if "loss" not in meters or not meters["loss"].count:
            return
        position = self._position
        values: dict[str, float] = {"epoch": position.epoch - (position.batches == 0)}
        values |= {name: float(meters[name].avg) for name in _LOGGED_METERS if name in meters}
        values["lr"] = self._trainer.get_lr()
        values |= self._speed.reported_as("tokens_per_second")
        self._metrics.log(self.step, values | self._metrics.progress(self.step, self._last_step))
        fairseq_metrics.reset_meters(_WINDOW)
        self._speed = Speed()

    def _update_freq(self, epoch: int) -> int:
        by_epoch = self._cfg.optimization.update_freq
        return int(by_epoch[min(epoch, len(by_epoch)) - 1])

    def _estimate_last_step(self, updates: Any, batches_per_epoch: int) -> None:
        limits, epoch = self._cfg.optimization, self._position.epoch
        if limits.max_epoch:
            per_epoch = math.ceil(batches_per_epoch / self._update_freq(limits.max_epoch))
            last = self.step + len(updates) - updates.n + (limits.max_epoch - epoch) * per_epoch
            self._last_step = min(last, limits.max_update or math.inf)

    def _progress_bar(self, updates: Any) -> Any:
        """fairseq's own log lines and trackers, which are silent unless the job asks for them."""
        common = self._cfg.common
        trackers = ("wandb_project", "aim_repo", "aim_run_hash", "azureml_logging")
        return progress_bar.progress_bar(
            updates,
            log_format=common.log_format or "none",
            log_interval=common.log_interval,
            epoch=self._position.epoch,
            **{name: common[name] for name in trackers if self._run.is_main},
        )
