"""Prepares the examples to train and to evaluate on, and tells the log what became of the rows."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainshed.contract.errors import JobError

from ..shared.hugging_face.rows import prepare_split
from ..shared.run import Run
from ..shared.torch_ranks import Ranks
from .encoding import Encoder, Sequence
from .files import find_files, read_records
from .formats import Record
from .options import LlmOptions
from .tokens import Tokens, write_tokens

_MOST_SHOWN = 2000


class Split(NamedTuple):
    tokens: Tokens
    examples: "np.ndarray"
    """Those of the tokens' examples that belong to it."""


class Data(NamedTuple):
    train: Split
    validation: Split | None


def prepare_data(run: Run, ranks: Ranks, options: LlmOptions, encoder: Encoder) -> Data:
    limits = {"train": options.max_train_samples, "validation": options.max_eval_samples}

    def prepare(name: str, files: list[Path]) -> Split:
        records = _with_progress(run, read_records(files, options.dataset_text_field))
        records = itertools.islice(records, limits[name])
        folder = prepare_split(
            run, ranks, name, lambda folder: write_tokens(records, encoder, options, folder)
        )
        tokens = Tokens(folder)
        _account_for_rows(run, name, tokens, options.max_length)
        return Split(tokens, np.arange(len(tokens.lengths)))

    splits = {name: prepare(name, files) for name, files in find_files(run).items()}
    train, validation = splits["train"], splits.get("validation")
    example = marked_text(encoder.tokenizer, train.tokens.sequences([0])[0])
    run.say(f"The first example, with what is learned in [[ ]]: {example}")
    if validation is None:
        return _hold_out(run, train.tokens, options)
    run.say_not_needed(["validation-split-percentage"], "there is validation data")
    if validation.tokens.summary.is_preference != train.tokens.summary.is_preference:
        raise JobError("Only one of the training and the validation data has preferences.")
    return Data(train, validation)


def marked_text(tokenizer: Any, sequence: Sequence) -> str:
    """On one line, and without its middle if it is long."""
    text = ""
    pairs = zip(sequence.ids.tolist(), sequence.learned.tolist(), strict=True)
    for is_learned, stretch in itertools.groupby(pairs, lambda pair: pair[1]):
        part = tokenizer.decode([token for token, _ in stretch])
        text += f"[[{part}]]" if is_learned else part
    if len(text) > _MOST_SHOWN:
        text = f"{text[: _MOST_SHOWN // 2]} ... {text[-_MOST_SHOWN // 2 :]}"
    return json.dumps(text, ensure_ascii=False)


def _with_progress(run: Run, records: Iterator[tuple[str, Record]]) -> Iterator[tuple[str, Record]]:
    said = time.monotonic()
    for place, record in records:
        if time.monotonic() - said > 60:
            run.say(f"Tokenising {place}.")
            said = time.monotonic()
        yield place, record


def _hold_out(run: Run, tokens: Tokens, options: LlmOptions) -> Data:
    is_held = tokens.held_out(options.validation_split_percentage)
    train = Split(tokens, np.flatnonzero(~is_held))
    if not is_held.any():
        return Data(train, None)
    run.say(f"There is no validation data, so {is_held.sum():,} of the examples are held out.")
    return Data(train, Split(tokens, np.flatnonzero(is_held)[: options.max_eval_samples]))


def _account_for_rows(run: Run, name: str, tokens: Tokens, longest: int) -> None:
    summary = tokens.summary
    run.say(
        f"The {name} data has {summary.rows:,} rows, which give {len(tokens.lengths):,} examples "
        f"of {tokens.lengths.sum():,} tokens. {tokens.learned_counts.sum():,} of those are learned."
    )
    notes = {
        f"Split into pieces of {longest:,} tokens": summary.split,
        "Learned turn by turn, since the template rewrites earlier turns": summary.by_turn,
    }
    losses = {
        f"Cut at max_length, {longest:,} tokens": summary.cut,
        f"Left out, since the prompt alone fills max_length, {longest:,} tokens": (
            summary.answer_cut_off
        ),
        "Left out for having nothing to learn": summary.without_answer,
    }
    for tell, counts in ((run.say, notes), (run.warn, losses)):
        for what, count in counts.items():
            if count:
                tell(f"{what}: {count:,} of the {summary.rows:,} {name} rows.")
    if not len(tokens.lengths):
        why = [what for what, count in losses.items() if count] or ["It has no rows"]
        raise JobError(f"The {name} data has nothing to learn. {'. '.join(why)}.")
