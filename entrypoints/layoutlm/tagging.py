"""The ner task: a class for every word."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.task import IGNORED, Batch, Task, identity_of, mean_token_loss
from .family import Family
from .manifests import OTHER, Classes
from .options import LayoutOptions
from .pages import Pages

_SCORES = ("acc", "focus_acc", "focus_else_acc_minus_one", "f1", "precision", "recall")


class Tally(NamedTuple):
    """Of one example."""

    loss: float
    accuracy: float
    focus_accuracy: float | None
    words: "np.ndarray"
    """For each class, how many words have it, how many were given it, and how many both."""


def name_classes(classes: Classes, config: Any) -> list[str]:
    """Writes them into the model. One that no manifest names keeps any name that it had there."""
    known = config.id2label if config.num_labels == classes.count else {}
    known = {number: name for number, name in known.items() if name != f"LABEL_{number}"}
    known |= {classes.count - 1: OTHER} | classes.names
    names = [known.get(number, f"class_{number}") for number in range(classes.count)]
    names = _made_distinct(names)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    return names


def score_names(names: Sequence[str]) -> tuple[str, ...]:
    return (*_SCORES, *_class_scores(names))


def tally(loss: float, tokens: "np.ndarray", guesses: "np.ndarray", classes: int) -> Tally:
    truth, guesses = tokens["label"][tokens["counts"]], guesses[tokens["counts"]]
    is_right = truth == guesses
    in_focus = (truth != classes - 1) | (guesses != classes - 1)
    firsts = tokens["starts_word"][tokens["counts"]]
    kinds = (truth[firsts], guesses[firsts], truth[firsts & is_right])
    return Tally(
        loss,
        float(is_right.mean()),
        float(is_right[in_focus].mean()) if in_focus.any() else None,
        np.stack([np.bincount(each, minlength=classes) for each in kinds]),
    )


def score(tallies: Sequence[Tally], names: Sequence[str]) -> dict[str, float]:
    accuracy = float(np.mean([each.accuracy for each in tallies]))
    focused = [each.focus_accuracy for each in tallies if each.focus_accuracy is not None]
    focus_accuracy = float(np.mean(focused)) if focused else 0.0
    words = np.sum([each.words for each in tallies], axis=0)
    true, guessed, both = words[:, :-1]
    return {
        "loss": float(np.mean([each.loss for each in tallies])),
        "acc": accuracy,
        "focus_acc": focus_accuracy,
        "focus_else_acc_minus_one": focus_accuracy or accuracy - 1,
        "f1": _share(2 * both.sum(), true.sum() + guessed.sum()),
        "precision": _share(both.sum(), guessed.sum()),
        "recall": _share(both.sum(), true.sum()),
        **dict(zip(_class_scores(names), map(_share, 2 * both, true + guessed), strict=True)),
        "n_examples": len(tallies),
        "n_focus_examples": len(focused),
        "n_words": int(words[0].sum()),
    }


class Tagging(Task):
    def __init__(self, args: LayoutOptions, family: Family, splits: Mapping[str, Pages]) -> None:
        self._args, self._family, self._splits = args, family, splits
        self._names = list(family.config.id2label.values())
        self.model = family.load(family.named("ForTokenClassification"))
        self.lengths = splits["train"].lengths if "train" in splits else np.zeros(0)
        self.identity = identity_of(self.model, "ner") | {"list of labels": self._names}

    def collate(self, examples: "np.ndarray", seed: int) -> Batch:
        return _batch(self._splits["train"], examples)

    def losses(self, model: Any, batch: Batch) -> Batch:
        return {"loss": self._forward(model, batch)[0]}

    def evaluate(self, replica: Replica) -> dict[str, float]:
        pages = self._splits["validation"]

        def work(examples: "np.ndarray") -> list[Tally]:
            batch = replica.hardware.move(_batch(pages, examples))
            losses, logits = self._forward(replica.forward, batch)
            each = zip(
                losses.tolist(),
                pages.tokens(examples),
                logits.argmax(-1).cpu().numpy(),
                strict=True,
            )
            return [tally(*parts, len(self._names)) for parts in each]

        return score(replica.infer(pages.lengths, work), self._names)

    def export(self, replica: Replica, folder: Path) -> None:
        self._family.save(self._family.named("ForTokenClassification"), replica, folder)

    def _forward(self, model: Any, batch: Batch) -> tuple["torch.Tensor", "torch.Tensor"]:
        logits = model(**{name: each for name, each in batch.items() if name != "labels"}).logits
        return mean_token_loss(logits, batch["labels"], self._args.label_smoothing_factor), logits


def _batch(pages: Pages, examples: "np.ndarray") -> Batch:
    tokens = pages.tokens(examples)
    labels = np.where(tokens["counts"], tokens["label"], IGNORED).astype(np.int64)
    inputs = pages.inputs(examples, tokens, pages.thumbnails(examples))
    return inputs | {"labels": torch.from_numpy(labels)}


def _class_scores(names: Sequence[str]) -> list[str]:
    return _made_distinct(
        ["f1_" + re.sub(r"\W+", "_", name.lower()).strip("_") for name in names[:-1]]
    )


def _made_distinct(names: list[str]) -> list[str]:
    return [f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
