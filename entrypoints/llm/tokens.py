"""A split's tokens: written once on each host, and then read from disk."""

import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from trainshed.contract.errors import JobError

from ..shared.hugging_face.rows import Rows, RowWriter
from .encoding import Encoder, Sequence
from .formats import Chat, Plain, Record
from .options import LlmOptions
from .template import TemplateError

MOST_HELD_OUT = 1000
_BATCH = 64
_FACTS = np.dtype([("learned", np.int32), ("key", np.uint32)])


@dataclass
class Summary:
    rows: int = 0
    cut: int = 0
    split: int = 0
    """Rows that were too long, and became several examples."""
    by_turn: int = 0
    without_answer: int = 0
    answer_cut_off: int = 0
    is_preference: bool = False
    has_chats: bool = False
    has_tools: bool = False


class Tokens:
    """An example is one sequence or, for preferences, the chosen and the rejected."""

    def __init__(self, folder: Path) -> None:
        self.summary = Summary(**json.loads((folder / "summary.json").read_text()))
        self._ids = Rows(folder / "ids", np.int32)
        self._learned = Rows(folder / "learned", np.bool_)
        self._sides = 2 if self.summary.is_preference else 1
        facts = np.fromfile(folder / "facts", _FACTS)
        self.lengths = self._ids.lengths.reshape(-1, self._sides).sum(axis=1)
        self.learned_counts = facts["learned"]
        self._keys = facts["key"]

    def sequences(self, examples: Iterable[int]) -> list[Sequence]:
        numbers = (n * self._sides + side for n in examples for side in range(self._sides))
        return [Sequence(self._ids[number], self._learned[number]) for number in numbers]

    def held_out(self, percentage: float) -> "np.ndarray":
        """Whether each example is. Those that share a prompt stay together, unless most do."""
        count = len(self._keys)
        wanted = min(math.ceil(count * percentage / 100), MOST_HELD_OUT, count - 1)
        order = np.argsort(self._keys, kind="stable")
        is_held = self._keys < self._keys[order[wanted]]
        if not is_held.any():
            is_held[order[:wanted]] = True
        return is_held


def write_tokens(
    records: Iterable[tuple[str, Record]], encoder: Encoder, options: LlmOptions, folder: Path
) -> None:
    summary = Summary()
    with (
        RowWriter(folder / "ids") as ids,
        RowWriter(folder / "learned") as learned,
        (folder / "facts").open("wb") as facts,
    ):
        for record, sequences in _encoded(records, encoder, options.method, summary):
            for example in _examples(record, sequences, encoder, options, summary):
                for sequence in example:
                    ids.add(sequence.ids)
                    learned.add(sequence.learned)
                count = sum(int(sequence.learned.sum()) for sequence in example)
                facts.write(np.array((count, _key(record, example)), _FACTS).tobytes())
    (folder / "summary.json").write_text(json.dumps(asdict(summary)))


def _encoded(
    records: Iterable[tuple[str, Record]], encoder: Encoder, method: str | None, summary: Summary
) -> Iterator[tuple[Record, list[Sequence]]]:
    """In batches, which the tokenizer spreads over the host's cores."""
    remaining = iter(records)
    while batch := list(itertools.islice(remaining, _BATCH)):
        suited, rendered = [], []
        for place, record in batch:
            suited.append(_for_method(place, record, method, summary))
            try:
                rendered.append(encoder.render(suited[-1]))
            except TemplateError as error:
                raise JobError(f"{place}: the chat template refuses this row: {error}") from None
        yield from zip(suited, encoder.encode(rendered), strict=True)


def _for_method(place: str, record: Record, method: str | None, summary: Summary) -> Record:
    if method == "sft":
        record = replace(record, answers=record.answers[:1])  # type: ignore[arg-type]
    is_preference = len(record.answers) == 2
    if method == "dpo" and not is_preference:
        raise JobError(f"{place}: DPO needs the keys chosen and rejected.")
    if summary.rows and is_preference != summary.is_preference:
        raise JobError(
            f"{place}: preferences are mixed with other rows. Give the job only one kind or, to "
            "learn the chosen answers with the others, set method to sft."
        )
    summary.rows += 1
    summary.is_preference = is_preference
    summary.has_chats |= isinstance(record, Chat)
    summary.has_tools |= isinstance(record, Chat) and record.has_tools
    return record


def _examples(
    record: Record,
    sequences: list[Sequence],
    encoder: Encoder,
    options: LlmOptions,
    summary: Summary,
) -> list[list[Sequence]]:
    if not sequences:
        summary.without_answer += 1
        return []
    if not summary.is_preference:
        summary.by_turn += len(sequences) > 1
        if not (options.completion_only_loss if record.prompt else options.assistant_only_loss):
            for sequence in sequences:
                sequence.learned[1:] = True
    longest = options.max_length
    is_too_long = any(len(sequence.ids) > longest for sequence in sequences)
    strategy = options.packing_strategy or ("bfd_split" if _is_text(record) else "bfd")
    is_split = is_too_long and strategy == "bfd_split" and not summary.is_preference
    if is_split:
        sequences = [piece for each in sequences for piece in encoder.split(each, longest)]
    sequences = [sequence.cut(longest) for sequence in sequences]
    examples = [sequences] if summary.is_preference else [[each] for each in sequences]
    examples = [each for each in examples if all(sequence.learned.any() for sequence in each)]
    if not examples:
        summary.answer_cut_off += 1
    elif is_split:
        summary.split += 1
    elif is_too_long:
        summary.cut += 1
    return examples


def _is_text(record: Record) -> bool:
    return isinstance(record, Plain) and not record.prompt


def _key(record: Record, example: list[Sequence]) -> int:
    """Alike for examples of one prompt. Plain text has none, and may be one long document."""
    if _is_text(record):
        return zlib.crc32(example[0].ids.tobytes())
    if isinstance(record, Plain):
        return zlib.crc32(record.prompt.encode())
    messages = [*record.prompt, *record.answers[0]]
    asked = [message["content"] for message in messages if message["role"] == "user"]
    return zlib.crc32(json.dumps(asked).encode())
