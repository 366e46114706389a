"""Tells from a metric's name whether a model is judged by it, and which way is better."""

import re
from collections.abc import Iterable
from typing import Literal

Goal = Literal["min", "max"]

SPLIT = re.compile(r"^(train|eval|valid|validation|val|test)[_:/]")
_HELD_OUT = re.compile(r"^(eval|valid|validation|val|test|best)[_:/]")
_HIGH_IS_GOOD = re.compile(
    r"(?i)(^|[_:/])(acc|accuracy|accuracies|f1|bleu|rouge\w*|m?ap\d*|auc|reward|matthews|pearson"
    r"|spearmanr?|exact_match|score|m?iou)($|[_:/])"
)
_LOW_IS_GOOD = re.compile(r"(?i)(^|[_:/])(wer|cer|mae|r?mse|error|perplexity|ppl)($|[_:/])")
_BOOKKEEPING = re.compile(r"^(step|epoch|world_size)$|runtime|samples|_per_second|flos")


def goal_of(name: str) -> Goal | None:
    """None for a name that does not say."""
    if "loss" in name.lower() or _LOW_IS_GOOD.search(name):
        return "min"
    return "max" if _HIGH_IS_GOOD.search(name) else None


def prominence(name: str) -> tuple[int, int]:
    """What a model is judged by comes first: a score on held-out data, or else its loss there."""
    is_held_out = bool(_HELD_OUT.match(name))
    is_training = bool(SPLIT.match(name)) and not is_held_out
    if "loss" in name.lower():
        return 1 if is_held_out else 3, len(name)
    if goal_of(name) and not is_training:
        return 0 if is_held_out else 2, len(name)
    return 5 if _BOOKKEEPING.search(name) else 4, len(name)


def is_quality(name: str) -> bool:
    """Whether it says how good the model is."""
    return prominence(name)[0] < 4


def main_metric(names: Iterable[str]) -> str | None:
    return min(filter(is_quality, sorted(names)), key=prominence, default=None)
