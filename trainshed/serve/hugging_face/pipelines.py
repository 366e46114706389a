"""The tasks that a transformers pipeline answers, with the pipeline's own results."""

from typing import Any, NamedTuple

import transformers
from transformers.pipelines import PipelineException

from ..messages import Refusal
from ..predictor import (
    FLAG,
    NUMBER,
    TEXT,
    TEXTS,
    WHOLE,
    Kinds,
    Parameters,
    Predictor,
    Setup,
    bytes_of,
    shown,
    text_of,
)
from ..toolkit import decode_image
from .loading import can_pad, load_model, load_tokenizer, longest_input, trusts_code


class Task(NamedTuple):
    takes: str
    parameters: Kinds
    is_batched: bool = False


_CUTTING: Kinds = {"truncation": (bool, str), "max_length": WHOLE, "padding": (bool, str)}
_SCORING: Kinds = {"top_k": WHOLE, "function_to_apply": TEXT}
_LABELS: Kinds = {"candidate_labels": TEXTS, "hypothesis_template": TEXT}
_ENTITIES: Kinds = {"aggregation_strategy": TEXT, "ignore_labels": (list,), "stride": WHOLE}

PIPELINES = {
    "text-classification": Task("text", {**_SCORING, **_CUTTING}, is_batched=True),
    "token-classification": Task("text", _ENTITIES, is_batched=True),
    "fill-mask": Task("text", {"top_k": WHOLE, "targets": TEXTS}, is_batched=True),
    # In a batch it would return the padding's vectors too.
    "feature-extraction": Task("text", {"truncation": FLAG, "pooling": TEXT}),
    "zero-shot-classification": Task("text", {**_LABELS, "multi_label": FLAG}),
    "image-classification": Task("image", _SCORING),
    "image-feature-extraction": Task("image", {"pool": FLAG}),
    "image-segmentation": Task("image", {"threshold": NUMBER, "subtask": TEXT}),
    "object-detection": Task("image", {"threshold": NUMBER}),
    "zero-shot-image-classification": Task("image", _LABELS),
    "audio-classification": Task("audio", _SCORING),
    "automatic-speech-recognition": Task("audio", {"return_timestamps": (bool, str)}),
}
_POOLINGS = ("mean", "cls")
_PAIR = ("text", "text_pair")


class Prepared(NamedTuple):
    value: Any
    tokens: int = 0


class Pipeline(Predictor):
    def __init__(self, setup: Setup, name: str) -> None:
        self._name, self._task = name, PIPELINES[name]
        self.parameters = self._task.parameters
        self.wraps_one = name == "text-classification"
        classes = transformers.pipelines.SUPPORTED_TASKS[name]["pt"]
        if self._task.takes == "text":
            model, tokenizer = load_model(setup, classes[0]), load_tokenizer(setup)
            self._longest = longest_input(model, tokenizer)
            tokenizer.model_max_length = self._longest
            self._cut_at = min(setup.settings.max_seq_length or self._longest, self._longest)
            parts = {"model": model, "tokenizer": tokenizer}
            is_batched = self._task.is_batched and can_pad(model, tokenizer)
        else:
            parts, is_batched = {"model": str(setup.folder)}, False
        self.batch_size = Predictor.batch_size if is_batched else 1
        self._pipeline = transformers.pipeline(
            name, **parts, device=setup.device, trust_remote_code=trusts_code()
        )

    def prepare(self, record: Any, parameters: Parameters) -> Prepared:
        if self._task.takes == "image":
            is_open = hasattr(record, "getbands")  # A handler's input_fn has decoded it.
            return Prepared(record if is_open else decode_image(bytes_of(record, "an image")))
        if self._task.takes == "audio":
            return Prepared(bytes_of(record, "audio"))
        tokenizer = self._pipeline.tokenizer
        if self._name == "text-classification":
            texts = one_or_two_texts(record)
            tokens = len(tokenizer(*texts, truncation=True, max_length=self._cut_at).input_ids)
            return Prepared(dict(zip(_PAIR, texts, strict=False)), tokens)
        text = text_of(record)
        ids = tokenizer(text).input_ids
        may_be_long = parameters.get("truncation") or parameters.get("stride") is not None
        if len(ids) > self._longest and not may_be_long and "zero-shot" not in self._name:
            remedy = next(
                (name for name in ("truncation", "stride") if name in self.parameters), ""
            )
            raise Refusal(
                f"The text has {len(ids)} tokens, but the model takes {self._longest}. Shorten it"
                + (f", or set the parameter {remedy!r}." if remedy else ".")
            )
        if self._name == "fill-mask" and tokenizer.mask_token_id not in ids:
            raise Refusal(f"The text has no {tokenizer.mask_token} to fill.")
        return Prepared(text, len(ids))

    def length(self, prepared: Prepared) -> int:
        return prepared.tokens

    def predict(self, batch: list[Prepared], parameters: Parameters) -> list[Any]:
        options = dict(parameters)
        pooling = options.pop("pooling", None)
        if pooling not in (None, *_POOLINGS):
            raise Refusal(f"Parameter 'pooling': expected mean or cls, but got {shown(pooling)}.")
        if self._name == "text-classification":  # A classifier is trained on texts that are cut.
            longest = min(options.get("max_length") or self._cut_at, self._longest)
            options = {"truncation": True, **options, "max_length": longest}
        if "zero-shot" in self._name and not options.get("candidate_labels"):
            raise Refusal("This model needs the parameter 'candidate_labels'.")
        try:
            values = [each.value for each in batch]
            answers: list[Any] = self._pipeline(values, batch_size=len(batch), **options)
        except (PipelineException, ValueError, TypeError, KeyError, RuntimeError) as error:
            if not parameters or "memory" in str(error):
                raise
            raise Refusal(f"The model failed with these parameters: {error}") from None
        if self._name == "fill-mask" and len(batch) == 1:
            return [answers]
        return [_pooled(each[0], pooling) for each in answers] if pooling else answers

    def for_handler(self) -> Any:
        return self._pipeline


def one_or_two_texts(record: Any) -> list[str]:
    if isinstance(record, dict) and "text_pair" in record:
        return [text_of(record), text_of(record["text_pair"])]
    if isinstance(record, list) and len(record) in (1, 2):
        return [text_of(each) for each in record]
    return [text_of(record)]


def _pooled(vectors: list[list[float]], pooling: str) -> list[float]:
    if pooling == "cls":
        return vectors[0]
    return [sum(column) / len(column) for column in zip(*vectors, strict=True)]
