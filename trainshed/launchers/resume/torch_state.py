"""What the torch frameworks' fits have in common: weights, random states and the data's place."""

import dataclasses
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from ...checkpoints.recipes import digest
from .attributes import Attributes
from .identity import chosen_seed, numbers_in
from .teams import Ranks, TorchRanks

_WHOLE, _SHARDS = "state.pt", "shards"


def join(world_size: int) -> Ranks:
    return TorchRanks() if world_size > 1 else Ranks()


def shapes_of(model: Any) -> str:
    parameters = model.named_parameters()
    return digest((n, None if torch.nn.parameter.is_lazy(p) else p.shape) for n, p in parameters)


def model_choices(model: Any) -> dict[str, Any]:
    layers = re.sub(r"0x[0-9a-f]+", "", repr(model))
    frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
    return {
        "network": digest([layers, *frozen]),
        "seed of torch": chosen_seed(torch.initial_seed()),
    }


def optimizer_choices(optimizers: Iterable[Any]) -> list[object]:
    return [[type(each).__name__, *map(numbers_in, each.param_groups)] for each in optimizers]


def callback_attributes(callback: object, model: Any) -> Attributes:
    def is_own_module(value: Any) -> bool:
        if not isinstance(value, torch.nn.Module):
            return False
        return set(map(id, value.parameters())).isdisjoint(map(id, model.parameters()))

    return Attributes(callback, is_own_module=is_own_module)


def is_sharded(model: Any) -> bool:
    """By FSDP in either version, or for tensor parallelism."""
    has_shards = any(type(each).__name__ == "DTensor" for each in model.parameters())
    kinds = {type(module).__name__ for module in model.modules()}
    return has_shards or "FullyShardedDataParallel" in kinds


def save_weights(
    folder: Path, ranks: Ranks, model: Any, optimizers: Sequence[Any], omits_frozen: bool = False
) -> None:
    """Rank 0 writes a model that all ranks hold, and each rank its share of a sharded one."""
    folder.mkdir(exist_ok=True)
    if is_sharded(model):
        from torch.distributed import checkpoint

        try:
            state = _sharded_state(model, optimizers, omits_frozen)
            checkpoint.save(state, checkpoint_id=folder / _SHARDS)
        except checkpoint.CheckpointException as error:  # It is no Exception.
            raise OSError(str(error).splitlines()[-1]) from None
    elif ranks.is_main:
        weights = model.state_dict()
        if omits_frozen:
            kept = {name for name, each in model.named_parameters() if each.requires_grad}
            kept |= {name for name, _ in model.named_buffers()}
            weights = {name: value for name, value in weights.items() if name in kept}
        torch.save((weights, [each.state_dict() for each in optimizers]), folder / _WHOLE)


def load_weights(
    folder: Path, model: Any, optimizers: Sequence[Any], omits_frozen: bool = False
) -> None:
    if is_sharded(model):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict

        state = _sharded_state(model, optimizers, omits_frozen)
        # A parameter that never had a gradient has no state in the optimizer.
        planner = checkpoint.DefaultLoadPlanner(allow_partial_load=True)
        checkpoint.load(state, checkpoint_id=folder / _SHARDS, planner=planner)
        set_state_dict(
            model,
            optimizers,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizers"],
            options=StateDictOptions(strict=not omits_frozen),
        )
        return
    weights, states = load_file(folder / _WHOLE)
    model.load_state_dict(weights, strict=not omits_frozen)
    for optimizer, optimizer_state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(optimizer_state)


def load_file(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)


def _sharded_state(model: Any, optimizers: Sequence[Any], omits_frozen: bool) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    options = StateDictOptions(ignore_frozen_params=omits_frozen)
    weights, states = get_state_dict(model, optimizers, options=options)
    return {"model": weights, "optimizers": states}


def modes_of(model: Any) -> tuple[list[bool], list[bool]]:
    """What a script changes as it freezes and thaws layers."""
    training = [module.training for module in model.modules()]
    return training, [each.requires_grad for each in model.parameters()]


def set_modes(model: Any, modes: tuple[list[bool], list[bool]]) -> None:
    for module, is_training in zip(model.modules(), modes[0], strict=False):
        module.training = is_training
    for parameter, learns in zip(model.parameters(), modes[1], strict=False):
        if parameter.requires_grad != learns:
            parameter.requires_grad = learns


class Dice:
    """The random states of this process at one moment, and of its loaders' own generators."""

    def __init__(self, loaders: Iterable[Any] = (), with_gpu: bool = False) -> None:
        self._python = random.getstate()
        self._numpy = numpy.random.get_state()
        self._torch = torch.get_rng_state()
        self._loaders = [each.get_state() for each in _generators(loaders)]
        uses_gpu = with_gpu and torch.cuda.is_initialized()
        self._gpu = torch.cuda.get_rng_state() if uses_gpu else None

    def restore(self, loaders: Iterable[Any] = ()) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        for generator, state in zip(_generators(loaders), self._loaders, strict=False):
            generator.set_state(state)
        if self._gpu is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(self._gpu)


def _generators(loaders: Iterable[Any]) -> Iterator[Any]:
    for loader in loaders:
        batched = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        for owner in (loader, getattr(loader, "sampler", None), batched):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                yield generator


@dataclasses.dataclass
class Position:
    """How many batches an epoch has taken, and the random states from which they came.

    A loader draws its order as it is opened or first asked, and some prepare one batch ahead.
    """

    epoch: int
    at_opening: Dice
    batches: int = 0
    at_first: Dice | None = None
    at_latest: Dice | None = None

    def note_batch(self, may_be_saved: bool) -> None:
        """Call it before each is taken. Reading the states would slow a short step."""
        if may_be_saved or not self.batches:
            self.at_latest = Dice()
        self.at_first = self.at_first or self.at_latest
        self.batches += 1

    def replay(
        self, loaders: Sequence[Any], open_epoch: Callable[[], Iterator[Any]], skipped: int = 0
    ) -> Iterator[Any]:
        """An iterator that is where the saved one was. `open_epoch` may have skipped some."""
        self.at_opening.restore(loaders)
        iterator = open_epoch()
        for number in range(skipped, self.batches):
            assert self.at_first and self.at_latest
            if number == skipped:
                self.at_first.restore()
            elif number == self.batches - 1:
                self.at_latest.restore()
            next(iterator, None)
        return iterator
