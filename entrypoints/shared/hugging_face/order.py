"""Which examples each step has. That depends on their number in a step, not on the ranks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainshed.contract.errors import JobError

from .options import Arguments

_GROUPED_STEPS = 50
"""Examples are sorted by length only within this many steps, so batches still vary by epoch."""


class Piece(NamedTuple):
    """One replica's batch."""

    examples: "np.ndarray"
    weight: float
    """Of each example in its step's loss. A replica that has none left gets one with weight 0."""
    seed: int
    """For dropout."""
    step_seed: int
    step_examples: "np.ndarray"
    """Those of all the step's batches, on every replica."""


class Order:
    def __init__(self, args: Arguments, lengths: "np.ndarray", replicas: int, per_step: int):
        self._args = args
        self._lengths = lengths
        self._replicas = replicas
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self.examples_per_step = per_step
        rounding = math.floor if args.dataloader_drop_last else math.ceil
        self.steps_per_epoch: int = rounding(len(lengths) / self.examples_per_step)
        if not self.steps_per_epoch:
            raise JobError(
                f"dataloader_drop_last leaves no step: there are {len(lengths)} examples, and a "
                f"step takes {self.examples_per_step}."
            )
        by_epochs = math.ceil(args.num_train_epochs * self.steps_per_epoch)
        self.last_step: int = args.max_steps if args.max_steps > 0 else by_epochs

    def steps(self, done: int, replica: int, weights: "np.ndarray | None") -> Iterator[list[Piece]]:
        """The replica's batches for each step after the first `done`."""
        steps: list[np.ndarray] = []
        at_once = self._args.per_device_train_batch_size * self._replicas
        batches = math.ceil(self.examples_per_step / at_once) * self._replicas
        for step in range(done, self.last_step):
            epoch, index = divmod(step, self.steps_per_epoch)
            if index == 0 or not steps:
                steps = self._epoch(epoch)
            examples, step_seed = steps[index], _mixed(self._seed, step, 0, 1)
            total = len(examples) if weights is None else max(1, int(weights[examples].sum()))
            pieces = []
            for number in range(replica, batches, self._replicas):
                own, weight = examples[number::batches], 1 / total
                if not len(own):
                    own, weight = examples[:1], 0.0
                seed = _mixed(self._args.seed, step, number)
                pieces.append(Piece(own, weight, seed, step_seed, examples))
            yield pieces

    def _epoch(self, epoch: int) -> list["np.ndarray"]:
        dice, size = np.random.default_rng([self._seed, epoch]), self.examples_per_step
        strategy, count = self._args.train_sampling_strategy, len(self._lengths)
        order = np.arange(count) if strategy == "sequential" else dice.permutation(count)
        whole = count // size * size
        if strategy == "group_by_length":
            for start in range(0, whole, size * _GROUPED_STEPS):
                window = order[start : min(whole, start + size * _GROUPED_STEPS)]
                window[:] = window[np.argsort(self._lengths[window], kind="stable")]
            order[:whole] = dice.permutation(order[:whole].reshape(-1, size)).ravel()
        return list(np.split(order, range(size, count, size))[: self.steps_per_epoch])


def _mixed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
