"""What a hand-written loop changes without having named it: a step count, a best score, an average.

Left as they were before the loop, they would make a resumed script train another model.
"""

import contextlib
import itertools
import math
import pickle
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from types import FrameType
from typing import Any, NamedTuple

import torch

from .attributes import LARGE, count_numbers
from .packing import Packer, is_module, is_plain_tensor, sum_of
from .scopes import Key, Namespaces, Scopes, variables_in
from .torch_state import is_sharded

_HELPERS = ("Optimizer", "Scheduler", "GradScaler", "ReduceLROnPlateau")
"""Classes are known by their names, since timm and accelerate have their own."""


class Changes(NamedTuple):
    values: dict[Key, bytes]
    """Of the variables that have been assigned."""
    contents: dict[Key, bytes]
    """Of the lists, dicts and sets that were there before the loop."""
    weights: dict[Key, Any]
    """Of the models that were there before the loop."""
    copies: dict[Key, tuple[bool, bytes]]
    """What holds a copy of a model or its weights, and whether that was changed in place."""
    parameters: list[Any]
    """Those that an optimizer trains outside any model."""


class Variables:
    def __init__(self, frame: FrameType, named: Mapping[str, Any]) -> None:
        self._named = named
        self.helpers: dict[str, Any] = {}
        """The optimizers, schedulers and scalers that were not named."""
        # The loop may replace a model, whose memory must then be freed.
        self._models: MutableMapping[Key, Any] = weakref.WeakValueDictionary()
        self._containers: dict[Key, Any] = {}
        self._data: set[Key] = set()
        self._taken = set(map(id, named.values()))
        self._scopes = Scopes(frame, lambda each: id(each) in self._taken or _is_helper(each))
        with self._scopes.open() as scopes:
            variables = self._unnamed(scopes)
            self._sort(variables)
            objects = [*named.values(), *self.helpers.values()]
            self.optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
            self._paired = _paired_lists(list(variables.values()))
            packer = self._packer()
            self._first_values = self._values(scopes, packer)
            self._first_contents = self._contents(packer)
            self._first_copies = {
                key: packer.dump(_content(value), is_summary=True)
                for key, value in self._copies(scopes, packer).items()
            }
        self._first_ids = {key: id(value) for key, value in variables.items()}
        self._first_sums = {key: _sums(model) for key, model in self._models.items()}

    def changes(self) -> Changes:
        # A frozen model, such as a teacher, may be far larger than all that is trained.
        weights = {
            key: model.state_dict()
            for key, model in self._models.items()
            if _sums(model) != self._first_sums[key]
        }
        packer, copies = self._packer(), {}
        with self._scopes.open() as scopes:
            values = dict(self._values(scopes, packer).items() - self._first_values.items())
            for key, value in self._copies(scopes, packer).items():
                in_place = isinstance(value, list | dict) and id(value) == self._first_ids.get(key)
                content = _content(value) if in_place else value
                if packer.dump(content, is_summary=True) != self._first_copies.get(key):
                    copies[key] = in_place, packer.dump(content)
        contents = dict(self._contents(packer).items() - self._first_contents.items())
        parameters = [each.detach() for each in self._loose_parameters()]
        return Changes(values, contents, weights, copies, parameters)

    def restore(self, changes: Changes) -> None:
        """It passes over what a mended script no longer has."""
        for key in changes.weights.keys() & self._models.keys():
            self._models[key].load_state_dict(changes.weights[key])
        for parameter, saved in zip(self._loose_parameters(), changes.parameters, strict=False):
            parameter.detach().copy_(saved)
        packer = self._packer()
        # With the first values, since the lines at the top of an epoch may have changed them.
        contents = self._first_contents | changes.contents
        for key, pickled in contents.items() - self._contents(packer).items():
            with contextlib.suppress(KeyError):
                if not self._is_paired(content := packer.load(pickled)):
                    _refill(self._containers[key], content)
        with self._scopes.open(to_write=True) as scopes:
            values = self._first_values | changes.values
            for (scope, name), pickled in values.items() - self._values(scopes, packer).items():
                with contextlib.suppress(KeyError):
                    if not self._is_paired(value := packer.load(pickled)):
                        scopes[scope][name] = value
            for (scope, name), (in_place, pickled) in changes.copies.items():
                with contextlib.suppress(KeyError):
                    value = packer.load(pickled)
                    if in_place and type(scopes[scope][name]) is type(value):
                        _refill(scopes[scope][name], value)
                    else:
                        scopes[scope][name] = value
            self._scopes.let_go_of(changes.copies)

    def release(self) -> None:
        """For after anything else has read the frame's locals, of which it then keeps a copy."""
        with self._scopes.open():
            pass

    def _sort(self, variables: Mapping[Key, Any]) -> None:
        """Finds the helpers, the models, the containers and the data."""
        models = filter(is_module, self._named.values())
        known_tensors = {id(tensor) for model in models for tensor in _tensors(model)}
        for key, value in variables.items():
            if id(value) in self._taken:
                continue  # Under another name.
            if _is_helper(value):
                self.helpers[" ".join(key)] = value
                self._taken.add(id(value))
            elif is_module(value):
                own_tensors = set(map(id, _tensors(value)))
                if not (own_tensors <= known_tensors or is_sharded(value)):
                    self._models[key] = value
                    known_tensors |= own_tensors
            elif LARGE < (count := _count(value)) < math.inf:
                self._data.add(key)
            elif count <= LARGE and isinstance(value, list | dict | set):
                self._containers[key] = value

    def _is_paired(self, value: Any) -> bool:
        """Labels that are shuffled with their inputs must not be put back without them."""
        if type(value) not in (list, tuple):
            return False
        alike = [each for each in self._paired if len(each) == len(value)]
        return bool(alike) and _in_any_order(value) in alike

    def _packer(self) -> Packer:
        named = {name: each for name, each in self._named.items() if is_module(each)}
        whole = {name: each for name, each in named.items() if not is_sharded(each)}
        return Packer(self._containers, {**whole, **self._models}, self.optimizers)

    def _loose_parameters(self) -> list[Any]:
        models = [*filter(is_module, self._named.values()), *self._models.values()]
        known = {id(each) for model in models for each in model.parameters()}
        groups = [group for each in self.optimizers for group in each.param_groups]
        trained = [each for group in groups for each in group["params"]]
        return [each for each in trained if id(each) not in known and is_plain_tensor(each)]

    def _values(self, scopes: Namespaces, packer: Packer) -> dict[Key, bytes]:
        variables = self._unnamed(scopes).items()
        return {key: packer.dump(value) for key, value in variables if _count(value) <= LARGE}

    def _contents(self, packer: Packer) -> dict[Key, bytes]:
        plain = {key: each for key, each in self._containers.items() if _count(each) < math.inf}
        return {key: packer.dump(each.copy()) for key, each in plain.items()}

    def _copies(self, scopes: Namespaces, packer: Packer) -> dict[Key, Any]:
        # A variable may have become another name for a named model. A named dict is saved whole.
        candidates = self._unnamed(scopes) | {
            key: value for key, value in variables_in(scopes).items() if is_module(value)
        }
        copies = {key: value for key, value in candidates.items() if packer.holds_weights(value)}
        self._scopes.let_go_of(copies)
        return copies

    def _unnamed(self, scopes: Namespaces) -> dict[Key, Any]:
        return {
            key: value
            for key, value in variables_in(scopes).items()
            if id(value) not in self._taken and key not in self._data
        }


