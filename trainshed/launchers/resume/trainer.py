"""transformers' Trainer, and so TRL's trainers.

The Trainer's own checkpoints are not used. They lose the callbacks' counters and the order of some
samplers, and are skipped silently where a part is missing. It is only told the step to begin at.
"""

import contextlib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers import trainer as library

from ...checkpoints.recipes import TRAINING_DATA, VALIDATION_DATA, Recipe, digest
from . import torch_state, worker
from .attributes import Attributes, load_states, states_of
from .fit import LIMIT, Fit, State, is_first, is_resume_point, is_watched, leave_alone
from .identity import digest_of_data, numbers_in
from .side_files import files_in
from .torch_state import Dice, Position

METHOD = "Trainer.train"
_RESUME = "resume_from_checkpoint"
_PAST_ANY_END = 10**40
_MOST_REPLAYED = 1000
"""Batches. Loading them again keeps the random streams of a loader's processes."""
_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos")
_OF_THIS_RUN = ("max_steps", "num_train_epochs", "is_local_process_zero", "is_world_process_zero")


def fit(train: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    call = inspect.signature(train).bind(trainer, *arguments, **options)
    if not is_watched():
        return train(*call.args, **call.kwargs)
    if obstacle := _obstacle(trainer, call):
        leave_alone(METHOD, obstacle)
        return train(*call.args, **call.kwargs)
    return _Training(trainer, call).run(train)


def _obstacle(trainer: Any, call: inspect.BoundArguments) -> str | None:
    loop = type(trainer)._inner_training_loop
    if call.arguments.get("trial") is not None:
        return "it is a trial of a search"
    if trainer.is_deepspeed_enabled:
        return "it has not been tested with DeepSpeed"
    if trainer.args.device.type not in ("cpu", "cuda"):
        return f"it has not been tested on {trainer.args.device.type}"
    if loop.__module__ != library.__name__ or trainer.train_dataset is None:
        return "the script replaces the Trainer's loop or its data set"
    for option in ("auto_find_batch_size", "sync_ref_model"):
        if getattr(trainer.args, option, False):
            return f"it does not work with {option}"
    return None


class _Training:
    def __init__(self, trainer: Any, call: inspect.BoundArguments) -> None:
        self._trainer, self._call = trainer, call
        ranks = torch_state.join(trainer.args.world_size)
        self._fit = Fit(METHOD, ranks, self._write, self._needed_files, self._save_for_script)
        origin = str(getattr(trainer.model, "name_or_path", ""))
        has_own_weights = is_first() and "checkpoint-" in origin and worker.is_kept(origin)
        self._resumes_itself = has_own_weights or is_resume_point(call.arguments.get(_RESUME))
        self._omits_frozen = library._is_peft_model(trainer.model)
        self._position = Position(-1, Dice())
        self._reached_step = self._first_step = -1
        self._theirs: object = None
        self._batches: Iterator[Any] = iter(())
        self._epochs_ahead = 0
        """Of the Trainer's count, which cannot know how often a stream has been gone through."""
        self._pending: State | None = None
        self._loss: Any = None
        self._earlier_loss = 0.0
        self._output: Any = None
        self._owners: list[Attributes] = []

    def run(self, train: Callable[..., Any]) -> Any:
        trainer, fit = self._trainer, self._fit
        with fit, contextlib.ExitStack() as stack:
            fit.open(self._describe, self._resumes_itself)
            fit.side_files.watch(trainer.args.output_dir)
            handler = trainer.callback_handler
            for owner, name, hook in (
                (handler, "on_train_begin", self._begin),
                (handler, "on_epoch_begin", self._begin_epoch),
                (trainer, "get_batch_samples", self._take_batches),
                (trainer, "_maybe_log_save_evaluate", self._note_loss),
            ):
                stack.enter_context(patch.object(owner, name, _before(hook, getattr(owner, name))))
            if fit.resumed:
                self._ask_to_resume(fit.resumed, stack)
            self._output = train(*self._call.args, **self._call.kwargs)
            if fit.resumed and fit.was_finished:
                self._output = fit.resumed["output"]
                self._load_rest(fit.resumed)
            step = trainer.state.global_step
            fit.finish(step, is_early=step < trainer.state.max_steps)
        return self._output

    def _describe(self) -> Recipe:
        trainer, model = self._trainer, self._trainer.model
        options = numbers_in(vars(trainer.args))
        limit = [options.pop("max_steps"), options.pop("num_train_epochs")]
        configuration = getattr(getattr(model, "config", None), "__dict__", {})
        choices = {
            **{name: value for name, value in options.items() if not name.startswith("_")},
            **torch_state.model_choices(model),
            LIMIT: limit,
            TRAINING_DATA: digest_of_data(trainer.train_dataset),
            VALIDATION_DATA: digest_of_data(trainer.eval_dataset),
            "configuration": digest(sorted(numbers_in(configuration).items())),
            "optimizer": torch_state.optimizer_choices(filter(None, [trainer.optimizer])),
        }
        if self._omits_frozen and not torch_state.is_sharded(model):
            frozen = [p for p in model.parameters() if not (p.requires_grad or p.is_meta)]
            choices["frozen weights"] = digest(p.data.flatten()[:8].tolist() for p in frozen)
        return Recipe({"shape of the weights": torch_state.shapes_of(model)}, choices)

    def _ask_to_resume(self, saved: State, stack: contextlib.ExitStack) -> None:
        trainer, state = self._trainer, saved["state"]
        start = transformers.TrainerState(
            global_step=_PAST_ANY_END if self._fit.was_finished else state["global_step"],
            train_batch_size=trainer.args.train_batch_size,
        )
        start.compute_steps(trainer.args, state["max_steps"])
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        start.save_to_json(os.path.join(folder, library.TRAINER_STATE_NAME))
        self._call.arguments[_RESUME] = folder
        silenced = ["_load_from_checkpoint", "_load_rng_state"]
        silenced += ["log"] if self._fit.was_finished else []
        for name in silenced:
            stack.enter_context(patch.object(trainer, name, lambda *_, **__: None))
        stack.enter_context(patch.object(trainer.args, "eval_on_start", False))
        stack.enter_context(patch.object(trainer, "_load_optimizer_and_scheduler", self._load))

    def _write(self, folder: Path) -> State:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        parts = (trainer.model, [self._optimizer], self._omits_frozen)
        torch_state.save_weights(folder, self._fit.ranks, *parts)
        return {
            "state": vars(trainer.state),
            "schedule": trainer.lr_scheduler.state_dict(),
            "scaler": scaler and scaler.state_dict(),
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "loss": 0.0 if self._loss is None else self._loss.item(),
            "attributes": states_of(self._owners),
            "modes": torch_state.modes_of(trainer.model),
            "position": self._position,
            "dice": Dice([self._loader], with_gpu=True),
            "output": self._output,
        }

    def _load(self, _folder: str | None) -> None:
        """The Trainer calls this once it has wrapped the model and made the optimizer."""
        trainer, saved = self._trainer, self._fit.resumed
        assert saved
        with self._fit.loading():
            parts = (trainer.model, [self._optimizer], self._omits_frozen)
            torch_state.load_weights(self._fit.folder, *parts)
            trainer.lr_scheduler.load_state_dict(saved["schedule"])
            if trainer.accelerator.scaler and saved["scaler"]:
                trainer.accelerator.scaler.load_state_dict(saved["scaler"])

    def _load_rest(self, saved: State) -> None:
        """After the callbacks' hooks for the start, which reset much of this."""
        vars(self._trainer).update(saved["counters"])
        load_states(self._owners, saved["attributes"])
        torch_state.set_modes(self._trainer.model, saved["modes"])
        saved["dice"].restore([self._loader])

    def _begin(self, tell_callbacks: Callable[..., Any], *arguments: Any) -> Any:
        trainer, saved = self._trainer, self._fit.resumed
        self._owners = _owners_of_state(trainer)
        if saved:
            state = {k: value for k, value in saved["state"].items() if k not in _OF_THIS_RUN}
            vars(trainer.state).update(state)
            trainer.state.compute_steps(trainer.args, trainer.state.max_steps)
            trainer._initial_global_step = 0  # So that train_loss is the mean of all steps.
            self._earlier_loss, self._pending = saved["loss"], saved
        self._first_step = trainer.state.global_step
        return tell_callbacks(*arguments)

    def _begin_epoch(self, tell_callbacks: Callable[..., Any], *arguments: Any) -> Any:
        control = tell_callbacks(*arguments)
        epoch = self._position.epoch + 1
        if epoch == 0 and self._first_step and self._length:
            epoch = self._first_step // -(-self._length // self._accumulation)
        self._position = Position(epoch, Dice([self._loader]))
        return control

    def _take_batches(self, take: Callable[..., Any], theirs: Iterator[Any], *rest: Any) -> Any:
        """Here the last step's evaluation and callbacks are over, and the next has not begun."""
        if theirs is not self._theirs:
            self._theirs, self._batches = theirs, self._counted(self._open_epoch(theirs))
        step = self._trainer.state.global_step
        is_exhausted = self._length is not None and self._position.batches >= self._length
        if step != self._reached_step and not is_exhausted:
            self._reached_step = step
            self._fit.reach(step)
        return take(self._batches, *rest)

    def _open_epoch(self, theirs: Iterator[Any]) -> Iterator[Any]:
        saved, self._pending = self._pending, None
        if saved and not saved["is_finished"]:
            self._epochs_ahead = saved["position"].epoch - self._position.epoch
            self._position = saved["position"]
        batches = theirs
        if self._epochs_ahead or (saved and not saved["is_finished"]):
            batches = self._replay()
        if saved:
            self._load_rest(saved)
        return batches

    def _replay(self) -> Iterator[Any]:
        loader, position = self._loader, self._position
        sampler: Any = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for each in (loader, sampler):
            if hasattr(each, "set_epoch"):
                each.set_epoch(position.epoch)
        is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        skipped = max(0, position.batches - 2)
        if is_stream or (loader.num_workers and position.batches <= _MOST_REPLAYED):
            skipped = 0
        rest = library.skip_first_batches(loader, skipped) if skipped else loader
        return position.replay([loader], lambda: iter(rest), skipped)

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        position = self._position
        while True:
            position.note_batch(self._fit.may_save_next)
            try:
                yield next(batches)
            except StopIteration:
                return

    def _note_loss(self, log: Callable[..., Any], loss: Any, *rest: Any, **options: Any) -> Any:
        """`loss` is the sum since the last line of the log."""
        if self._earlier_loss:
            loss += self._earlier_loss
        self._loss, self._earlier_loss = loss, 0.0
        return log(loss, *rest, **options)

    def _needed_files(self) -> Iterator[Path]:
        """The weights in the Trainer's best checkpoint, and at the end in its last."""
        folders = {self._trainer.state.best_model_checkpoint}
        if self._output is not None:
            folders.add(self._own_checkpoint)
        for folder in map(Path, filter(None, folders)):
            for path, _ in files_in(folder):
                if not path.relative_to(folder).parts[0].startswith("optimizer"):
                    yield path

    def _save_for_script(self) -> None:
        """On a stop, a script that will look for the Trainer's own checkpoints gets one more."""
        trainer, arguments = self._trainer, self._trainer.args
        asks = _RESUME in self._call.arguments or getattr(arguments, "enable_jit_checkpoint", False)
        is_kept = worker.is_kept(arguments.output_dir)
        may_resume = asks and is_kept and arguments.save_strategy != "no"
        is_new = self._output is None and trainer.state.global_step > self._first_step
        is_wanted = is_new and (self._resumes_itself or may_resume)
        # One host may have found a checkpoint that another lacks, so they decide together.
        votes = self._fit.ranks.gather((is_wanted, os.path.exists(self._own_checkpoint)))
        if any(wants for wants, _ in votes) and not any(exists for _, exists in votes):
            arguments.save_total_limit, arguments.push_to_hub = None, False
            trainer._save_checkpoint(trainer.model_wrapped, None)

    @property
    def _own_checkpoint(self) -> str:
        trainer = self._trainer
        return os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    @property
    def _length(self) -> int | None:
        return len(self._loader) if library.has_length(self._loader) else None

    @property
    def _accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    @property
    def _optimizer(self) -> Any:
        """Without accelerate's wrappers, of which each call of `train` adds one."""
        optimizer = self._trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        return optimizer


def _before(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: hook(original, *arguments, **options)


def _owners_of_state(trainer: Any) -> list[Attributes]:
    """A subclass's own attributes, the model's, and those of callbacks that shape the result."""
    methods = filter(inspect.isfunction, vars(library.Trainer).values())
    inherited = {name for each in methods for name in inspect.unwrap(each).__code__.co_names}
    owners = [
        Attributes(trainer, inherited, holds_data=True),
        Attributes(trainer.model, vars(torch.nn.Module()), holds_data=True),
    ]
    for callback in trainer.callback_handler.callbacks:
        is_built_in = type(callback).__module__.startswith("transformers.")
        if not is_built_in or isinstance(callback, transformers.EarlyStoppingCallback):
            owners.append(torch_state.callback_attributes(callback, trainer.model))
    return owners
