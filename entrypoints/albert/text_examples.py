"""Examples from plain text. Pairs and masks are drawn anew each time that one is read."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from trainshed.checkpoints.recipes import digest_of_files

from .documents import read_documents
from .vocabulary import Vocabulary

Example = dict[str, "np.ndarray"]

_MASKED_SHARE = 0.15
_SPAN_ODDS = np.cumsum([6 / 11, 3 / 11])
"""A span of n words has a chance that falls as 1/n, up to 3."""


def write_passages(
    files: Sequence[Path],
    vocabulary: Vocabulary,
    length: int,
    folder: Path,
    say: Callable[[str], None],
) -> None:
    """Runs of whole sentences that fill an example. A sentence's first token is stored negated."""
    tokenizer, alone = vocabulary.tokenizer(), 0
    documents = itertools.chain.from_iterable(map(read_documents, files))
    with (folder / "tokens").open("wb") as tokens, (folder / "ends").open("wb") as ends:
        end = 0
        while chunk := list(itertools.islice(documents, 256)):
            flat = [sentence for document in chunk for sentence in document]
            encoded = iter(tokenizer.encode_batch_fast(flat, add_special_tokens=False))
            for document in chunk:
                sentences = [each.ids for each in itertools.islice(encoded, len(document))]
                for passage in _passages(sentences, length - 3):
                    if len(passage) < 2:
                        alone += 1
                        continue
                    end += len(passage)
                    tokens.write(np.array(passage, np.int32).tobytes())
                    ends.write(np.int64(end).tobytes())
    if alone:
        say(f"{alone:,} passages of a single token make no pair, and are left out.")


def _passages(sentences: list[list[int]], room: int) -> Iterator[list[int]]:
    passage: list[int] = []
    for sentence in sentences:
        for start in range(0, len(sentence), room):
            part = sentence[start : start + room]
            if len(passage) + len(part) > room:
                yield passage
                passage = []
            passage += [~part[0], *part[1:]]
    if passage:
        yield passage


class TextExamples:
    def __init__(self, folder: Path, vocabulary: Vocabulary, length: int, predictions: int) -> None:
        self._folder = folder
        self._ends = np.fromfile(folder / "ends", np.int64)
        self._tokens = np.memmap(folder / "tokens", np.int32, "r") if len(self._ends) else None
        self._length, self._predictions = length, predictions
        self._pad, self._first, self._separator, self._mask = map(
            vocabulary.number, ("<pad>", "[CLS]", "[SEP]", "[MASK]")
        )
        pieces = vocabulary.pieces
        self._begins_word = np.array(
            [each.startswith("▁") or not each[0].isalnum() for each in pieces]
        )
        self._ordinary = np.setdiff1d(
            range(len(pieces)), [self._pad, self._first, self._separator, self._mask]
        )

    def __len__(self) -> int:
        return len(self._ends)

    def fingerprint(self) -> int:
        return int(digest_of_files(self._folder.iterdir()), 16)

    def read(self, index: int, dice: "np.random.Generator") -> Example:
        assert self._tokens is not None
        stored = np.array(self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]])
        tokens = np.where(stored < 0, ~stored, stored)
        # Between sentences if there are several, or else between words, or else anywhere.
        for may_begin in (stored < 0, self._begins_word[tokens], np.ones(len(tokens))):
            cuts = np.flatnonzero(may_begin[1:]) + 1
            if len(cuts):
                break
        cut, is_swapped = cuts[dice.integers(len(cuts))], dice.integers(2)
        first, second = (tokens[cut:], tokens[:cut]) if is_swapped else (tokens[:cut], tokens[cut:])
        ids = np.concatenate([[self._first], first, [self._separator], second, [self._separator]])
        positions = self._choose_masked(ids, dice)
        originals, fate = ids[positions], dice.random(len(positions))
        swapped_in = self._ordinary[dice.integers(len(self._ordinary), size=len(positions))]
        ids[positions] = np.where(
            fate < 0.8, self._mask, np.where(fate < 0.9, swapped_in, originals)
        )
        weights = _padded(np.ones(len(positions)), self._predictions)
        return {
            "input_ids": _padded(ids, self._length, self._pad),
            "input_mask": _padded(np.ones(len(ids)), self._length),
            "segment_ids": _padded(np.arange(len(ids)) > len(first) + 1, self._length),
            "masked_lm_positions": _padded(positions, self._predictions),
            "masked_lm_ids": _padded(originals, self._predictions),
            "masked_lm_weights": weights.astype(np.float32),
            "next_sentence_labels": np.array([is_swapped], np.int32),
        }

    def _choose_masked(self, ids: "np.ndarray", dice: "np.random.Generator") -> "np.ndarray":
        """Spans of one to three whole words, inside one sentence of the pair."""
        is_text = (ids != self._first) & (ids != self._separator)
        follows_marker = ~np.roll(is_text, 1)
        starts = np.flatnonzero(self._begins_word[ids] | ~is_text | follows_marker).tolist()
        starts.append(len(ids))
        blocked = set(np.flatnonzero(~is_text).tolist())
        wanted = min(self._predictions, max(1, round(_MASKED_SHARE * len(ids))))
        chosen: list[int] = []
        spans = np.searchsorted(_SPAN_ODDS, dice.random(len(starts))) + 1
        order = dice.permutation(len(starts) - 1)
        for word, most in zip(order.tolist(), spans.tolist(), strict=False):
            for words in range(most, 0, -1):
                span = range(starts[word], starts[min(word + words, len(starts) - 1)])
                if len(chosen) + len(span) <= wanted and blocked.isdisjoint(span):
                    chosen += span
                    blocked.update(span)
                    break
            if len(chosen) == wanted:
                break
        # Text without spaces is one long word.
        return np.sort(chosen or dice.choice(np.flatnonzero(is_text), wanted, replace=False))


def _padded(values: "np.ndarray", length: int, filler: int = 0) -> "np.ndarray":
    padded = np.full(length, filler, np.int32)
    padded[: len(values)] = values
    return padded
