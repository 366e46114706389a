"""fairseq's Trainer as the training loop sees it: epochs, updates and validation."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.data import iterators
from fairseq.logging import metrics as fairseq_metrics
from fairseq.logging import progress_bar

from trainshed.checkpoints.recipes import VALIDATION_DATA
from trainshed.contract.errors import JobError, bad_value

from ..shared.flops import flops_per_token
from ..shared.metrics import diverged, require_finite
from ..shared.run import Run
from ..shared.torch_ranks import Ranks
from ..shared.training.pacing import Due, Schedule
from ..shared.training.position import Goal
from ..shared.training.trainable import Evaluation, Outcome, Votes
from .declaration import FairseqOptions
from .state import StartingPoint, State

_WINDOW = "train_inner"
"""fairseq's name for the meters that average over one log interval."""
_LOGGED_METERS = ("loss", "nll_loss", "gnorm")
_NOT_OF_QUALITY = ("wps", "ups", "wpb", "bsz")
_JUDGES = (
    *(VALIDATION_DATA, "disable-validation", "criterion", "label-smoothing"),
    *("best-checkpoint-metric", "maximize-best-checkpoint-metric"),
)


class Training(State):
    def __init__(
        self, run: Run, ranks: Ranks, trainer: Any, data: Path, start: StartingPoint | None
    ) -> None:
        super().__init__(run, ranks, trainer, data, start)
        cfg = trainer.cfg
        self._may_save = not cfg.checkpoint.no_save
        self._epoch: Iterator[list[Any]] | None = None
        self._bar: Any = None
        self._has_updated = False
        model = trainer.get_model()
        self._flops_per_token = flops_per_token(model.encoder), flops_per_token(model.decoder)
        minutes = run.options.read(FairseqOptions).checkpoint_minutes
        self.schedule = Schedule(
            last=cfg.optimization.max_update or math.inf,
            save_minutes=minutes if self._may_save else 0,
            saves_at_end=self._may_save,
            saves_on_stop=self._may_save,
        )
        self.goal = Goal(
            greater_is_better=cfg.checkpoint.maximize_best_checkpoint_metric,
            patience=max(0, cfg.checkpoint.patience),
            later_wins_ties=True,
            judged_by=_JUDGES,
        )

    def ending(self, step: int) -> str | None:
        limits, position = self._cfg.optimization, self.position
        if 0 < limits.max_update <= step:
            return "max-update is reached"
        if 0 < limits.max_epoch < position.epoch:
            return "max-epoch is reached"
        # Only an update makes the ranks agree on the time.
        may_look_at_clock = limits.stop_time_hours > 0 and self._has_updated
        if (
            may_look_at_clock
            and self._trainer.cumulative_training_time() / 3600 > limits.stop_time_hours
        ):
            return "stop-time-hours is reached"
        between_epochs = position.batches == 0 and position.epoch > 1
        is_warm = step > getattr(self._cfg.lr_scheduler, "warmup_updates", 0)
        if between_epochs and is_warm and self._trainer.get_lr() <= limits.stop_min_lr:
            return f"the learning rate has sunk to min-lr, {limits.stop_min_lr:g}"
        return None

    def due(self, step: int) -> Due:
        if not self.position.step_is_open:
            return Due(log=False, evaluate=False, save=False)
        saving, dataset = self._cfg.checkpoint, self._cfg.dataset
        save = self._is_due(saving.save_interval, saving.save_interval_updates)
        validate = self._is_due(dataset.validate_interval, dataset.validate_interval_updates)
        validate = validate or (save and not self.position.epoch_is_over)
        return Due(
            log=step % self._cfg.common.log_interval == 0,
            evaluate=validate and self._may_validate(),
            save=save and self._may_save,
        )

    def next_batches(self, step: int) -> list[Any] | None:
        """Nothing, if other ranks have resumed an epoch and have no whole update left in it."""
        self._epoch = self._epoch or self._rest_of_epoch()
        self.position.step_is_open = True
        return next(self._epoch, None)

    def take_step(self, batches: list[Any] | None, step: int, votes: Votes) -> Outcome:
        if batches is None:
            return Outcome({}, is_counted=False)
        try:
            with fairseq_metrics.aggregate(_WINDOW) as window:
                # Without raise_oom, fairseq drops a batch that does not fit and carries on.
                output = self._trainer.train_step(batches, raise_oom=True)
        except Exception as error:
            # fairseq's search for the first NaN can itself fail, and hide the error that began it.
            for cause in (error, error.__context__):
                if isinstance(cause, FloatingPointError):
                    raise diverged(f"fairseq reports {cause.args[0]!r}", step) from None
            raise
        self._has_updated = True
        if output is None:  # fp16 skips the update when the gradients overflow.
            return Outcome({}, is_counted=self._trainer.get_num_updates() == step)
        tokens = float(window["wpb"].val) if "wpb" in window else 0
        return Outcome({"loss": float(output["loss"])}, tokens=tokens, flops=self._flops(batches))

    def _flops(self, batches: list[Any]) -> float:
        """A rank that has run out of data gets empty batches."""
        encoder, decoder = self._flops_per_token
        sources = sum(int(each["net_input"]["src_lengths"].sum()) for each in batches if each)
        return float(encoder * sources + decoder * sum(each["ntokens"] for each in batches if each))

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        """From fairseq's own meters, whose means are over tokens and not over steps."""
        position = self.position
        if self._bar is not None and position.step_is_open:
            smoothed = fairseq_metrics.get_smoothed_values(_WINDOW)
            self._bar.log(smoothed, tag=_WINDOW, step=position.step)
        meters = fairseq_metrics.get_meters(_WINDOW) or {}
        values: dict[str, float] = {"epoch": position.epoch - (position.batches == 0)}
        for name in _LOGGED_METERS:
            if name in meters and meters[name].count:
                values[name] = float(meters[name].avg)
        fairseq_metrics.reset_meters(_WINDOW)
        return values | {"lr": self._trainer.get_lr()}

    def evaluate(self) -> Evaluation:
        """Every subset's metrics. The first subset's score chooses the best weights."""
        dataset, metric = self._cfg.dataset, self._cfg.checkpoint.best_checkpoint_metric
        if dataset.fixed_validation_seed is not None:
            utils.set_torch_seed(dataset.fixed_validation_seed)
        self._trainer.begin_valid_epoch(self.position.epoch)
        measured = {subset: self._validate(subset) for subset in dataset.valid_subset.split(",")}
        first = next(iter(measured.values()))
        if metric not in first:
            raise bad_value("best-checkpoint-metric", metric, f"one of {', '.join(first)}")
        require_finite("validation loss", first["loss"], self.position.step)
        values: dict[str, float] = {}
        for subset, figures in measured.items():
            values |= {f"{subset}_{name}": value for name, value in figures.items()}
        return Evaluation(values, first[metric])

    def finish_step(self, score: float | None) -> None:
        position = self.position
        if position.epoch_is_over:
            self._trainer.lr_step(position.epoch, score)
            fairseq_metrics.reset_meters("train")
            position.epoch, position.batches, position.epoch_is_over = position.epoch + 1, 0, False
            self._epoch = None
        position.step_is_open = False
        self.schedule = dataclasses.replace(self.schedule, evaluates_at_end=self._may_validate())

    def require_equal_weights(self) -> None:
        if not self._cfg.optimization.use_bmuf:  # BMUF lets the ranks drift on purpose.
            self._ranks.require_equal_weights(self._trainer.get_model())

    def _is_due(self, epochs: int, updates: int) -> bool:
        position = self.position
        if position.epoch_is_over and position.epoch % epochs == 0:
            return True
        return updates > 0 and position.step > 0 and position.step % updates == 0

    def _may_validate(self) -> bool:
        dataset = self._cfg.dataset
        has_begun = self.position.step >= dataset.validate_after_updates
        return bool(has_begun and not dataset.disable_validation)

    def _rest_of_epoch(self) -> Iterator[list[Any]]:
        """Each update's batches. The position moves past them as they are handed out."""
        position, limits = self.position, self._cfg.optimization
        batches = self._remaining_batches()
        at_once = self._update_freq(position.epoch)
        updates = iterators.GroupedIterator(batches, at_once, limits.skip_remainder_batch)
        if not updates.has_next():
            if not position.batches:
                raise JobError("Hyperparameter 'skip-remainder-batch' leaves no batch to train on.")
            position.epoch_is_over = True
            return
        if limits.max_epoch:
            per_epoch = math.ceil(len(batches) / self._update_freq(limits.max_epoch))
            later = (limits.max_epoch - position.epoch) * per_epoch
            last = min(
                position.step + len(updates) - updates.n + later, limits.max_update or math.inf
            )
            self.schedule = dataclasses.replace(self.schedule, last=last)
        self._trainer.begin_epoch(position.epoch)
        self._bar = self._progress_bar(updates)
        for samples in self._bar:
            position.batches, position.epoch_is_over = batches.n, not updates.has_next()
            yield samples

    def _remaining_batches(self) -> Any:
        cfg, position, task = self._cfg, self.position, self._trainer.task
        is_loaded = cfg.dataset.train_subset in task.datasets
        epochs = self._trainer.get_train_iterator(position.epoch, load_dataset=not is_loaded)
        shuffle = position.epoch > cfg.dataset.curriculum
        # With that option, fairseq's own way of jumping ahead ends the epoch too soon.
        if not cfg.optimization.skip_remainder_batch and 0 < position.batches < len(epochs):
            place = {"epoch": position.epoch, "iterations_in_epoch": position.batches}
            epochs.load_state_dict({"version": 2, "shuffle": shuffle, **place})
        batches = epochs.next_epoch_itr(shuffle=shuffle)
        return batches.skip(min(position.batches, len(batches)) - batches.n)

    def _update_freq(self, epoch: int) -> int:
        by_epoch = self._cfg.optimization.update_freq
        return int(by_epoch[min(epoch, len(by_epoch)) - 1])

    def _progress_bar(self, updates: Any) -> Any:
        """fairseq's own log lines and trackers, which are silent unless the job asks for them."""
        common = self._cfg.common
        trackers = ("wandb_project", "aim_repo", "aim_run_hash", "azureml_logging")
        return progress_bar.progress_bar(
            updates,
            log_format=common.log_format or "none",
            log_interval=common.log_interval,
            epoch=self.position.epoch,
            **{name: common[name] for name in trackers if self._run.is_main},
        )

    def _validate(self, subset: str) -> dict[str, float]:
        most = self._cfg.dataset.max_valid_steps
        # An iterator that was left half-read cannot be used again.
        epochs = self._trainer.get_valid_iterator(subset, disable_iterator_cache=most is not None)
        batches = epochs.next_epoch_itr(shuffle=False, set_dataset_epoch=False)
        with fairseq_metrics.aggregate(new_root=True) as meters:
            for sample in itertools.islice(batches, most):
                self._trainer.valid_step(sample)
                self._ranks.stop_if_asked()
        smoothed = meters.get_smoothed_values().items()
        values = {name: float(value) for name, value in smoothed if name not in _NOT_OF_QUALITY}
        return values | {"sentences": round(float(meters["bsz"].sum))}
