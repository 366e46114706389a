"""A tiny fairseq job, and ways to compare what its runs leave."""

import pytest

from .weights import largest_difference

TEXT = {"source-lang": "de", "target-lang": "en", "bpe-operations": 100}
TINY_FLAGS = {
    "arch": "transformer",
    "encoder-layers": 1,
    "decoder-layers": 1,
    "encoder-embed-dim": 32,
    "encoder-ffn-embed-dim": 64,
    "encoder-attention-heads": 2,
    "decoder-attention-heads": 2,
    "share-all-embeddings": True,
    "dropout": 0.1,
    "optimizer": "adam",
    "lr": 0.005,
    "lr-scheduler": "inverse_sqrt",
    "warmup-updates": 20,
    "max-tokens": 300,
    "log-interval": 5,
}
TINY = TEXT | TINY_FLAGS | {"beam": 2, "max-len-b": 30}
# Dropout draws differ with the number of ranks. And Adam turns the rounding noise in a gradient
# that should be zero into whole steps, which a larger epsilon prevents.
COMPARABLE = TINY | {"dropout": 0, "adam-eps": 1e-4, "max-update": 30}
_TIMINGS = ("tokens_per_second", "seconds_left", "percent_done")


def load(path):
    import fairseq  # noqa: F401 (it registers the allow-list)
    import torch

    return torch.load(path, weights_only=True)


def checkpoints(tree):
    return sorted(tree.checkpoints.iterdir())


def last_weights(tree):
    return load(checkpoints(tree)[-1] / "checkpoint_last.pt")["model"]


def exported_weights(tree):
    return load(tree.model / "checkpoint_best.pt")["model"]


def curve(tree, name="loss"):
    return {row["step"]: row[name] for row in tree.history if name in row}


def assert_same_training(tree, other):
    """For runs that add up the same numbers in another order."""
    assert len(curve(tree)) > 3
    assert curve(tree) == pytest.approx(curve(other), abs=1e-4)
    assert curve(tree, "valid_loss") == pytest.approx(curve(other, "valid_loss"), abs=2e-3)
    assert largest_difference(last_weights(tree), last_weights(other)) < 1e-4


def assert_identical_runs(tree, other):
    def without_timings(history):
        return [{key: row[key] for key in row if key not in _TIMINGS} for row in history]

    assert without_timings(tree.history) == without_timings(other.history)
    assert tree.results == other.results
    assert largest_difference(last_weights(tree), last_weights(other)) == 0
    assert largest_difference(exported_weights(tree), exported_weights(other)) == 0
