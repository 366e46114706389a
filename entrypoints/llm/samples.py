"""A few of the model's own answers, from before and after the training."""

import json
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..shared.hugging_face.replica import Replica
from .base import BaseModel
from .data import Split
from .encoding import Sequence
from .options import LlmOptions

_OPENING = 32
"""So many tokens of a plain text are its prompt."""


class Answer(NamedTuple):
    text: str
    has_ended: bool
    """By itself, and not at the limit."""


class Samples:
    def __init__(self, base: BaseModel, split: Split, options: LlmOptions) -> None:
        self._base, self._most = base, options.sample_max_new_tokens
        examples = split.examples[: options.sample_generations]
        self._pairs = [_prompt_and_answer(split.tokens.sequences([n])[0]) for n in examples]

    def generate(self, replica: Replica) -> list[Answer]:
        """Greedily. Every rank takes part, since it may hold a shard."""
        if not self._pairs:
            return []
        stops = self._base.stop_ids()
        prompts = [torch.tensor(prompt) for prompt, _ in self._pairs]
        inputs = {
            "input_ids": _padded(prompts),
            "attention_mask": _padded(list(map(torch.ones_like, prompts))),
        }
        width = inputs["input_ids"].shape[1]
        replica.module.eval()
        with torch.no_grad(), replica.hardware.autocast():
            output = replica.module(
                generation=replica.hardware.move(inputs)
                | {
                    "do_sample": False,
                    "max_new_tokens": max(1, min(self._most, self._base.positions - width)),
                    "eos_token_id": stops,
                    "pad_token_id": stops[0],
                    "use_cache": True,
                    "disable_compile": True,
                    "synced_gpus": replica.is_sharded,
                }
            )
        if replica.is_sharded:
            replica.module.reshard()
        return [self._answer(tokens, stops) for tokens in output[:, width:].tolist()]

    def as_json(self, before: list[Answer], after: list[Answer]) -> str:
        decode = self._base.tokenizer.decode
        entries = [
            {"prompt": decode(prompt), "expected": decode(expected)}
            | {"before": first._asdict(), "after": last._asdict()}
            for (prompt, expected), first, last in zip(self._pairs, before, after, strict=True)
        ]
        return json.dumps(entries, indent=2, ensure_ascii=False) + "\n"

    def _answer(self, tokens: list[int], stops: list[int]) -> Answer:
        end = next((place for place, token in enumerate(tokens) if token in stops), None)
        return Answer(self._base.tokenizer.decode(tokens[:end]), end is not None)


def _prompt_and_answer(sequence: Sequence) -> tuple[list[int], list[int]]:
    start = int(sequence.learned.argmax())
    if start == 1:
        start = min(_OPENING, len(sequence.ids) // 2)
    end = start + int(np.append(sequence.learned[start:], False).argmin())
    return sequence.ids[:start].tolist(), sequence.ids[start:end].tolist()


def _padded(rows: list["torch.Tensor"]) -> "torch.Tensor":
    return pad_sequence(rows, batch_first=True, padding_side="left")
