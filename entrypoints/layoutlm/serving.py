"""Answers for the words of a Textract response, which is read and split as in training."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from trainshed.serve.hugging_face.generation import TextToText
from trainshed.serve.hugging_face.loading import (
    load_config,
    load_model,
    load_tokenizer,
    longest_input,
)
from trainshed.serve.messages import Refusal
from trainshed.serve.predictor import Parameters, Predictor, Setup, as_file, bytes_of

from ..shared.exports import read_notes
from .family import V2, V3, PageImages, named, version_of
from .heads import pretraining_classes
from .images import pack_thumbnail, unpack_thumbnail
from .pages import text_inputs
from .textract import Word, read_pages
from .windows import GRID, Windows

_EDGES = ("left", "top", "right", "bottom")
_GUESSES = 5


def load(setup: Setup) -> Predictor:
    config = load_config(setup)
    if config.is_encoder_decoder:
        normalising = TextToText(setup, "text2text-generation")
        normalising.cut_at = normalising.cut_at or read_notes(setup.folder)["max_seq_length"]
        return normalising
    version = version_of(config, "ner")
    if config.architectures[0].endswith("ForTokenClassification"):
        return Tagging(setup, version, named(version, "ForTokenClassification"))
    return Filling(setup, version, pretraining_classes(version)[0])


class Page(NamedTuple):
    number: int
    words: list[Word]
    thumbnail: "np.ndarray | None"


class Reading(Predictor):
    """A window is already a large input, so they run one at a time."""

    batch_size = 1

    def __init__(self, setup: Setup, version: str, model_class: Any) -> None:
        self.model, self.tokenizer = load_model(setup, model_class), load_tokenizer(setup)
        notes, most = read_notes(setup.folder), longest_input(self.model, self.tokenizer)
        longest = min(setup.settings.max_seq_length or notes.get("max_seq_length", 512), most)
        self._windows = Windows(self.tokenizer, longest, 0 if version == V3 else GRID)
        self._images = PageImages(version, self.model.config, setup.folder)
        self._needs_images = version == V2 or notes.get("sees_pages", False)
        self._takes_images = notes.get("sees_pages", self._images.can_be_seen)

    def query(self, document: Any) -> Any:
        """A list of responses is one document's parts, as it is in training."""
        inputs = document.get("inputs") if isinstance(document, dict) else document
        if isinstance(inputs, list) and inputs and all(map(_is_response, inputs)):
            fields = document if isinstance(document, dict) else {}
            document = fields | {"inputs": {"textract": inputs}}
        return super().query(document)

    def prepare(self, record: Any, parameters: Parameters) -> list[Page]:
        if isinstance(record, bytes):
            raise Refusal("This model takes Textract's response for a document, as JSON.", 415)
        fields = record if isinstance(record, dict) else {}
        with as_file(json.dumps(fields.get("textract", record)).encode(), "The input") as file:
            pages = read_pages(file)
        images = fields.get("images") or []
        if images and not self._takes_images:
            raise Refusal("This model was trained without images. Leave them out.")
        if (images or self._needs_images) and (type(images), len(images)) != (list, len(pages)):
            raise Refusal(
                f"This model looks at the pages, and the document has {len(pages)}. Send "
                '{"inputs": {"textract": RESPONSE, "images": [BASE64, ...]}}, with one for each.'
            )
        return [
            Page(number, words, self._thumbnail(images[number - 1], number) if images else None)
            for number, words in enumerate(pages, 1)
            if words
        ]

    def predict(self, batch: list[list[Page]], parameters: Parameters) -> list[Any]:
        with torch.inference_mode():
            return [[word for page in pages for word in self.read(page)] for pages in batch]

    def read(self, page: Page) -> Iterator[dict[str, Any]]:
        raise NotImplementedError

    def _inputs(self, page: Page, window: "np.ndarray") -> dict[str, Any]:
        inputs = text_inputs(window[None], np.array([len(window)]))
        if page.thumbnail is not None:
            inputs |= self._images.as_input(page.thumbnail[None])
        return {name: each.to(self.model.device) for name, each in inputs.items()}

    def _thumbnail(self, image: Any, page: int) -> "np.ndarray":
        with as_file(bytes_of(image, "an image"), f"The image of page {page}") as file:
            side = self._images.side
            return unpack_thumbnail(pack_thumbnail(file, page, side), side)


class Tagging(Reading):
    def read(self, page: Page) -> Iterator[dict[str, Any]]:
        """A word has the class of its first token."""
        words = iter(page.words)
        for window in self._windows.of_page(page.words, np.zeros(len(page.words))):
            logits = self.model(**self._inputs(page, window)).logits[0]
            firsts = np.flatnonzero(window["starts_word"] & window["counts"])
            scores, classes = logits[firsts].float().softmax(-1).max(-1)
            for score, number in zip(scores.tolist(), classes.tolist(), strict=True):
                entity = self.model.config.id2label[number]
                yield {"entity": entity, "score": score, **_described(next(words), page)}


class Filling(Reading):
    """A pretrained model guesses each word whose text is the tokenizer's mask."""

    def prepare(self, record: Any, parameters: Parameters) -> list[Page]:
        pages, mask = super().prepare(record, parameters), self.tokenizer.mask_token
        if not any(word.text == mask for page in pages for word in page.words):
            raise Refusal(f"This model is only pretrained. It guesses words whose Text is {mask}.")
        return pages

    def read(self, page: Page) -> Iterator[dict[str, Any]]:
        is_mask = np.array([word.text == self.tokenizer.mask_token for word in page.words])
        masked = (word for word, flag in zip(page.words, is_mask, strict=True) if flag)
        # An empty word gets one token, which the label then finds.
        words = [w._replace(text="") if m else w for w, m in zip(page.words, is_mask, strict=True)]
        for window in self._windows.of_page(words, is_mask):
            window["id"][window["label"] == 1] = self.tokenizer.mask_token_id
            is_asked = (window["label"] == 1) & window["starts_word"] & window["counts"]
            asked = torch.from_numpy(is_asked[None]).to(self.model.device)
            logits = self.model(is_masked=asked, **self._inputs(page, window))["mlm"]
            for scores, tokens in zip(*logits.float().softmax(-1).topk(_GUESSES), strict=True):
                guesses = [
                    {"token_str": self.tokenizer.decode([token]), "score": score}
                    for score, token in zip(scores.tolist(), tokens.tolist(), strict=True)
                ]
                yield {"guesses": guesses, **_described(next(masked), page)}


def _is_response(value: Any) -> bool:
    return isinstance(value, dict) and "Blocks" in value


def _described(word: Word, page: Page) -> dict[str, Any]:
    box = dict(zip(_EDGES, word.box, strict=True))
    return {"word": word.text, "page": page.number, "line": word.line + 1, "box": box}
