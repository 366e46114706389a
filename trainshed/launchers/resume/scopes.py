"""Reads and writes the variables of the code that has a loop, and its own objects' attributes."""

import abc
import argparse
import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import FrameType, SimpleNamespace
from typing import Any, Generic

_PLAIN_BASES = (abc.ABC, Generic, SimpleNamespace, *argparse.Namespace.__mro__)

Key = tuple[str, str]
"""A variable's scope and name."""
Namespaces = dict[str, MutableMapping[str, Any]]


class Scopes:
    def __init__(self, frame: FrameType, saves_itself: Callable[[object], bool]) -> None:
        self._frame, self._saves_itself = frame, saves_itself
        self._lasting_locals = set(frame.f_locals)
        # An object keeps its first name, whichever variable holds it later.
        self._first_objects = self._own_objects(self._of_frame())
        self._first_names = {id(each): name for name, each in self._first_objects.items()}

    @contextlib.contextmanager
    def open(self, to_write: bool = False) -> Iterator[Namespaces]:
        namespaces = self._of_frame()
        objects = self._own_objects(namespaces)
        for name, each in objects.items():
            namespaces.setdefault(self._first_names.get(id(each), name), vars(each))
        yield namespaces
        if isinstance(copied := namespaces.get("local"), dict):  # Before Python 3.13.
            if to_write:
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), 0)
            # The frame keeps this copy, which would hold replaced tensors in the GPU's memory.
            for name in copied.keys() - self._lasting_locals:
                del copied[name]

    def let_go_of(self, keys: Iterable[Key]) -> None:
        """These are large, and must be freed when the script assigns something else."""
        self._lasting_locals -= {name for scope, name in keys if scope == "local"}

    def _of_frame(self) -> Namespaces:
        own, module = self._frame.f_locals, self._frame.f_globals
        namespaces: Namespaces = {"global": module}
        namespaces["self"] = getattr(own.get("self"), "__dict__", {})
        if own is not module:
            namespaces["local"] = own
        return namespaces

    def _own_objects(self, namespaces: Namespaces) -> dict[str, Any]:
        objects, seen = {}, {id(namespaces["self"])}
        for key, value in variables_in(namespaces).items():
            is_new = _is_own_object(value) and id(vars(value)) not in seen
            if is_new and not self._saves_itself(value):
                objects[" ".join(key)] = value
                seen.add(id(vars(value)))
        return objects


def variables_in(namespaces: Namespaces) -> dict[Key, Any]:
    return {
        (scope, name): value
        for scope, values in namespaces.items()
        for name, value in list(values.items())
        if not name.startswith("__")
    }


def _is_own_object(value: Any) -> bool:
    """Of the script's own class, like an early stopper. A source of data finds its own place."""
    kind = type(value)
    if not all(base in _PLAIN_BASES or _is_own_class(base) for base in kind.__mro__):
        return False
    is_data = any(hasattr(kind, name) for name in ("__iter__", "__next__", "__getitem__"))
    return not is_data and "__dict__" in dir(kind)


def _is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_installed = not file or "-packages/" in file or "/lib/python3" in file
    return not is_installed and not kind.__module__.startswith("trainshed.")
