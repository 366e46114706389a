"""What a script's own objects remember between steps: a best score, a counter, an average.

No framework saves it, unless the script was written to resume.
"""

import collections
import math
import os
import pickle
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath
from typing import Any

LARGE = 100_000
"""Numbers. On a model, more than this before the first step is its data, which does not change."""


class Attributes:
    """Of one object, those that hold plain data and have changed since this was made."""

    def __init__(
        self,
        owner: object,
        ignored: Collection[str] = (),
        holds_data: bool = False,
        is_own_module: Callable[[object], bool] = lambda _value: False,
    ) -> None:
        self.kind = type(owner).__name__
        self._owner, self._ignored, self._is_own_module = owner, set(ignored), is_own_module
        self._first = {}
        for name, value, count in self._plain():
            if count <= LARGE:
                self._first[name] = pickle.dumps(value)
            elif holds_data:
                self._ignored.add(name)

    def state(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value, count in self._plain()
            if count > LARGE or pickle.dumps(value) != self._first.get(name)
        }
        for name, value in vars(self._owner).items():
            if self._is_own_module(value):
                state[name] = _Weights(value.state_dict())
        return state

    def load(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            present: Any = vars(self._owner).get(name)
            is_new = isinstance(present, str | PurePath) and self._is_new(name, present)
            if isinstance(value, _Weights):
                if present is not None:
                    present.load_state_dict(collections.OrderedDict(value))
            elif is_new and os.path.isdir(present):
                continue  # A temporary folder of this attempt.
            elif isinstance(present, list) and isinstance(value, list):
                present[:] = value  # In place, since the script may hold it too.
            elif isinstance(present, dict) and isinstance(value, dict):
                present.clear()
                present.update(value)
            else:
                vars(self._owner)[name] = value

    def _is_new(self, name: str, value: object) -> bool:
        return pickle.dumps(value) != self._first.get(name)

    def _plain(self) -> list[tuple[str, Any, float]]:
        values = vars(self._owner).items()
        counted = [
            (n, value, count_numbers(value)) for n, value in values if n not in self._ignored
        ]
        return [each for each in counted if each[2] < math.inf]


class _Weights(dict[str, Any]):
    """Of a second model, such as a moving average."""


def states_of(owners: Iterable[Attributes]) -> list[tuple[str, dict[str, Any]]]:
    return [(each.kind, each.state()) for each in owners]


def load_states(owners: Iterable[Attributes], states: list[tuple[str, dict[str, Any]]]) -> None:
    """Objects are paired by their class, and then by their order."""
    waiting = list(states)
    for each in owners:
        kinds = [kind for kind, _ in waiting]
        if each.kind in kinds:
            each.load(waiting.pop(kinds.index(each.kind))[1])


def count_numbers(value: Any, with_arrays: bool = True, depth: int = 0) -> float:
    """How many numbers it holds, or infinity if it is not plain data."""
    kind = type(value)
    if value is None or kind in (bool, int, float) or isinstance(value, PurePath):
        return 1
    if kind in (str, bytes):  # A script may hold its whole corpus as one text.
        return 1 + len(value) // 100
    if kind.__module__ == "numpy" and hasattr(value, "dtype") and hasattr(value, "size"):
        is_plain = not value.dtype.hasobject and (with_arrays or value.ndim == 0)
        return int(value.size) if is_plain else math.inf
    if kind.__module__ == "torch" and kind.__name__ == "Tensor":
        is_number = value.ndim == 0 and not value.requires_grad and value._base is None
        return int(value.numel()) if with_arrays or is_number else math.inf
    is_counter = kind is collections.defaultdict and value.default_factory in (list, int, float)
    if kind in (dict, collections.OrderedDict, collections.Counter) or is_counter:
        value = [*value, *value.values()]
    elif kind not in (list, tuple, set, collections.deque):
        return math.inf
    if depth > 8:
        return math.inf
    total: float = 0
    for item in value:
        total += count_numbers(item, with_arrays, depth + 1)
        if total == math.inf:
            break
    return total
