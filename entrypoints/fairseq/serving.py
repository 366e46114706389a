"""Translates plain text, with training's tokenizer and the search that BLEU was measured with."""

import copy
from typing import Any

import torch
from fairseq import checkpoint_utils, utils
from fairseq.data import encoders

from trainshed.serve.messages import Refusal
from trainshed.serve.predictor import WHOLE, Parameters, Predictor, Setup, text_of, within

from .binarise import build_tokenizer, encode_tokens, segmenter
from .bleu import UNKNOWN, build_decoder
from .corpus import CODES
from .declaration import BEST, FairseqOptions

_SUBWORD_MARKS = ("@@", "▁")


def load(setup: Setup) -> Predictor:
    return Translating(setup)


class Translating(Predictor):
    parameters = dict.fromkeys(["num_beams"], WHOLE)

    def __init__(self, setup: Setup) -> None:
        models, cfg, self._task = checkpoint_utils.load_model_ensemble_and_task(
            [str(setup.folder / BEST)], {"data": str(setup.folder)}
        )
        self._cfg, self._device = cfg, setup.device
        self._model = models[0].float().to(setup.device).eval()
        self._model.prepare_for_inference_(cfg)
        limits = utils.resolve_max_positions(
            self._task.max_positions(), self._model.max_positions()
        )
        self._longest = limits[0]
        self._segment = segmenter(setup.folder / CODES)
        # A data-bin without codes leaves no tokenizer, since its text was prepared elsewhere.
        self._tokenizer = encoders.build_tokenizer(cfg.tokenizer)
        symbols = self._task.source_dictionary.symbols
        self._needs_subwords = not (setup.folder / CODES).exists() and any(map(_is_cut, symbols))
        usual = build_tokenizer(FairseqOptions(), cfg.task.source_lang, cfg.task.target_lang)
        self._decode = build_decoder(
            cfg,
            self._task.target_dictionary,
            self._tokenizer or usual,
            is_binary=self._tokenizer is None,
            is_chosen=False,
        )

    def prepare(self, record: Any, parameters: Parameters) -> list[int]:
        text, dictionary = text_of(record), self._task.source_dictionary
        tokens = self._tokenizer.encode(text) if self._tokenizer else text
        ids = encode_tokens(tokens, self._segment, dictionary)
        if self._needs_subwords and dictionary.unk() in ids and not _is_cut(text):
            raise Refusal(
                "This model was trained on subwords, without their codes. Send text that is cut "
                "as its data-bin was, or train it with bpe-codes."
            )
        if len(ids) > self._longest:
            raise Refusal(
                f"The text has {len(ids)} tokens, but the model takes {self._longest}. "
                "Send one sentence as each input."
            )
        return ids

    def length(self, prepared: list[int]) -> int:
        return len(prepared)

    def can_batch(self, parameters: Parameters) -> bool:
        return not self._cfg.generation.max_len_a  # That multiplies a batch's longest source.

    def predict(self, batch: list[list[int]], parameters: Parameters) -> list[Any]:
        search = copy.copy(self._cfg.generation)
        search.beam = within(parameters, "num_beams", 1, 32, search.beam)
        generator = self._task.build_generator([self._model], search)
        sources = [torch.tensor(ids) for ids in batch]
        dataset = self._task.build_dataset_for_inference(sources, list(map(len, batch)))
        sample = dataset.collater([dataset[number] for number in range(len(batch))])
        sample = utils.apply_to_sample(lambda tensor: tensor.to(self._device), sample)
        with torch.no_grad():
            beams = self._task.inference_step(generator, [self._model], sample)
        texts = [""] * len(batch)
        for number, beam in zip(sample["id"].tolist(), beams, strict=True):
            if len(batch[number]) > 1:  # The model would invent something for a blank line.
                texts[number] = self._decode(beam[0]["tokens"].tolist(), UNKNOWN)
        return [{"translation_text": text} for text in texts]


def _is_cut(text: str) -> bool:
    return any(mark in text for mark in _SUBWORD_MARKS)
