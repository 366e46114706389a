"""The mlm task: masked tokens and, for a model that sees the page, alignment and matching."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.task import Batch, Task, identity_of
from .corruption import cover_lines, mask_tokens, page_to_show
from .family import Family
from .heads import pretraining_classes
from .options import LayoutOptions
from .pages import Pages

_ANSWERS = ("ids", "is_word", "is_covered", "is_swapped")


def objectives(args: LayoutOptions, family: Family) -> tuple[str, ...]:
    shares = {"tia": args.tiam_probability, "tim": args.tim_probability}
    return ("mlm", *(name for name, share in shares.items() if share and family.sees_pages))


def score_names(args: LayoutOptions, family: Family) -> tuple[str, ...]:
    return ("acc", *(f"{name}_loss" for name in objectives(args, family)))


def spoilt_batch(
    args: LayoutOptions, family: Family, pages: Pages, examples: Any, seed: int
) -> Batch:
    """What happens to an example depends on it and the seed, and not on the rest of the batch."""
    tokens, thumbnails = pages.tokens(examples), pages.thumbnails(examples)
    answers = {"ids": tokens["id"].astype(np.int64), "is_word": tokens["counts"].copy()}
    is_masked, is_covered = np.zeros((2, *tokens.shape), bool)
    is_swapped = np.zeros(len(examples), bool)
    for row, example in enumerate(examples):
        dice = np.random.default_rng([seed, example])
        is_masked[row] = mask_tokens(tokens[row], args.mlm_probability, family.tokenizer, dice)
        if not thumbnails:
            continue
        page = pages.page_of_window[example]
        if (shown := page_to_show(page, pages.page_of_window, args.tim_probability, dice)) != page:
            own, thumbnails[row] = thumbnails[row], pages.thumbnail(shown)
            # A page may be listed twice.
            is_swapped[row] = not np.array_equal(own, thumbnails[row])
        # Also in a swapped image, or the lack of black bars would give the swap away.
        is_covered[row] = cover_lines(tokens[row], thumbnails[row], args.tiam_probability, dice)
        is_covered[row] |= is_swapped[row]
    answers |= {"is_masked": is_masked, "is_covered": is_covered, "is_swapped": is_swapped}
    inputs = pages.inputs(examples, tokens, thumbnails)
    return inputs | {name: torch.from_numpy(each) for name, each in answers.items()}


def measure(logits: Batch, batch: Batch, wanted: tuple[str, ...], smoothing: float) -> Batch:
    """Each example's losses, and its share of masked tokens that were guessed."""
    is_masked, truth = batch["is_masked"], batch["ids"][batch["is_masked"]]

    def mean_of_masked(values: "torch.Tensor") -> "torch.Tensor":
        spread = values.new_zeros(is_masked.shape).masked_scatter(is_masked, values)
        return spread.sum(1) / is_masked.sum(1)

    def binary_loss(name: str, answer: str) -> "torch.Tensor":
        return binary_cross_entropy_with_logits(
            logits[name].float(), batch[answer].float(), reduction="none"
        )

    of_tokens = cross_entropy(
        logits["mlm"].float(), truth, reduction="none", label_smoothing=smoothing
    )
    losses = {"mlm_loss": mean_of_masked(of_tokens)}
    if "tia" in wanted:
        # As in LayoutLMv2's paper, alignment is asked only of the tokens that the model can read.
        is_asked = batch["is_word"] & ~is_masked
        total = (binary_loss("tia", "is_covered") * is_asked).sum(1)
        losses["tia_loss"] = total / is_asked.sum(1).clamp(min=1)
    if "tim" in wanted:
        losses["tim_loss"] = binary_loss("tim", "is_swapped")
    accuracy = mean_of_masked((logits["mlm"].argmax(-1) == truth).float())
    return {"loss": sum(losses.values()), **losses, "acc": accuracy}


class Pretraining(Task):
    def __init__(self, args: LayoutOptions, family: Family, splits: Mapping[str, Pages]) -> None:
        self._args, self._family, self._splits = args, family, splits
        self._objectives = objectives(args, family)
        trained_class, self._saved_class = pretraining_classes(family.version)
        self.model = family.load(trained_class)
        for name in {"tia", "tim"} - {*self._objectives}:
            if head := getattr(self.model, f"{name}_head", None):
                head.requires_grad_(False)  # DDP would wait for its gradients.
        self.lengths = splits["train"].lengths if "train" in splits else np.zeros(0)
        self.identity = identity_of(self.model, "mlm") | {"list of objectives": self._objectives}

    def collate(self, examples: "np.ndarray", seed: int) -> Batch:
        return spoilt_batch(self._args, self._family, self._splits["train"], examples, seed)

    def losses(self, model: Any, batch: Batch) -> Batch:
        return {name: each for name, each in self._measure(model, batch).items() if name != "acc"}

    def evaluate(self, replica: Replica) -> dict[str, float]:
        pages = self._splits["validation"]

        def work(examples: "np.ndarray") -> list[dict[str, float]]:
            # Always the same seed, so that one evaluation can be compared with the next.
            batch = spoilt_batch(self._args, self._family, pages, examples, self._args.seed)
            values = self._measure(replica.forward, replica.hardware.move(batch))
            rows = torch.stack(list(values.values()), dim=1).tolist()
            return [dict(zip(values, row, strict=True)) for row in rows]

        rows = replica.infer(pages.lengths, work)
        means = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        return means | {"n_examples": len(rows)}

    def export(self, replica: Replica, folder: Path) -> None:
        self._family.save(self._saved_class, replica, folder)

    def _measure(self, model: Any, batch: Batch) -> Batch:
        logits = model(**{name: each for name, each in batch.items() if name not in _ANSWERS})
        return measure(logits, batch, self._objectives, self._args.label_smoothing_factor)
