"""A hand-written torch loop, for trainshed.resumable."""

import copy
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ...checkpoints.recipes import TRAINING_DATA, Recipe
from . import torch_state
from .fit import LIMIT, Fit, State, is_watched, leave_alone
from .identity import digest_of_data
from .teams import HorovodRanks, Ranks
from .torch_state import Dice, Position
from .variables import Variables

METHOD = "the loop"


def join() -> Ranks | None:
    """None if the loop is to be left alone."""
    if not is_watched():
        return None
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch_state.join(torch.distributed.get_world_size())
    if (horovod := sys.modules.get("horovod.torch")) and horovod.is_initialized():
        return HorovodRanks(horovod)
    if "mpi4py.MPI" in sys.modules and os.environ.get("WORLD_SIZE", "1") != "1":
        leave_alone(METHOD, "its ranks are joined only by mpi4py")
        return None
    return Ranks()


class Loop:
    def __init__(
        self,
        ranks: Ranks,
        epochs: int,
        loader: Iterable[Any],
        objects: Mapping[str, Any],
        caller: FrameType,
    ) -> None:
        # An optimizer that was not named may belong to another loop, and never step in this one.
        self._awaits_steps = any(isinstance(o, torch.optim.Optimizer) for o in objects.values())
        self._variables = Variables(caller, objects)
        objects = {**objects, **self._variables.helpers}
        self._epochs, self._loader = epochs, loader
        self._models = {n: o for n, o in objects.items() if isinstance(o, torch.nn.Module)}
        self._optimizers = self._variables.optimizers
        shared = {id(each) for name in self._models for each in self._parts(name)}
        shared |= set(map(id, self._models.values()))
        self._others = {name: each for name, each in objects.items() if id(each) not in shared}
        self._fit = Fit(METHOD, ranks, self._write)
        self._position = Position(0, Dice())
        self._step = 0
        self._pending: State | None = None
        self._has_stepped = True

    def epochs(self) -> Iterator[tuple[int, Iterator[tuple[int, Any]]]]:
        fit = self._fit
        hooks = [each.register_step_post_hook(self._note_step) for each in self._inner_optimizers]
        try:
            with fit:
                fit.open(self._describe)
                self._variables.release()
                first = self._resume(fit.resumed) if fit.resumed else 0
                for epoch in range(first, 0 if fit.was_finished else self._epochs):
                    yield epoch, self._batches(epoch)
                fit.finish(self._step)
        finally:
            for hook in hooks:
                hook.remove()

    def _batches(self, epoch: int) -> Iterator[tuple[int, Any]]:
        loader, saved, self._pending = self._loader, self._pending, None
        if saved:
            self._position = saved["position"]
            if hasattr(loader, "set_epoch"):  # accelerate's loader counts the epochs itself.
                loader.set_epoch(epoch)
            batches = self._position.replay([loader], lambda: iter(loader))
            self._load_own(saved)  # Again: the lines at the top of the epoch have run once more.
        else:
            self._position = Position(epoch, Dice([loader]))
            batches = iter(loader)
        while True:
            # Gradients that are being accumulated are in no checkpoint.
            if self._has_stepped:
                self._fit.reach(self._step)
            self._position.note_batch(self._fit.may_save_next)
            try:
                batch = next(batches)
            except StopIteration:
                return
            self._step += 1
            self._has_stepped = not self._awaits_steps
            yield self._position.batches - 1, batch

    def _note_step(self, *_: object) -> None:
        self._has_stepped = self._awaits_steps = True

    def _describe(self) -> Recipe:
        choices = {
            "optimizer": torch_state.optimizer_choices(self._optimizers),
            "batch size of the loader": getattr(self._loader, "batch_size", None),
            LIMIT: self._epochs,
            TRAINING_DATA: digest_of_data(self._loader),
        }
        identity: dict[str, Any] = {"list of objects": sorted([*self._models, *self._others])}
        for name, model in self._models.items():
            identity[f"shape of {name}"] = torch_state.shapes_of(model)
            choices[name] = torch_state.model_choices(model)
        return Recipe(identity, choices)

    def _write(self, folder: Path) -> State:
        for name, model in self._models.items():
            place = folder / f"model-{name}"
            torch_state.save_weights(place, self._fit.ranks, model, self._parts(name))
        return {
            "step": self._step,
            "awaits steps": self._awaits_steps,
            "position": self._position,
            "dice": Dice([self._loader], with_gpu=True),
            "modes": [torch_state.modes_of(each) for each in self._models.values()],
            "rates": [[group["lr"] for group in each.param_groups] for each in self._optimizers],
            "variables": self._variables.changes(),
            "others": {
                name: each if isinstance(each, dict) else each.state_dict()
                for name, each in self._others.items()
            },
        }

    def _resume(self, saved: State) -> int:
        """Returns the epoch to begin with."""
        with self._fit.loading():
            for name, model in self._models.items():
                place = self._fit.folder / f"model-{name}"
                torch_state.load_weights(place, model, self._parts(name))
            self._load_own(saved)
        self._step, self._awaits_steps = saved["step"], saved["awaits steps"]
        if saved["is_finished"]:
            return int(saved["position"].epoch) + 1
        self._pending = saved
        return int(saved["position"].epoch)

    def _load_own(self, saved: State) -> None:
        self._variables.restore(saved["variables"])
        for name, state in copy.deepcopy(saved["others"]).items():
            if isinstance(self._others[name], dict):
                self._others[name].update(state)
            else:
                self._others[name].load_state_dict(state)
        for optimizer, rates in zip(self._optimizers, saved["rates"], strict=True):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        for model, modes in zip(self._models.values(), saved["modes"], strict=True):
            torch_state.set_modes(model, modes)
        saved["dice"].restore([self._loader])

    def _parts(self, name: str) -> list[Any]:
        """The optimizers that train only this model, and are saved with it."""
        own = set(map(id, self._models[name].parameters()))
        return [
            optimizer
            for optimizer in self._optimizers
            if own.issuperset(id(p) for group in optimizer.param_groups for p in group["params"])
        ]

    @property
    def _inner_optimizers(self) -> list[Any]:
        """accelerate wraps an optimizer, and takes no hooks."""
        return [getattr(each, "optimizer", each) for each in self._optimizers]
