"""Keras's Model.fit on TensorFlow, in Keras 3 and in tf-keras.

Keras can begin only at the start of an epoch. So the saved epoch is begun again, and the batches
that it had trained on are taken from the data with no step and no callback.
"""

import contextlib
import importlib
import inspect
import math
import os
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy

from ...checkpoints.recipes import TRAINING_DATA, VALIDATION_DATA, Recipe, digest
from .attributes import Attributes, load_states, states_of
from .fit import LIMIT, Fit, State, has_loaded_own_weights, is_first, is_watched, leave_alone
from .identity import chosen_seed, digest_of_data, numbers_in
from .teams import HorovodRanks, MirroredRanks, Ranks

METHOD = "Model.fit"
_FILE = "variables.pickle"
_OPTIONS = ("batch_size", "initial_epoch", "shuffle", "steps_per_epoch", "validation_split")
_STATEFUL = ("EarlyStopping", "ReduceLROnPlateau", "ModelCheckpoint")
_NOT_STATE = ("params", "_chief_worker_only")
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end")


def fit(run: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    if not is_watched():
        return run(model, *arguments, **options)
    keras = importlib.import_module(run.__module__.partition(".")[0])
    call = inspect.signature(run).bind(model, *arguments, **options)
    call.apply_defaults()
    if obstacle := _obstacle(keras, model, call.arguments["callbacks"]):
        leave_alone(METHOD, obstacle)
        return run(model, *arguments, **options)
    return _Fitting(keras, model, dict(list(call.arguments.items())[1:])).run(run)


def _obstacle(keras: Any, model: Any, callbacks: Any) -> str | None:
    if keras.backend.backend() != "tensorflow":
        return f"it has not been tested with Keras on {keras.backend.backend()}"
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return "its callbacks are a CallbackList. Give them as a plain list"
    if "ParameterServer" in type(model.distribute_strategy).__name__:
        return "a parameter server's workers take no steps together"
    if getattr(getattr(model, "optimizer", None), "_agg_helper", None):
        return "it does not work with Horovod's backward_passes_per_step"
    has_own_step = not type(model).train_step.__module__.startswith(f"{keras.__name__}.")
    if _horovod() and has_own_step and not _uses_horovod(model, _listed(callbacks)):
        return "its train_step may use Horovod, and it has none of Horovod's callbacks"
    return None


def _horovod() -> Any:
    horovod = sys.modules.get("horovod.tensorflow")
    return horovod if horovod and horovod.is_initialized() and horovod.size() > 1 else None


def _uses_horovod(model: Any, callbacks: list[Any]) -> bool:
    kinds = [kind for each in callbacks for kind in type(each).__mro__]
    optimizer = getattr(model, "optimizer", None)
    optimizers = (optimizer, getattr(optimizer, "inner_optimizer", None))
    has_callback = any(kind.__module__.startswith("horovod.") for kind in kinds)
    return has_callback or any(hasattr(each, "_allreduce_grads") for each in optimizers)


def _listed(callbacks: Any) -> list[Any]:
    return list(sys.modules["tensorflow"].nest.flatten(callbacks or []))


def _join(model: Any, callbacks: list[Any]) -> Ranks:
    strategy = model.distribute_strategy
    if _horovod() and _uses_horovod(model, callbacks):
        return HorovodRanks(_horovod())
    if getattr(strategy.extended, "_num_workers", 1) > 1:
        return MirroredRanks(strategy)
    return Ranks()


class _Fitting:
    def __init__(self, keras: Any, model: Any, options: dict[str, Any]) -> None:
        self._keras, self._model, self._options = keras, model, options
        self._tf = sys.modules["tensorflow"]
        self._callbacks = _listed(options["callbacks"])
        self._fit = Fit(METHOD, _join(model, self._callbacks), self._write, self._needed_files)
        self._owners = [
            Attributes(each, _NOT_STATE)
            for each in self._callbacks
            if type(each).__name__ in _STATEFUL
            or not type(each).__module__.startswith((f"{keras.__name__}.", "horovod."))
        ]
        self._step = self._steps_before_epoch = self._epoch = self._batch = 0
        self._pending: State | None = None
        self._muting = contextlib.ExitStack()

    def run(self, run: Callable[..., Any]) -> Any:
        fit, model, options = self._fit, self._model, self._options
        has_backup = any("BackupAndRestore" in type(each).__name__ for each in self._callbacks)
        begins_late = options["initial_epoch"] > 0 and is_first()
        with fit, self._muting:
            fit.open(self._describe, has_backup or begins_late or has_loaded_own_weights())
            for callback in self._callbacks:
                if isinstance(callback, self._keras.callbacks.ModelCheckpoint):
                    fit.side_files.watch(os.path.dirname(callback.filepath))
                if isinstance(callback, self._keras.callbacks.CSVLogger) and fit.resumed:
                    callback.append = True
            if saved := fit.resumed:
                self._build(run)
                self._load(saved)
                self._step = saved["step"]
                if fit.was_finished:
                    fit.finish(self._step)
                    return model.history
                self._pending = saved
            history = run(model, **{**options, **self._changed_options()})
            self._epoch, self._batch = self._epoch + 1, 0
            fit.finish(self._step, is_early=model.stop_training)
            return history

    def _changed_options(self) -> dict[str, Any]:
        first, last = self._keras.callbacks.Callback(), self._keras.callbacks.Callback()
        first.on_train_batch_begin, last.on_epoch_begin = self._begin_batch, self._begin_epoch
        first.on_train_batch_end = self._end_batch
        # Otherwise each step would wait for the GPU, to hand them its logs.
        first._supports_tf_logs = last._supports_tf_logs = first.async_safe = True
        changed: dict[str, Any] = {"callbacks": [first, *self._callbacks, last]}
        if self._pending:
            changed["initial_epoch"] = self._pending["epoch"]
        return changed

    def _describe(self) -> Recipe:
        from tensorflow.python.eager import context

        model, options = self._model, self._options
        data, held_out = [options["x"], options["y"]], options["validation_data"]
        if (share := options["validation_split"]) and held_out is None:
            arrays = [each for each in self._tf.nest.flatten(data) if each is not None]
            held_out = [each[int(len(each) * (1 - share)) :] for each in arrays]
        layers = [(type(each).__name__, numbers_in(vars(each))) for each in model._flatten_layers()]
        public = [(kind, [v for k, v in found.items() if k[0] != "_"]) for kind, found in layers]
        optimizers = [[type(o).__name__, numbers_in(o.get_config())] for o in self._optimizers()]
        choices = {
            **numbers_in({name: options[name] for name in _OPTIONS}),
            "network": digest(public[1:]),
            "optimizer": optimizers,
            "seed of TensorFlow": chosen_seed(context.global_seed()),
            LIMIT: options["epochs"],
            TRAINING_DATA: digest_of_data(data),
            VALIDATION_DATA: digest_of_data(held_out),
        }
        weights = model.weights if model.built else []
        return Recipe({"shape of the weights": digest(tuple(w.shape) for w in weights)}, choices)

    def _build(self, run: Callable[..., Any]) -> None:
        """Only a step makes all the variables, which the checkpoint then overwrites."""
        one_step = {"initial_epoch": 0, "epochs": 1, "steps_per_epoch": 1, "validation_freq": 2}
        run(self._model, **{**self._options, **one_step, "callbacks": None, "verbose": 0})

    def _write(self, folder: Path) -> State:
        """Rank 0's matrices count for all. Statistics, metrics and seeds are each replica's own."""
        variables = self._variables()
        if self._fit.ranks.is_main:
            shared = {n: each[0].numpy() for n, each in enumerate(variables) if _is_matrix(each)}
            with (folder / _FILE).open("wb") as file:
                pickle.dump(shared, file)
        history = self._model.history
        return {
            "variables": [None if _is_matrix(v) else [c.numpy() for c in v] for v in variables],
            "step": self._step,
            "epoch": self._epoch,
            "batch": self._batch,
            "history": {name: getattr(history, name) for name in ("history", "epoch", "params")},
            "attributes": states_of(self._owners),
            "dice": (random.getstate(), numpy.random.get_state()),
        }

    def _load(self, saved: State) -> None:
        with self._fit.loading(), (self._fit.folder / _FILE).open("rb") as file:
            shared = pickle.load(file)
            pairs = zip(self._variables(), saved["variables"], strict=True)
            for number, (copies, own) in enumerate(pairs):
                values = own or [shared[number]]
                for replica, copy in enumerate(copies):
                    copy.assign(values[replica % len(values)])
        vars(self._model.history).update(pickle.loads(pickle.dumps(saved["history"])))
        load_states(self._owners, saved["attributes"])
        random.setstate(saved["dice"][0])
        numpy.random.set_state(saved["dice"][1])

    def _variables(self) -> list[tuple[Any, ...]]:
        """Each as its copies in this process, which can be read and set with no collective."""
        model, tf = self._model, self._tf
        found = [*model.variables, *(v for metric in model.metrics for v in metric.variables)]
        for optimizer in self._optimizers():
            found += optimizer.variables() if callable(optimizer.variables) else optimizer.variables
            if self._keras.__name__ == "tf_keras":  # It lists neither the rate nor the loss scale.
                parts = tf.train.TrackableView(optimizer).descendants()
                found += [each for each in parts if isinstance(each, tf.Variable)]
        unique = {id(each): each for each in found}.values()
        plain = [each if isinstance(each, tf.Variable) else each.value for each in unique]
        plain = [getattr(each, "_variable", each) for each in plain]  # Under mixed precision.
        return [tuple(getattr(each, "values", [each])) for each in plain]

    def _optimizers(self) -> list[Any]:
        """A model with its own train_step may have several."""
        found = [self._model.optimizer, *vars(self._model).values()]
        kinds = (self._keras.optimizers.Optimizer, type(self._model.optimizer))
        return list({id(o): o for o in found if o is not None and isinstance(o, kinds)}.values())

    def _begin_epoch(self, epoch: int, logs: Any = None) -> None:
        if epoch and not self._step:  # The script has chosen an initial_epoch.
            self._step = epoch * (self._model.history.params.get("steps") or 0)
        self._epoch, self._steps_before_epoch = epoch, self._step
        if saved := self._pending:
            self._steps_before_epoch -= saved["batch"]
            for callback in self._callbacks:
                for hook in _BATCH_HOOKS:
                    self._muting.enter_context(patch.object(callback, hook, lambda *_, **__: None))
            self._load(saved)  # Again, since the hooks so far have reset metrics and counters.
            self._pass_over(saved)

    def _pass_over(self, saved: State) -> None:
        model, earlier = self._model, self._batches_of_earlier_epochs(saved)
        is_passed = False

        def take_no_step(iterator: Iterator[Any]) -> Any:
            nonlocal is_passed
            for _ in range(0 if is_passed else earlier + saved["batch"]):
                next(iterator, None)
            is_passed = True
            return model.get_metrics_result()

        def pass_over_and_step(iterator: Iterator[Any]) -> Any:
            take_no_step(iterator)
            model.train_function = step
            return step(iterator)

        step = model.train_function
        self._muting.callback(setattr, model, "train_function", pass_over_and_step)
        model.train_function = take_no_step

    def _batches_of_earlier_epochs(self, saved: State) -> int:
        """With steps_per_epoch, all epochs share one pass over data that is long enough."""
        options, data = self._options, self._options["x"]
        length = math.inf
        if isinstance(data, self._tf.data.Dataset):
            length = known if (known := int(data.cardinality())) >= 0 else math.inf
        elif hasattr(data, "__len__"):
            length = 0
        steps = options["steps_per_epoch"] or 0
        if steps <= 0 or length < steps * (options["epochs"] - options["initial_epoch"]):
            return 0
        return int(steps * (saved["epoch"] - options["initial_epoch"]))

    def _begin_batch(self, batch: int, logs: Any = None) -> None:
        if self._pending and batch < self._pending["batch"]:
            return
        if self._pending:
            self._pending = None
            self._muting.close()
        self._batch, self._step = batch, self._steps_before_epoch + batch
        self._fit.reach(self._step)

    def _end_batch(self, batch: int, logs: Any = None) -> None:
        """Keras 3 may call this late, from another thread, but always within the epoch."""
        self._step = max(self._step, self._steps_before_epoch + batch + 1)

    def _needed_files(self) -> Iterator[Path]:
        """The newest that each ModelCheckpoint has written, wherever that is."""
        for callback in self._callbacks:
            if isinstance(callback, self._keras.callbacks.ModelCheckpoint):
                folder, name = os.path.split(os.fspath(callback.filepath))
                pattern = re.sub(r"\{.*?\}", "*", name)
                files = [path for path in Path(folder).glob(pattern or "*") if path.is_file()]
                yield from sorted(files, key=os.path.getmtime)[-1:]


def _is_matrix(copies: tuple[Any, ...]) -> bool:
    return len(copies[0].shape) > 1
