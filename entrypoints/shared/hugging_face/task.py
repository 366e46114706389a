"""What a model tells the loop about its examples and its loss."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    import numpy as np

    from .replica import Replica

Batch = dict[str, "torch.Tensor"]
IGNORED = -100
"""The label of a token that has none."""


class Task(Protocol):
    lengths: "np.ndarray"
    """Of the training examples, in tokens."""
    weights: "np.ndarray | None" = None
    """A step's summed loss is divided by the sum of its examples' weights. By default each is 1."""
    identity: dict[str, Any]
    """What must be equal for a checkpoint to be resumed."""

    def collate(self, examples: "np.ndarray", seed: int) -> Batch:
        """Training examples as a batch. This may run in a data loader's process.

        `seed` is the step's, so it is the same however the step is divided.
        """

    def losses(self, model: Any, batch: Batch) -> Batch:
        """One value for each example. "loss" is minimised, and any others are only logged."""

    def evaluate(self, replica: "Replica") -> dict[str, float]:
        """The same on every rank. "loss" is among them."""

    def export(self, replica: "Replica", folder: Path) -> None:
        """Every rank calls this. The replica has the weights that are to be kept."""


def identity_of(model: Any, task_name: str | None) -> dict[str, Any]:
    return {
        "architecture": type(model).__name__,
        "number of weights": sum(each.numel() for each in model.parameters()),
        "task": task_name,
    }


def mean_token_loss(
    logits: "torch.Tensor", labels: "torch.Tensor", smoothing: float
) -> "torch.Tensor":
    """Of each example, so that its weight does not depend on which others share its batch."""
    losses = torch.nn.functional.cross_entropy(
        logits.float().flatten(0, 1), labels.flatten(), reduction="none", label_smoothing=smoothing
    )
    return losses.view_as(labels).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
