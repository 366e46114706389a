"""Lightning's Trainer, from either of its packages.

Its own checkpoint is used, but not its way of resuming in mid-epoch, which takes the epoch's first
batches again and skips hooks and schedulers. The epoch is begun afresh, and then wound forward.
"""

import contextlib
import copy
import importlib
import inspect
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from ...checkpoints.recipes import TRAINING_DATA, Recipe
from . import torch_state
from .attributes import Attributes, load_states, states_of
from .fit import LIMIT, Fit, State, has_loaded_own_weights, is_resume_point, is_watched, leave_alone
from .identity import digest_of_data, numbers_in
from .side_files import files_in
from .torch_state import Dice, Position

METHOD = "Trainer.fit"
_FILE = "lightning.ckpt"
_HYPERPARAMETERS = "hyper_parameters"
_SHARDING = {"FSDPStrategy", "ModelParallelStrategy"}
_TESTED = {"SingleDeviceStrategy", "DDPStrategy", *_SHARDING}
_OPTIONS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_val",
    "limit_train_batches",
    "val_check_interval",
)


def fit(run: Callable[..., Any], trainer: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    if not is_watched() or trainer.fast_dev_run:
        return run(trainer, model, *arguments, **options)
    if obstacle := _obstacle(trainer, model):
        leave_alone(METHOD, obstacle)
        return run(trainer, model, *arguments, **options)
    with contextlib.ExitStack() as stack:
        _Fitting(trainer, run.__module__.partition(".trainer.")[0], stack)
        return run(trainer, model, *arguments, **options)


def _obstacle(trainer: Any, model: Any) -> str | None:
    strategy = trainer.strategy
    if not _kinds(strategy) & _TESTED or _kinds(strategy) & {"DeepSpeedStrategy", "XLAStrategy"}:
        return f"it has not been tested with {type(strategy).__name__}"
    if "_MultiProcessingLauncher" in _kinds(strategy.launcher):
        return "its ranks are spawned or forked. Use the strategy ddp"
    if any(_kinds(each) & {"LearningRateFinder", "BatchSizeFinder"} for each in trainer.callbacks):
        return "it searches for a rate or a batch size"
    step = getattr(model, "training_step", None)
    if step and "dataloader_iter" in inspect.signature(step).parameters:
        return "its training_step takes its own batches"
    return None


def _kinds(value: object) -> set[str]:
    return {each.__name__ for each in type(value).__mro__}


class _Fitting:
    def __init__(self, trainer: Any, package: str, stack: contextlib.ExitStack) -> None:
        self._trainer, self._package, self._stack = trainer, package, stack
        self._loop = trainer.fit_loop
        self._fit: Fit
        self._position = Position(0, Dice())
        self._pending: State | None = None
        self._owners: list[Attributes] = []
        self._hook(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._open)
        self._hook(trainer._signal_connector, "register_signal_handlers", self._keep_sigterm)
        self._hook(self._loop, "run", self._run)
        self._hook(self._loop.epoch_loop, "advance", self._advance)
        fetcher = self._module("loops.fetchers")._DataFetcher
        stack.enter_context(patch.object(fetcher, "__iter__", self._opener(fetcher)))

    def _hook(self, owner: object, name: str, hook: Callable[..., Any]) -> None:
        """On the class, since scripts pickle and copy objects that lead to the trainer."""
        original = getattr(type(owner), name)

        def method(this: object, *arguments: Any, **options: Any) -> Any:
            if this is owner:
                return hook(original.__get__(this), *arguments, **options)
            return original(this, *arguments, **options)

        self._stack.enter_context(patch.object(type(owner), name, method))

    def _open(self, restore: Callable[..., None], path: Any = None, *rest: Any) -> None:
        """By now the ranks have joined, and the model is set up."""
        trainer = self._trainer
        if hasattr(self, "_fit"):  # A callback has called `validate`.
            return restore(path, *rest)
        ranks = torch_state.join(trainer.world_size)
        fit = self._fit = Fit(METHOD, ranks, self._write, self._needed_files, self._interrupt)
        self._stack.enter_context(fit)
        self._owners = self._owners_of_state()
        fit.open(self._describe, is_resume_point(path) or has_loaded_own_weights())
        if not fit.resumed:
            return restore(path, *rest)
        self._pending = fit.resumed
        self._adopt_folders(fit.resumed["folders"])
        self._hook(trainer._checkpoint_connector, "restore_training_state", self._load_training)
        with fit.loading(), contextlib.ExitStack() as stack:
            read = self._reader(trainer.strategy.load_checkpoint)
            stack.enter_context(patch.object(trainer.strategy, "load_checkpoint", read))
            return restore(str(fit.folder / _FILE))

    def _describe(self) -> Recipe:
        trainer, model = self._trainer, self._trainer.lightning_module
        data = source = self._loop._data_source.instance
        if source is model or source is trainer.datamodule:
            # Its loader is not made yet, but `setup` has made the data sets.
            public = [value for name, value in vars(source).items() if not name.startswith("_")]
            data = [v for v in public if hasattr(v, "__getitem__") and not isinstance(v, str)]
        choices = {
            **numbers_in(getattr(trainer.datamodule, "hparams", {})),
            **numbers_in(model.hparams),
            **numbers_in({name: getattr(trainer, name) for name in _OPTIONS}),
            **torch_state.model_choices(model),
            "batch size of the loader": getattr(source, "batch_size", None),
            LIMIT: [trainer.max_epochs, trainer.max_steps],
            TRAINING_DATA: digest_of_data(data),
        }
        return Recipe({"shape of the weights": torch_state.shapes_of(model)}, choices)

    def _write(self, folder: Path) -> State:
        trainer, model = self._trainer, self._trainer.lightning_module
        dice = Dice(self._loaders, with_gpu=True)
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        for key in (_HYPERPARAMETERS, f"datamodule_{_HYPERPARAMETERS}"):
            checkpoint.pop(key, None)  # They may hold secrets, and the script has them anyway.
        loops = checkpoint["loops"]["fit_loop"]
        if self._is_sharded:
            trainer.strategy.save_checkpoint(checkpoint, folder / _FILE)
        elif trainer.is_global_zero:
            torch.save(checkpoint, folder / _FILE)
        dice.restore(self._loaders)  # The script's hooks for a save may have drawn from them.
        has_gradients = not (model.automatic_optimization or self._is_sharded)
        return {
            "loops": loops,
            "position": self._position,
            "dice": dice,
            "should_stop": trainer.should_stop,
            "metrics": dict(trainer.callback_metrics),
            "logged": dict(trainer.logged_metrics),
            "attributes": states_of(self._owners),
            "modes": torch_state.modes_of(model),
            "groups": self._groups(),
            "schedules": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "gradients": [each.grad for each in model.parameters()] if has_gradients else [],
            "folders": [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks],
        }

    def _groups(self) -> list[list[dict[str, Any]]]:
        """Each optimizer's groups, with the parameters by their number in the model."""
        parameters = self._trainer.lightning_module.parameters()
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        return [
            [{**g, "params": [numbers.get(id(p)) for p in g["params"]]} for g in each.param_groups]
            for each in self._trainer.optimizers
        ]

    def _reader(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def read(path: str, **_: Any) -> Any:
            strategy = self._trainer.strategy
            if self._is_sharded:
                # It would take rank 0's path, but each host has its own copy.
                with patch.object(strategy, "broadcast", lambda value, src=0: value):
                    checkpoint = load(path, weights_only=False)
            else:
                checkpoint = torch_state.load_file(Path(path))
            return {_HYPERPARAMETERS: dict(strategy.lightning_module.hparams), **checkpoint}

        return read

    def _adopt_folders(self, folders: list[str | None]) -> None:
        """A logger's new version is a new folder, in which the best scores would be forgotten."""
        for callback, folder in zip(self._trainer.checkpoint_callbacks, folders, strict=False):
            if folder:
                callback.dirpath = folder

    def _load_training(self, restore: Callable[[], None]) -> None:
        if not self._pending:
            return restore()
        trainer = self._trainer
        parameters = list(trainer.lightning_module.parameters())
        with self._fit.loading():
            # The script may have added groups as it thawed layers.
            for optimizer, groups in zip(trainer.optimizers, self._pending["groups"], strict=True):
                for group in groups[len(optimizer.param_groups) :]:
                    optimizer.add_param_group({"params": [parameters[n] for n in group["params"]]})
            return restore()

    def _keep_sigterm(self, register: Callable[[], None]) -> None:
        """Lightning's handler starts a collective of its own, whenever the signal comes."""
        handler = signal.getsignal(signal.SIGTERM)
        register()
        signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)

    def _run(self, run: Callable[[], None]) -> None:
        fit, saved, loop = self._fit, self._pending, self._loop
        if saved and fit.was_finished:
            loop.setup_data()
            self._load_rest(saved)
        else:
            if saved and saved["is_finished"]:
                self._pending = None
            elif saved:
                for progress in (loop.epoch_progress.total, loop.epoch_progress.current):
                    progress.ready = progress.started = progress.completed
                self._end_restart()
            run()
        fit.finish(self._trainer.global_step, is_early=self._trainer.should_stop)

    def _opener(self, fetcher: Any) -> Callable[[Any], Any]:
        original = fetcher.__iter__

        def open_epoch(this: Any) -> Any:
            if this is self._loop._data_fetcher:
                self._position = Position(self._trainer.current_epoch, Dice(self._loaders))
            return original(this)

        return open_epoch

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        """Here the last batch's validation and callbacks are over, and the next has not begun."""
        trainer = self._trainer
        saved, self._pending = self._pending, None
        if saved:
            self._wind_forward(saved, fetcher)
        if self._position.batches % trainer.accumulate_grad_batches == 0:
            self._fit.reach(trainer.global_step)
        self._position.note_batch(self._fit.may_save_next)
        advance(fetcher)

    def _wind_forward(self, saved: State, fetcher: Any) -> None:
        position, loaders = saved["position"], self._loop._combined_loader
        states = saved["loops"]["state_dict"].get("combined_loader", [])
        if position.batches and len(states) == len(self._loaders):
            loaders._load_state_dicts(states)
            iter(fetcher)
            fetcher.fetched += position.batches
        else:
            position.replay(self._loaders, lambda: iter(fetcher))
        self._position = position
        # The hooks for the epoch's start have run a second time, and may have set the rate.
        for optimizer, groups in zip(self._trainer.optimizers, saved["groups"], strict=True):
            for group, values in zip(optimizer.param_groups, groups, strict=False):
                group.update({key: value for key, value in values.items() if key != "params"})
        schedules = zip(self._trainer.lr_scheduler_configs, saved["schedules"], strict=False)
        for configuration, state in schedules:
            configuration.scheduler.load_state_dict(state)
        self._load_rest(saved)

    def _load_rest(self, saved: State) -> None:
        trainer, model = self._trainer, self._trainer.lightning_module
        self._loop.load_state_dict(copy.deepcopy(saved["loops"]))
        self._end_restart()
        trainer.should_stop = saved["should_stop"]
        trainer._logger_connector._callback_metrics.update(saved["metrics"])
        trainer._logger_connector._logged_metrics.update(saved["logged"])
        load_states(self._owners, saved["attributes"])
        torch_state.set_modes(model, saved["modes"])
        for parameter, gradient in zip(model.parameters(), saved["gradients"], strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        saved["dice"].restore(self._loaders)

    def _end_restart(self) -> None:
        self._loop._combined_loader_states_to_load = []
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()

    def _needed_files(self) -> Iterator[Path]:
        for callback in self._trainer.checkpoint_callbacks:
            names = [getattr(callback, f"{kind}_model_path", "") for kind in ("best", "last")]
            for path in map(Path, filter(None, names)):
                yield from [path] if path.is_file() else (file for file, _ in files_in(path))

    def _interrupt(self) -> None:
        """As Lightning does on SIGTERM: callbacks such as OnExceptionCheckpoint save then."""
        trainer, call = self._trainer, self._module("trainer.call")
        error = self._module("utilities.exceptions").SIGTERMException()
        call._call_callback_hooks(trainer, "on_exception", error)
        for logger in trainer.loggers:
            logger.finalize("failed")

    def _owners_of_state(self) -> list[Attributes]:
        model, library = self._trainer.lightning_module, importlib.import_module(self._package)
        owners = [Attributes(model, vars(library.LightningModule()), holds_data=True)]
        for callback in self._trainer.callbacks:
            is_built_in = type(callback).__module__.startswith(f"{self._package}.")
            if not (is_built_in or "ProgressBar" in _kinds(callback)):
                owners.append(torch_state.callback_attributes(callback, model))
        return owners

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self._package}.{name}")

    @property
    def _is_sharded(self) -> bool:
        return bool(_kinds(self._trainer.strategy) & _SHARDING)

    @property
    def _loaders(self) -> list[Any]:
        combined = self._loop._combined_loader
        return [] if combined is None else list(combined.flattened)
