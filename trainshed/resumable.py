"""Makes a hand-written torch loop save, stop and resume. docs/auto-resume.md has the details.

for epoch, batches in epochs(10, loader, model=model, optimizer=optimizer):
    for index, batch in batches:
        ...
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from .launchers.resume.worker import is_on

T = TypeVar("T")


def epochs(
    count: int, loader: Iterable[T], /, **objects: Any
) -> Iterator[tuple[int, Iterator[tuple[int, T]]]]:
    """Each epoch that is left, with its numbered batches that are left.

    `objects` are saved and restored. Each has `state_dict` and `load_state_dict`, or is a dict.
    So are the caller's schedulers, and its counters and copies of weights if the loop changes them.
    Outside a job, and with auto_resume off, this only counts.
    """
    for name, each in objects.items():
        has_state = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if not (has_state or isinstance(each, dict)):
            raise TypeError(
                f"{name}, of type {type(each).__name__}, has no state_dict and load_state_dict. "
                "A number need not be given. Keep any other value in a dict, and give that."
            )
    if is_on():
        from .launchers.resume.loop import Loop, join

        if ranks := join():
            return Loop(ranks, count, loader, objects, sys._getframe(1)).epochs()
    return ((epoch, _numbered(loader)) for epoch in range(count))


def _numbered(loader: Iterable[T]) -> Iterator[tuple[int, T]]:
    """Opens the loader only once the script has set its epoch."""
    yield from enumerate(loader)
