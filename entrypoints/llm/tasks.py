"""Supervised learning and DPO, as the training loop sees them."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.task import Batch
from .data import Data
from .encoding import Sequence
from .network import Output
from .options import LlmOptions
from .packing import pack

Export = Callable[[Replica, Path], None]


class Supervised:
    """Every learned token of a step weighs the same, whichever batch or rank it is in."""

    def __init__(self, options: LlmOptions, data: Data, identity: dict[str, Any], export: Export):
        self._options, self._data = options, data
        self.identity, self.export = identity, export
        tokens, examples = data.train
        order, sizes = examples, np.ones(len(examples), int)
        if options.packing:
            rows = pack(tokens.lengths[examples], options.max_length, options.seed)
            order, sizes = examples[np.concatenate(rows)], np.array(list(map(len, rows)))
        # What the loop calls an example is one of these rows.
        self._order, self._bounds = order, np.concatenate([[0], np.cumsum(sizes)])
        self.lengths = np.add.reduceat(tokens.lengths[order], self._bounds[:-1])
        self.weights: np.ndarray | None = np.add.reduceat(
            tokens.learned_counts[order], self._bounds[:-1]
        )

    def collate(self, examples: "np.ndarray", seed: int) -> Batch:
        rows = [self._order[self._bounds[row] : self._bounds[row + 1]] for row in examples]
        return batch_of(self._data.train.tokens.sequences(np.concatenate(rows)))

    def losses(self, model: Any, batch: Batch) -> Batch:
        output = model(**batch)
        return {"loss": -output.log_probs + self._router_loss(output)}

    def evaluate(self, replica: Replica) -> dict[str, float]:
        totals = self._totals(replica)
        loss = totals["surprise"] / totals["tokens"]
        return {"loss": loss, "perplexity": _perplexity(loss), "samples": totals["examples"]}

    def _measure(self, output: Output, batch: Batch) -> Batch:
        """Figures for each example, whose sums give the evaluation."""
        return {"surprise": -_sums(output.log_probs, batch), "tokens": batch["counts"]}

    def _totals(self, replica: Replica) -> dict[str, float]:
        assert self._data.validation
        tokens, examples = self._data.validation

        def work(numbers: "np.ndarray") -> list[dict[str, float]]:
            batch = replica.hardware.move(batch_of(tokens.sequences(examples[numbers])))
            figures = self._measure(replica.forward(**batch), batch)
            rows = zip(*(values.tolist() for values in figures.values()), strict=True)
            return [dict(zip(figures, row, strict=True)) for row in rows]

        results = replica.infer(tokens.lengths[examples], work)
        totals = {name: math.fsum(each[name] for each in results) for name in results[0]}
        return totals | {"examples": len(results)}

    def _router_loss(self, output: Output) -> "torch.Tensor | float":
        if output.router_loss is None:
            return 0.0
        return self._options.router_aux_loss_coef * output.router_loss


class Preferences(Supervised):
    """DPO. Every pair weighs the same."""

    def __init__(self, options: LlmOptions, data: Data, identity: dict[str, Any], export: Export):
        super().__init__(options, data, identity, export)
        self.weights = None

    def losses(self, model: Any, batch: Batch) -> Batch:
        output = model(**batch)
        figures = self._compare(output, batch)
        return figures | {"loss": figures["loss"] + self._router_loss(output)}

    def evaluate(self, replica: Replica) -> dict[str, float]:
        totals = self._totals(replica)
        count = totals.pop("examples")
        perplexity = _perplexity(totals.pop("surprise") / totals.pop("tokens"))
        means = {name: total / count for name, total in totals.items()}
        return means | {"perplexity": perplexity, "samples": count}

    def _measure(self, output: Output, batch: Batch) -> Batch:
        of_chosen = {name: both[::2] for name, both in super()._measure(output, batch).items()}
        return self._compare(output, batch) | of_chosen

    def _compare(self, output: Output, batch: Batch) -> Batch:
        assert output.reference_log_probs is not None
        gains = _sums(output.log_probs - output.reference_log_probs, batch)
        margins = self._options.beta * (gains[::2] - gains[1::2])
        return {
            "loss": -torch.nn.functional.logsigmoid(margins),
            "reward_accuracy": (margins > 0).float(),
            "reward_margin": margins.detach(),
        }


def batch_of(sequences: Iterable[Sequence]) -> Batch:
    """End to end, without padding. The token after each of the "places" is learned."""
    ids, learned = zip(*sequences, strict=True)
    return {
        "ids": torch.from_numpy(np.concatenate(ids)).long(),
        "lengths": torch.tensor(list(map(len, ids))),
        "places": torch.from_numpy(np.flatnonzero(np.concatenate(learned)) - 1),
        "counts": torch.tensor([int(each.sum()) for each in learned]),
    }


def _sums(values: "torch.Tensor", batch: Batch) -> "torch.Tensor":
    """Over each sequence's learned tokens."""
    return torch.stack([part.sum() for part in values.split(batch["counts"].tolist())])


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # More would overflow.
