"""What a hand-written loop changes without having named it: a step count, a best score, an average.

Left as they were before the loop, they would make a resumed script train another model.
"""

import contextlib
import ctypes
import io
import itertools
import math
import pickle
from collections.abc import Collection, Iterator, MutableMapping
from types import FrameType
from typing import Any, NamedTuple

import torch

from .attributes import LARGE, count_numbers
from .torch_state import is_sharded

_HELPERS = ("Optimizer", "Scheduler", "GradScaler", "ReduceLROnPlateau")
"""Classes are known by their names, since timm and accelerate have their own."""

_Key = tuple[str, str]
"""A variable's scope and name."""


class Changes(NamedTuple):
    values: dict[_Key, bytes]
    """Of the variables that have been assigned."""
    contents: dict[_Key, bytes]
    """Of the lists, dicts and sets that were there before the loop."""
    weights: dict[_Key, Any]


class Variables:
    """The locals and globals of the code that has the loop, and the attributes of its `self`."""

    def __init__(self, frame: FrameType, named: Collection[object]) -> None:
        self._frame, self._first_locals = frame, set(frame.f_locals)
        self.helpers: dict[str, Any] = {}
        """The optimizers, schedulers and scalers that were not named."""
        self._models: dict[_Key, Any] = {}
        self._containers: dict[_Key, Any] = {}
        self._data: set[_Key] = set()
        named_models = [each for each in named if isinstance(each, torch.nn.Module)]
        named_tensors = {id(tensor) for model in named_models for tensor in _tensors(model)}
        self._taken = set(map(id, named))
        for key, value in self._unnamed().items():
            if id(value) in self._taken:
                continue  # Under another name.
            if _is_helper(value):
                self.helpers[" ".join(key)] = value
                self._taken.add(id(value))
            elif issubclass(type(value), torch.nn.Module):
                is_named = named_tensors.issuperset(map(id, _tensors(value)))
                if not (is_named or is_sharded(value)):
                    self._models[key] = value
            elif LARGE < (count := _count(value)) < math.inf:
                self._data.add(key)
            elif count <= LARGE and isinstance(value, list | dict | set):
                self._containers[key] = value
        self._keys_by_id = {id(each): key for key, each in self._containers.items()}
        self._first_values, self._first_contents = self._values(), self._contents()
        self._first_sums = {key: _sums(model) for key, model in self._models.items()}

    def changes(self) -> Changes:
        # A frozen model, such as a teacher, may be far larger than all that is trained.
        weights = {
            key: model.state_dict()
            for key, model in self._models.items()
            if _sums(model) != self._first_sums[key]
        }
        values = dict(self._values().items() - self._first_values.items())
        contents = dict(self._contents().items() - self._first_contents.items())
        return Changes(values, contents, weights)

    def restore(self, changes: Changes) -> None:
        """It passes over what a mended script no longer has."""
        for key in changes.weights.keys() & self._models.keys():
            self._models[key].load_state_dict(changes.weights[key])
        # With the first values, since the lines at the top of an epoch may have changed them.
        contents = (self._first_contents | changes.contents).items() - self._contents().items()
        values = (self._first_values | changes.values).items() - self._values().items()
        for key, pickled in contents:
            with contextlib.suppress(KeyError):
                _refill(self._containers[key], self._load(pickled))
        with self._scopes() as scopes:
            for (scope, name), pickled in values:
                with contextlib.suppress(KeyError):
                    scopes[scope][name] = self._load(pickled)
            if isinstance(scopes.get("local"), dict):  # Before Python 3.13 it is only a copy.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), 0)

    def _values(self) -> dict[_Key, bytes]:
        variables = self._unnamed().items()
        return {key: self._dump(value) for key, value in variables if _count(value) <= LARGE}

    def _contents(self) -> dict[_Key, bytes]:
        containers = self._containers.items()
        return {key: self._dump(each.copy()) for key, each in containers if _count(each) < math.inf}

    def _dump(self, value: Any) -> bytes:
        """The containers go by their names, so that what shared one still does when resumed."""
        keys = self._keys_by_id

        class Pickler(pickle.Pickler):
            def persistent_id(self, each: object) -> _Key | None:
                return keys.get(id(each))

        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def _load(self, pickled: bytes) -> Any:
        containers = self._containers

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: _Key) -> Any:
                return containers[key]

        return Unpickler(io.BytesIO(pickled)).load()

    def _unnamed(self) -> dict[_Key, Any]:
        with self._scopes() as scopes:
            return {
                (scope, name): value
                for scope, values in scopes.items()
                for name, value in list(values.items())
                if id(value) not in self._taken
                and (scope, name) not in self._data
                and not name.startswith("__")
            }

    @contextlib.contextmanager
    def _scopes(self) -> Iterator[dict[str, MutableMapping[str, Any]]]:
        own, module = self._frame.f_locals, self._frame.f_globals
        scopes: dict[str, MutableMapping[str, Any]] = {"global": module}
        scopes["self"] = getattr(own.get("self"), "__dict__", {})
        if own is not module:
            scopes["local"] = own
        yield scopes
        if isinstance(scopes.get("local"), dict):
            # The frame keeps this copy, which would hold a step's tensors in the GPU's memory.
            for name in own.keys() - self._first_locals:
                del own[name]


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
    return pickle.dumps([t.detach().sum(dtype=torch.float64).item() for t in real])