def _content(value: Any) -> Any:
    """A container itself may be pickled as only a reference."""
    return value.copy() if isinstance(value, list | dict) else value


def _refill(container: Any, content: Any) -> None:
    """In place, since something else may hold it too."""
    container.clear()
    if isinstance(container, list):
        container.extend(content)
    else:
        container.update(content)


def _count(value: Any) -> float:
    """Arrays are not kept. Most are batches or activations, and an optimizer may hold the rest."""
    return count_numbers(value, with_arrays=False)


def _paired_lists(values: list[Any]) -> list[list[str]]:
    """Those that would be kept, and are as long as a list or an array that is not."""
    lists = [each for each in values if type(each) in (list, tuple)]
    kept = [each for each in lists if _count(each) <= LARGE]
    kept_ids = set(map(id, kept))
    lengths = {len(each) for each in lists if id(each) not in kept_ids}
    for each in values:
        is_table = type(each).__module__.partition(".")[0] in ("numpy", "pandas", "scipy")
        if is_plain_tensor(each) or (is_table and type(getattr(each, "shape", None)) is tuple):
            lengths.update(each.shape[:1])
    paired = [_in_any_order(each) for each in kept if len(each) > 1 and len(each) in lengths]
    # A list of indices is the order itself, and so is right on its own.
    return [each for each in paired if each != _in_any_order(range(len(each)))]


def _in_any_order(items: Any) -> list[str]:
    return sorted(map(repr, items))


def _is_helper(value: Any) -> bool:
    """By its type alone, since a lazy module or a proxy may act on any look at it."""
    kind = type(value)
    is_likely = any(base.__name__.endswith(_HELPERS) for base in kind.__mro__)
    return is_likely and hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def _tensors(model: Any) -> Iterator[Any]:
    return itertools.chain(model.parameters(), model.buffers())


def _sums(model: Any) -> bytes:
    """As bytes, in which a NaN equals itself."""
    real = [t for t in _tensors(model) if not (t.is_meta or torch.nn.parameter.is_lazy(t))]
    return pickle.dumps(list(map(sum_of, real)))
