"""Sets a share of the training rows aside, for a job without validation data."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .examples import Example
from .labels import Labels

USUAL_PERCENTAGE = 10
USUALLY_AT_MOST = 10_000


@dataclass(frozen=True)
class HeldOut:
    """Rows go by their text, so a text's copies stay together and the rows' order is no matter."""

    seed: int
    keys: frozenset[bytes]

    def __contains__(self, example: Example) -> bool:
        return _key(self.seed, example.texts) in self.keys


def choose(
    examples: Iterable[Example], labels: Labels, seed: int, percentage: float | None
) -> HeldOut:
    """Each class gives its share. A text of several classes counts for the first."""
    first_class: dict[bytes, int] = {}
    one_of_each_class: dict[int, bytes] = {}
    for example in examples:
        key, classes = _key(seed, example.texts), labels.classes(example)
        first = min(classes, default=-1)
        first_class[key] = min(first, first_class.get(key, first))
        for number in classes:
            one_of_each_class[number] = max(key, one_of_each_class.get(number, key))
    count = int(len(first_class) * (percentage or USUAL_PERCENTAGE) / 100)
    if percentage is None:
        count = min(count, USUALLY_AT_MOST)
    # A class that training never sees could not be learnt.
    free = first_class.keys() - one_of_each_class.values()
    by_class = sorted(free, key=lambda key: (first_class[key], key))
    count = min(count, len(free))
    chosen = (by_class[int((number + 0.5) * len(free) / count)] for number in range(count))
    return HeldOut(seed, frozenset(chosen))


def _key(seed: int, texts: Sequence[str]) -> bytes:
    return hashlib.blake2b(json.dumps([seed, *texts]).encode(), digest_size=8).digest()
