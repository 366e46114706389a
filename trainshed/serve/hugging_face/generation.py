"""Generates text, whole or as a stream, with an encoder and a decoder or with a decoder alone."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ..messages import Refusal
from ..predictor import (
    FLAG,
    NUMBER,
    TEXTS,
    WHOLE,
    Kinds,
    Parameters,
    Predictor,
    Setup,
    text_of,
    within,
)
from .loading import load_model, load_tokenizer, longest_input

_MOST = 2**31
_RANGES = {
    "min_new_tokens": (0, _MOST),
    "min_length": (0, _MOST),
    "num_beams": (1, 16),
    "top_k": (0, _MOST),
    "no_repeat_ngram_size": (0, 100),
    "temperature": (0.0, 100.0),
    "top_p": (0.0, 1.0),
    "repetition_penalty": (0.01, 100.0),
    "length_penalty": (-100.0, 100.0),
}
_FLAGS: tuple[str, ...] = ("do_sample", "early_stopping")
PARAMETERS: Kinds = {
    **dict.fromkeys(("max_new_tokens", "max_length", "seed"), WHOLE),
    **{name: NUMBER if isinstance(most, float) else WHOLE for name, (_, most) in _RANGES.items()},
    **dict.fromkeys(_FLAGS, FLAG),
    "stop": TEXTS,
}
_USUAL_NEW_TOKENS = 256
_MOST_STOPS, _LONGEST_STOP = 16, 100
_LEAST_TEMPERATURE = 1e-4
_SHARE_OF_TIMEOUT = 0.9
_SEE_PADDING = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}
"""These count a decoder's padding as text. Each has the value that turns it off."""


@dataclass
class Prompt:
    ids: list[int]
    most_new: int
    text: str = ""
    lead: list[int] = field(default_factory=list)
    """The tokens just before the continuation, without which it would lose its first space."""


@dataclass
class Completion:
    text: str
    tokens: int
    reason: str | None
    """Why it ended: stop, length or time. It is None while the text goes on."""


