"""Pickles a loop's variables, so that what shared an object before a stop still does after it.

It also knows a copy of a model's weights, such as the best so far, from other tensors. Those are
mostly batches and activations, and are not worth a checkpoint's room.
"""

import collections
import copy
import io
import itertools
import math
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from .attributes import count_numbers
from .torch_state import modes_of, set_modes

_DICTS = (dict, collections.OrderedDict)
_SEQUENCES = (list, tuple, collections.deque)
_DEEPEST = 8
_MOST_SEARCHED = 100
"""Items of a list or dict. A longer one is data, unless it is itself a copy of the weights."""


class _Pickler(pickle.Pickler):
    stand_in: Callable[[object], object]

    def persistent_id(self, value: object) -> object:
        return self.stand_in(value)


class _Unpickler(pickle.Unpickler):
    resolve: Callable[..., Any]

    def persistent_load(self, stand_in: Any) -> Any:
        return self.resolve(*stand_in)


class Packer:
    """For one save or one load, since it holds on to what it is given."""

    def __init__(
        self,
        containers: Mapping[Any, Any],
        models: Mapping[Any, Any],
        optimizers: Iterable[Any],
    ) -> None:
        """The containers, and the models with their parts, are pickled as references."""
        self._known: dict[Hashable, Any] = {("list", key): each for key, each in containers.items()}
        self._names: set[str] = set()
        self._shapes: set[Any] = set()
        self._shapes_in_order: list[list[Any]] = []
        for key, model in models.items():
            self._learn(key, model)
        self._references = {_identity(each): name for name, each in reversed(self._known.items())}
        states = (state for each in optimizers for state in each.state.values())
        self._optimizer_state = {id(leaf) for state in states for leaf in _leaves(state)}

    def holds_weights(self, value: Any) -> bool:
        """And nothing else that would be costly or unsafe to pickle."""
        return self._has_weights(value) and all(map(self._is_storable, _leaves(value)))

    def dump(self, value: Any, is_summary: bool = False) -> bytes:
        """A summary has only each tensor's sum, to tell whether the value has changed."""
        pickler = _Pickler(file := io.BytesIO())
        pickler.stand_in = lambda each: self._stand_in(each, is_summary)
        pickler.dump(value)
        return file.getvalue()

    def load(self, pickled: bytes) -> Any:
        """It raises KeyError for a reference to what the script no longer has."""
        unpickler = _Unpickler(io.BytesIO(pickled))
        unpickler.resolve = self._resolve
        return unpickler.load()

    def _learn(self, key: Hashable, model: Any) -> None:
        self._known |= {("module", key, name): each for name, each in model.named_modules()}
        parameters = torch.nn.Module.named_parameters(model, remove_duplicate=False)
        for name, tensor in itertools.chain(parameters, model.named_buffers()):
            # DistributedDataParallel and torch.compile put words of their own in front.
            words = name.split(".")
            self._names.update(".".join(words[first:]) for first in range(len(words)))
            if is_plain_tensor(tensor):
                self._known["tensor", key, name] = tensor
                self._shapes.add(tensor.shape)
        plain = list(filter(is_plain_tensor, model.parameters()))
        self._shapes_in_order.append([each.shape for each in plain])
        self._shapes_in_order.append([each.shape for each in plain if each.requires_grad])

    def _has_weights(self, value: Any, depth: int = 0) -> bool:
        if is_module(value):
            return True
        if type(value) not in _DICTS + _SEQUENCES or not value or depth > _DEEPEST:
            return False
        items = value.values() if type(value) in _DICTS else value
        if all(map(is_plain_tensor, items)):
            if type(value) in _DICTS:
                return all(itertools.starmap(self._is_weight, value.items()))
            return [each.shape for each in value] in self._shapes_in_order
        if len(value) > _MOST_SEARCHED:
            return False
        return any(self._has_weights(each, depth + 1) for each in items)

    def _is_weight(self, name: object, tensor: Any) -> bool:
        """peft renames an adapter's weights. A batch's keys have no dots."""
        return name in self._names or (tensor.shape in self._shapes and "." in str(name))

    def _is_storable(self, leaf: Any) -> bool:
        if is_module(leaf):
            return id(leaf) in self._references or self._original_of(leaf) is not None
        if is_plain_tensor(leaf):
            # That is a checkpoint of the script's own, which it makes anew for each save.
            return id(leaf) not in self._optimizer_state
        return count_numbers(leaf) < math.inf

    def _original_of(self, module: Any) -> Hashable | None:
        layout = _layout(module)
        for name, each in self._known.items():
            if layout and type(each) is type(module) and _layout(each) == layout:
                return name
        return None

    def _stand_in(self, value: Any, is_summary: bool) -> tuple[Any, ...] | None:
        is_tensor = is_plain_tensor(value)
        if name := self._references.get(_identity(value)):
            return "known", name, is_tensor and not value.requires_grad
        if is_tensor and is_summary:
            return "sum", sum_of(value)
        if is_tensor and value.grad_fn:  # It would come back as a leaf that cannot be written to.
            return "detached", value.detach()
        if is_module(value):
            # A model's class may be a local one, and its hooks lambdas, which pickle refuses.
            return "copy", self._original_of(value), value.state_dict(), modes_of(value)
        return None

    def _resolve(self, kind: str, *parts: Any) -> Any:
        if kind == "known":
            name, is_detached = parts
            return self._known[name].detach() if is_detached else self._known[name]
        if kind == "detached":
            return parts[0]
        name, weights, modes = parts
        twin = copy.deepcopy(self._known[name])
        devices = {each.device for each in weights.values() if is_plain_tensor(each)}
        if len(devices) == 1:  # Scripts move the copy off the GPU.
            twin.to(*devices)
        twin.load_state_dict(weights)
        set_modes(twin, modes)
        return twin


def is_module(value: Any) -> bool:
    """By its type alone, since a lazy import or a proxy may act on any look at it."""
    return issubclass(type(value), torch.nn.Module)


def is_plain_tensor(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):  # Such as a sharded or lazy one.
        return False
    is_special = value.is_meta or value.is_nested or value.is_quantized
    return value.layout == torch.strided and not is_special


def sum_of(tensor: Any) -> Any:
    return tensor.detach().sum(dtype=torch.float64).item()


def _identity(value: Any) -> Hashable:
    """A state dict has tensors of its own, which share the model's memory."""
    if is_plain_tensor(value):
        return value.device, value.data_ptr(), value.shape, value.stride()
    return id(value)


def _layout(module: Any) -> list[Any]:
    return [(name, each.shape) for name, each in module.named_parameters() if is_plain_tensor(each)]


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if type(value) not in _DICTS + _SEQUENCES or depth > _DEEPEST:
        yield value
        return
    for each in [*value, *value.values()] if type(value) in _DICTS else value:
        yield from _leaves(each, depth + 1)
