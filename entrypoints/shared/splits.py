"""The words by which people's file names tell of a split."""

import re

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("valid", "val", "dev", "validation", "eval"),
    "test": ("test",),
}


def names_split(name: str, split: str, *more_words: str) -> bool:
    """A word must stand apart from other letters: val2017 is one, and interval is not."""
    words = "|".join((*SPLIT_WORDS[split], *more_words))
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()) is not None