class Generator(Predictor):
    batch_size = 8
    parameters = PARAMETERS

    def __init__(self, setup: Setup, model_class: Any) -> None:
        self.model, self.tokenizer = load_model(setup, model_class), load_tokenizer(setup)
        self.longest = longest_input(self.model, self.tokenizer)
        self._config = self.model.generation_config
        ends = self._config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self._ends = [token for token in dict.fromkeys(ends) if token is not None]
        self._padding = next(
            token for token in (self.tokenizer.pad_token_id, *self._ends, 0) if token is not None
        )
        self._seconds = setup.settings.timeout * _SHARE_OF_TIMEOUT
        self._thread = ThreadPoolExecutor(1)

    def length(self, prepared: Prompt) -> int:
        return len(prepared.ids)

    def can_batch(self, parameters: Parameters) -> bool:
        values = {name: getattr(self._config, name, None) for name in _SEE_PADDING}
        values |= parameters
        sees_padding = any(values[name] not in (None, off) for name, off in _SEE_PADDING.items())
        is_spoilt = sees_padding and not self.model.config.is_encoder_decoder
        return parameters.get("seed") is None and not is_spoilt

    def new_tokens(self, parameters: Parameters, prompt_tokens: int) -> int:
        """How many are asked for. `prompt_tokens` are those that count towards max_length."""
        self._options(parameters)  # So that a bad one is refused before it joins a batch.
        if parameters.get("max_new_tokens") is not None:
            return int(within(parameters, "max_new_tokens", 1, _MOST, None))
        if parameters.get("max_length") is not None:
            return int(
                within(parameters, "max_length", prompt_tokens + 1, _MOST, 0) - prompt_tokens
            )
        return int(self._config.max_new_tokens or _USUAL_NEW_TOKENS)

    def complete(self, prompts: list[Prompt], parameters: Parameters) -> list[Completion]:
        """It ends a little before the timeout, which would cost the text and the worker."""
        deadline = time.monotonic() + self._seconds
        rows = self._generate(prompts, parameters, lambda _: time.monotonic() > deadline)
        completions = []
        for prompt, row in zip(prompts, rows, strict=True):
            completion = self._read(prompt, row, _stops(parameters))
            if not completion.reason and time.monotonic() < deadline:
                # The batch has ended at a longer prompt's limit.
                (row,) = self._generate([prompt], parameters, lambda _: time.monotonic() > deadline)
                completion = self._read(prompt, row, _stops(parameters))
            completion.reason = completion.reason or "time"
            completions.append(completion)
        return completions

    def pieces(self, prompt: Prompt, parameters: Parameters) -> Iterator[Completion]:
        """Each has the text since the one before. Only the last has a reason."""
        if (self._options(parameters).get("num_beams") or self._config.num_beams or 1) > 1:
            raise Refusal("A beam search cannot be streamed. Set num_beams to 1.")
        steps: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        is_closed = threading.Event()

        def on_step(rows: list[list[int]]) -> bool:
            steps.put(rows[0])
            return is_closed.is_set()

        running = self._thread.submit(self._generate, [prompt], parameters, on_step)
        running.add_done_callback(lambda _: steps.put(None))
        stops, sent = _stops(parameters), 0
        try:
            while (row := steps.get()) is not None:
                so_far = self._read(prompt, row, stops)
                text = so_far.text if so_far.reason else _settled(so_far.text, stops)
                if len(text) > sent or so_far.reason:
                    yield Completion(text[sent:], so_far.tokens, so_far.reason)
                    sent = len(text)
                if so_far.reason:
                    return
        finally:
            is_closed.set()
            running.result()

    def _options(self, parameters: Parameters) -> dict[str, Any]:
        """For transformers' generate. What is left out is as in the model's generation config."""
        given = {name: value for name, value in parameters.items() if value is not None}
        options = {name: given[name] for name in _FLAGS if name in given}
        for name, (least, most) in _RANGES.items():
            if name in given:
                options[name] = type(most)(within(given, name, least, most, None))
        if options.keys() & {"temperature", "top_p", "top_k"}:
            options.setdefault("do_sample", True)
        if options.get("temperature", 1) < _LEAST_TEMPERATURE:
            options |= {"do_sample": False, "temperature": 1.0}
        within(parameters, "seed", -(2**63), 2**63 - 1, None)
        _stops(parameters)
        return options

    def _generate(
        self,
        prompts: list[Prompt],
        parameters: Parameters,
        on_step: Callable[[list[list[int]]], bool],
    ) -> list[list[int]]:
        """Each prompt's new tokens. `on_step` sees them grow, and can end them all."""
        width = max(map(self.length, prompts))
        has_encoder = self.model.config.is_encoder_decoder
        ids = torch.full((len(prompts), width), self._padding)
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            own = slice(0, len(prompt.ids)) if has_encoder else slice(-len(prompt.ids), None)
            ids[row, own], mask[row, own] = torch.tensor(prompt.ids), 1
        start, stops = 1 if has_encoder else width, _stops(parameters)

        def is_done(so_far: "torch.Tensor", _scores: Any, **_: Any) -> "torch.Tensor":
            rows = so_far[:, start:].tolist()
            is_over = on_step(rows)
            # No token is shorter than a byte, and no character longer than four.
            tails = [self._decode(row[-4 * _LONGEST_STOP :]) if stops else "" for row in rows]
            done = [is_over or any(stop in tail for stop in stops) for tail in tails]
            return torch.tensor(done, device=so_far.device)

        with torch.random.fork_rng(enabled=parameters.get("seed") is not None):
            if parameters.get("seed") is not None:
                torch.manual_seed(parameters["seed"])
            written = self.model.generate(
                input_ids=ids.to(self.model.device),
                attention_mask=mask.to(self.model.device),
                max_new_tokens=min(prompt.most_new for prompt in prompts),
                eos_token_id=self._ends or None,
                pad_token_id=self._padding,
                num_return_sequences=1,
                use_cache=True,
                stopping_criteria=transformers.StoppingCriteriaList([is_done]),
                **self._options(parameters),
            )
        new: list[list[int]] = written[:, start:].tolist()
        return new

    def _read(self, prompt: Prompt, row: list[int], stops: list[str]) -> Completion:
        end = next((place for place, token in enumerate(row) if token in self._ends), len(row))
        text = self._decode(prompt.lead + row[:end])[
            len(self._decode(prompt.lead).rstrip("\ufffd")) :
        ]
        if found := [text.index(stop) for stop in stops if stop in text]:
            return Completion(text[: min(found)], end, "stop")
        if end < len(row):
            return Completion(text, end + 1, "stop")
        return Completion(text, end, "length" if end >= prompt.most_new else None)

    def _decode(self, ids: list[int]) -> str:
        return str(
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )


