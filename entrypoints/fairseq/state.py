"""fairseq's own checkpoint files: a starting point, a run's state, and the finished model."""

import pickle
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.logging import metrics as fairseq_metrics

from trainshed.checkpoints.manifests import Checkpoint
from trainshed.contract.errors import JobError

from ..shared.channels import list_names, visible_entries
from ..shared.run import Run
from ..shared.torch_ranks import Ranks
from ..shared.training.checkpoints import Saves
from ..shared.training.position import POSITION, Position
from ..shared.training.trainable import Trainable
from .corpus import CODES, dictionary_name, find_file, find_named
from .data_bin import clean_dictionary
from .declaration import BEST

LAST = "checkpoint_last.pt"
_USUAL_NAMES = (BEST, "model.pt", LAST)
_RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")


@dataclass(frozen=True)
class StartingPoint:
    path: Path
    weights_only: bool


def find_starting_point(run: Run, options: Any, folders: list[Path]) -> StartingPoint | None:
    """`folders` are the model channel's, if there is one, and the training channel's."""
    named = {
        "finetune-from-model": options.finetune_from_model,
        "continue-once": options.continue_once,
        "restore-file": run.options.passed_on.get("restore-file"),
    }
    # Under its default name, fairseq takes a missing file to mean a fresh start.
    is_default = options.restore_file == LAST
    if is_default and not find_file(folders, LAST):
        del named["restore-file"]
    given = {option: text for option, text in named.items() if text}
    if len(given) > 1:
        raise JobError(f"Hyperparameters {' and '.join(map(repr, given))} exclude each other.")
    for option, text in given.items():
        path = find_named(option, text, [*folders, *run.channels.values()])
        return StartingPoint(path, weights_only=option == "finetune-from-model")
    if "model" not in run.channels:
        return None
    found = [file for file in visible_entries(folders[0]) if file.suffix == ".pt"]
    chosen = found[0] if len(found) == 1 else find_file(folders[:1], *_USUAL_NAMES)
    if chosen is None:
        raise JobError(
            f"Channel 'model' has several checkpoints: {list_names(found, folders[0])}. "
            "Name one with finetune-from-model."
        )
    return StartingPoint(chosen, weights_only=True)


def require_same_vocabulary(start: StartingPoint, languages: tuple[str, str], data: Path) -> None:
    """With another dictionary of the same size, the weights would load and mean nothing."""

    def tokens(path: Path) -> list[str]:
        return [line.split(" ")[0] for line in clean_dictionary(path).splitlines()]

    for name in map(dictionary_name, languages):
        theirs = find_file([start.path.parent], name)
        if theirs and tokens(theirs) != tokens(data / name):
            raise JobError(f"{theirs} differs from the {name} that the training data is made with.")


@dataclass
class EpochPosition(Position):
    """What fairseq's own checkpoint does not know."""

    world_size: int = 1
    epoch: int = 1
    batches: int = 0
    """Done in this epoch, on each rank."""
    epoch_is_over: bool = False
    step_is_open: bool = False
    """The last update is made, but the validation and rate change that follow it are not."""
    epochs_on_plateau: int = 0
    batch_size: int = 0
    resets: list[str] = field(default_factory=list)
    """The reset flags of the job that saved this."""


def batch_size(cfg: Any) -> int:
    """In tokens or else in sentences."""
    return int(cfg.dataset.max_tokens or cfg.dataset.batch_size)


def is_past_limit(cfg: Any, checkpoint: Checkpoint) -> bool:
    position = EpochPosition()
    position.load(checkpoint.read(POSITION))
    epochs_begun = position.epoch - (position.batches == 0)
    limits = cfg.optimization
    return bool(0 < limits.max_update < checkpoint.step or 0 < limits.max_epoch < epochs_begun)


