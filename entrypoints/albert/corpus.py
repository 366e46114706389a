"""Which examples a rank gets. That depends on their number in a step, not on the files."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from .text_examples import Example

_SHUFFLE_ROUNDS = 4


class Examples(Protocol):
    def __len__(self) -> int: ...

    def fingerprint(self) -> int:
        """Of their content. Those of a set's shards add up to the set's."""

    def read(self, index: int, dice: "np.random.Generator") -> Example: ...


class Part(NamedTuple):
    examples: Examples
    indices: range


class Corpus:
    def __init__(
        self, train: Part, held_out: Part, reader: int, readers: int, rows: int, seed: int
    ):
        """`readers` ranks have these same examples, and take turns at them."""
        self._train, self._held_out = train, held_out
        self._reader, self._readers, self._rows, self._seed = reader, readers, rows, seed

    def training_batches(self, step: int, share: int) -> list[Example]:
        """The rank's, where its readers take `share` examples a step between them."""
        counts = range((step - 1) * share, step * share)
        starts = range(self._reader * self._rows, share, self._readers * self._rows)
        batches = []
        for start in starts:
            examples = [self._training_example(each) for each in counts[start : start + self._rows]]
            batches.append(_stack(examples, self._rows))
        if not batches:  # The job has more ranks than it began with, and none is left for this one.
            filler = _stack([self._training_example(0)], self._rows)
            batches.append(filler | {"present": np.zeros(self._rows, np.float32)})
        return batches

    def _training_example(self, count: int) -> Example:
        """Counted from 0 over all epochs."""
        examples, indices = self._train
        epoch, place = divmod(count, len(indices))
        index = indices[shuffled(place, len(indices), (self._seed, epoch))]
        return examples.read(index, np.random.default_rng([self._seed, 1, count]))

    def held_out_batches(self, most: int) -> Iterator[Example]:
        """Always with the same pairs and masks. Filler rows have a `present` of 0."""
        examples, indices = self._held_out
        own = indices[: most * self._rows * self._readers][self._reader :: self._readers]
        for start in range(0, len(own), self._rows):
            rows = own[start : start + self._rows]
            read = [examples.read(index, np.random.default_rng([0, 0, index])) for index in rows]
            yield _stack(read, self._rows)


def shuffled(place: int, count: int, key: tuple[int, int]) -> int:
    """A permutation of range(count) with no table: a Feistel network, walked until it fits."""
    bits = math.ceil(max(1, (count - 1).bit_length()) / 2)
    while True:
        left, right = divmod(place, 1 << bits)
        for turn in range(_SHUFFLE_ROUNDS):
            mixed = right + (key[0] << 40) + (key[1] << 20) * 7919 + turn * 0x632BE5AB
            mixed *= 0x9E3779B97F4A7C15
            mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (mixed >> 32) % (1 << bits)
        if (place := left << bits | right) < count:
            return place


def _stack(examples: Sequence[Example], rows: int) -> Example:
    filled = [*examples, *[examples[0]] * (rows - len(examples))]
    batch = {name: np.stack([each[name] for each in filled]) for name in examples[0]}
    return batch | {"present": (np.arange(rows) < len(examples)).astype(np.float32)}