class TextToText(Generator):
    """Translation, summaries and the like, with the keys that Hugging Face's pipelines had."""

    def __init__(self, setup: Setup, task: str) -> None:
        super().__init__(setup, transformers.AutoModelForSeq2SeqLM)
        self._key = "translation_text" if task.startswith("translation") else "generated_text"
        self._key = "summary_text" if task == "summarization" else self._key
        self.cut_at = setup.settings.max_seq_length
        self.parameters = {**PARAMETERS, "truncation": FLAG}
        by_task = getattr(self.model.config, "task_specific_params", None) or {}
        suggested = dict(by_task.get(task, {}))
        self._prefix = suggested.pop("prefix", "")
        self._config.update(**suggested)
        if self._config.max_length and not self._config.max_new_tokens:
            self._config.max_new_tokens = self._config.max_length - 1

    def prepare(self, record: Any, parameters: Parameters) -> Prompt:
        cut_at = self.cut_at or (self.longest if parameters.get("truncation") else None)
        text = self._prefix + text_of(record)
        ids = self.tokenizer(text, truncation=bool(cut_at), max_length=cut_at).input_ids
        if len(ids) > max(self.longest, cut_at or 0):
            raise Refusal(
                f"The text has {len(ids)} tokens, but the model takes {self.longest}. "
                "Shorten it, or set the parameter 'truncation'."
            )
        return Prompt(ids, min(self.new_tokens(parameters, 1), self.longest - 1))

    def predict(self, batch: list[Prompt], parameters: Parameters) -> list[Any]:
        return [plain_answer(self._key, "", each) for each in self.complete(batch, parameters)]

    def stream(self, prepared: Prompt, parameters: Parameters) -> Iterator[Any]:
        return plain_events(self.pieces(prepared, parameters))


def plain_answer(key: str, start: str, completion: Completion) -> dict[str, str]:
    cut_short = {"finish_reason": "time"} if completion.reason == "time" else {}
    return {key: start + completion.text, **cut_short}


def plain_events(pieces: Iterator[Completion]) -> Iterator[dict[str, Any]]:
    """As Text Generation Inference sends them."""
    text = ""
    for piece in pieces:
        text += piece.text
        yield {"token": {"text": piece.text}, "generated_text": text if piece.reason else None}


def _stops(parameters: Parameters) -> list[str]:
    stops = parameters.get("stop") or []
    stops = [stops] if isinstance(stops, str) else stops
    are_texts = all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops)
    if not are_texts or len(stops) > _MOST_STOPS:
        raise Refusal(
            f"'stop': expected up to {_MOST_STOPS} texts, of 1 to {_LONGEST_STOP} characters."
        )
    return stops


def _settled(text: str, stops: list[str]) -> str:
    """Without half a character at its end, or what may yet become a stop."""
    text = text.rstrip("\ufffd")
    starts = (stop[:length] for stop in stops for length in range(1, len(stop)))
    return text[: len(text) - max((len(each) for each in starts if text.endswith(each)), default=0)]