class State(Trainable):
    """What the loop asks about files. `Training` adds the steps."""

    position: EpochPosition

    def __init__(
        self, run: Run, ranks: Ranks, trainer: Any, data: Path, start: StartingPoint | None
    ) -> None:
        self.position = EpochPosition()
        self._run, self._ranks, self._trainer = run, ranks, trainer
        self._data, self._start = data, start
        self._cfg, self._options = trainer.cfg, trainer.cfg.checkpoint
        self._resets = {name for name in _RESETS if self._options[name]}
        self._best = run.scratch / BEST

    def begin(self) -> None:
        """For a job that has no checkpoint of its own."""
        if not self._start:
            return
        resets = set(_RESETS) if self._start.weights_only else self._resets
        extra_state = self._read(self._start.path, resets)
        if "reset_dataloader" not in resets:
            self.position.epoch = max(1, extra_state["train_iterator"]["epoch"])
            self.position.batches = extra_state["train_iterator"].get("iterations_in_epoch", 0)
        self._run.say(f"Starting from {self._start.path}, at step {self.position.step}.")

    def load(self, saves: Saves) -> None:
        position, resets = self.position, self._resets
        # The resets were meant for the starting point, or were made before an interruption.
        if self._start or (not saves.changed and resets <= set(position.resets)):
            resets = set()
        names = [LAST] if position.best_score is None else [LAST, BEST]
        folder = saves.fetch(names if self._run.is_main else [])
        extra_state = self._read(folder / LAST, resets)
        if self._run.is_main and BEST in names:
            shutil.copyfile(folder / BEST, self._best)
        if "reset_meters" in resets:
            position.window = {}
        else:
            fairseq_metrics.load_state_dict(extra_state["metrics"])
        if "reset_dataloader" in resets:
            position.epoch, position.batches = 1, 0
            position.epoch_is_over = position.step_is_open = False
        if (plateau := self._plateau()) and not resets & {"reset_optimizer", "reset_lr_scheduler"}:
            plateau.num_bad_epochs = position.epochs_on_plateau
        self._fit_to_ranks(saves.examples_per_step)

    def save(self, folder: Path) -> None:
        position = self.position
        position.world_size, position.resets = self._run.world_size, sorted(self._resets)
        position.batch_size = batch_size(self._cfg)
        if plateau := self._plateau():
            position.epochs_on_plateau = plateau.num_bad_epochs
        if self._run.is_main:
            torch.save(self._snapshot(), folder / LAST)
            if position.best_score is not None:
                shutil.copyfile(self._best, folder / BEST)

    def keep_as_best(self) -> None:
        if self._run.is_main:
            snapshot = self._snapshot()
            del snapshot["last_optimizer_state"], snapshot["extra_state"]["metrics"]
            torch.save(snapshot, self._best)

    def export(self, folder: Path) -> None:
        """Fills the model folder: with the best weights, or the last if none were validated."""
        if self.position.best_score is None:
            self.position.best_step = self.position.step
            self.keep_as_best()
        if self._options.no_save:
            self._run.warn("no-save is on, so the model folder stays empty.")
        elif self._run.is_main:
            for file in (*self._data.glob("dict.*.txt"), *self._data.glob(CODES), self._best):
                shutil.copyfile(file, folder / file.name)
            self._run.say(f"Saved the model of step {self.position.best_step}.")

    def load_best_weights(self) -> None:
        model = self._trainer.get_model()
        if self._run.is_main:
            model.load_state_dict(torch.load(self._best, "cpu", weights_only=True)["model"])
        self._ranks.copy_weights_from_main(model)

    def _snapshot(self) -> Any:
        self._trainer.consolidate_optimizer()
        snapshot = utils.move_to_cpu(self._trainer.state_dict())
        position = self.position
        snapshot["extra_state"]["train_iterator"] = {
            "version": 2,
            "epoch": position.epoch + position.epoch_is_over,
            "iterations_in_epoch": 0 if position.epoch_is_over else position.batches,
            "shuffle": True,
        }
        return snapshot

    def _fit_to_ranks(self, wanted: int) -> None:
        """Keeps the place in the data and, as nearly as whole batches can, an update's size."""
        cfg, position = self._cfg, self.position
        at_once = batch_size(cfg) * self._run.world_size
        before = (position.batch_size or batch_size(cfg)) * position.world_size
        position.batches = position.batches * before // at_once
        if position.world_size != self._run.world_size:
            self._run.say(f"The checkpoint was made on {position.world_size} ranks.")
        by_epoch = cfg.optimization.update_freq
        factor = wanted / (at_once * by_epoch[-1])
        cfg.optimization.update_freq = [max(1, round(each * factor)) for each in by_epoch]
        if (reached := at_once * cfg.optimization.update_freq[-1]) != wanted:
            self._run.warn(
                f"The batch size was {wanted} in all, but the nearest that this job's ranks can "
                f"make is {reached}. To keep it, choose max-tokens or batch-size, and update-freq, "
                "to make it up."
            )

    def _read(self, path: Path, resets: set[str]) -> Any:
        # Rank 0 reads and broadcasts. fairseq only asks that the others name a file that exists.
        readable = str(path) if self._run.is_main else __file__
        try:
            extra_state = self._trainer.load_checkpoint(
                readable,
                reset_optimizer="reset_optimizer" in resets,
                reset_lr_scheduler="reset_lr_scheduler" in resets,
                optimizer_overrides=utils.eval_str_dict(self._options.optimizer_overrides),
                reset_meters=True,
            )
        except Exception as error:
            raise _unusable(path, error) from None
        step = int(self._trainer.get_num_updates())
        if step != self.position.step:  # A new optimizer counts from 0.
            self.position.step, self.position.evaluated_step = step, -1
        return extra_state

    def _plateau(self) -> Any:
        """torch's scheduler inside reduce_lr_on_plateau, whose patience fairseq does not save."""
        return getattr(self._trainer.lr_scheduler, "lr_scheduler", None)


def _unusable(path: Path, error: Exception) -> JobError:
    if isinstance(error, pickle.UnpicklingError):
        refused = re.search(r"GLOBAL (\S+)", str(error))
        what = f"holds the Python object {refused[1]}" if refused else "is not plain data"
        return JobError(
            f"{path} {what}, and only tensors, options and meters are loaded.\n"
            "If you trust the file, load it yourself and save it again without that."
        )
    # fairseq hides a mismatch of shapes behind a message of its own.
    cause = error.__context__ or error
    details = " ".join(str(cause).split())
    return JobError(f"{path} cannot be loaded into this model: {type(cause).__name__}: {details}")
