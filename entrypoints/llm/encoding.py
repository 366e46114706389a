"""Turns a record into tokens, each marked as learned or not."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from .formats import Plain, Record
from .template import Marked, Template, TemplateError, adds_bos


class Sequence(NamedTuple):
    """What the model sees at once. Tokens are marked by place, since padding may equal EOS."""

    ids: "np.ndarray"
    learned: "np.ndarray"
    """Never true of the first token, which nothing predicts."""

    def cut(self, length: int) -> "Sequence":
        return Sequence(self.ids[:length], self.learned[:length])


class Rendered(NamedTuple):
    sides: list[list[Marked]]
    """The texts of a record's answer or, for preferences, of its two."""
    bos: list[int]
    """What is to come before each."""


class Encoder:
    def __init__(self, tokenizer: Any, template: str | None, stop_tokens: Collection[str]) -> None:
        """`template` replaces the tokenizer's own."""
        self.tokenizer = tokenizer
        self._template_source = template
        self._stop_tokens = stop_tokens
        self._bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        tokenizer.backend_tokenizer.no_padding()

    @functools.cached_property
    def template(self) -> Template:
        """Made late, so that plain text can be learned whatever the template is."""
        return Template(self.tokenizer, self._template_source, self._stop_tokens)

    def render(self, record: Record) -> Rendered:
        if isinstance(record, Plain):
            return Rendered(self._plain(record), self._bos)
        sides = [self.template.mark(record, answer) for answer in record.answers]
        if len(sides) == 2 and any(len(side) > 1 for side in sides):
            raise TemplateError("it rewrites earlier turns, so an answer cannot have several")
        # The template adds BOS if the model wants it, as it will when the model is used.
        return Rendered(sides if all(sides) else [], [])

    def encode(self, batch: list[Rendered]) -> list[list[Sequence]]:
        """Each record's sequences: none if it has nothing to learn.

        A text goes in whole, since tokens merge across the end of a prompt.
        """
        texts = [marked.text for each in batch for side in each.sides for marked in side]
        tokenizer = self.tokenizer.backend_tokenizer
        encodings = iter(tokenizer.encode_batch(texts, add_special_tokens=False))
        results = []
        for sides, bos in batch:
            sequences = [
                _marked(next(encodings), each.spans, bos) for side in sides for each in side
            ]
            results.append(_from_the_same_token(*sequences) if len(sides) == 2 else sequences)
        return results

    def split(self, sequence: Sequence, length: int) -> list[Sequence]:
        """Each further piece opens with BOS or, without one, with the token before it."""
        pieces = [sequence.cut(length)]
        for start in range(length, len(sequence.ids), length - 1):
            rest = slice(start, start + length - 1)
            opening = self._bos or [sequence.ids[start - 1]]
            ids = np.concatenate([opening, sequence.ids[rest]]).astype(np.int32)
            pieces.append(Sequence(ids, np.concatenate([[False], sequence.learned[rest]])))
        return pieces

    def _plain(self, record: Plain) -> list[list[Marked]]:
        if not any(answer.strip() for answer in record.answers):
            return []
        end = self.tokenizer.eos_token
        texts = [(record.prompt + answer).removesuffix(end) + end for answer in record.answers]
        return [[Marked(text, [(len(record.prompt), len(text))])] for text in texts]


def _marked(encoding: Any, spans: list[tuple[int, int]], bos: list[int]) -> Sequence:
    ids, ends = encoding.ids, [end for _, end in encoding.offsets]
    if bos and ids[:1] != bos:
        ids, ends = bos + ids, [0, *ends]
    last_characters = np.array(ends) - 1
    learned = np.zeros(len(ids), bool)
    for start, end in spans:
        learned |= (last_characters >= start) & (last_characters < end)
    learned[0] = False
    return Sequence(np.array(ids, np.int32), learned)


def _from_the_same_token(*pair: Sequence) -> list[Sequence]:
    """A prompt's last space may merge into one answer only. Both must be scored from there."""
    starts = [int(sequence.learned.argmax()) for sequence in pair]
    for sequence, start in zip(pair, starts, strict=True):
        sequence.learned[max(1, min(starts)) : start] = True
    return list(pair)
