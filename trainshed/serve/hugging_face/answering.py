"""Finds a question's answer in a text. transformers no longer has a pipeline for that."""

from typing import Any

import torch
import transformers

from ..messages import Refusal
from ..predictor import WHOLE, Parameters, Predictor, Setup, shown, text_of, within
from .loading import load_model, load_tokenizer, longest_input

_WINDOW = 384


class Answering(Predictor):
    batch_size = 1
    columns = ("question", "context")
    parameters = dict.fromkeys(("top_k", "max_answer_len"), WHOLE)
    wraps_one = False

    def __init__(self, setup: Setup) -> None:
        self.model = load_model(setup, transformers.AutoModelForQuestionAnswering)
        self.tokenizer = load_tokenizer(setup)
        self._window = min(_WINDOW, longest_input(self.model, self.tokenizer))

    def prepare(self, record: Any, parameters: Parameters) -> tuple[str, str]:
        if isinstance(record, dict) and record.keys() >= set(self.columns):
            record = [record[name] for name in self.columns]
        if not isinstance(record, list) or len(record) != 2:
            raise Refusal(f"Expected a 'question' and a 'context', but got {shown(record)}.")
        question, context = map(text_of, record)
        if len(self.tokenizer(question).input_ids) > self._window // 2:
            raise Refusal(f"The question has more than {self._window // 2} tokens.")
        if not self.tokenizer.tokenize(context):
            raise Refusal("The context is empty.")
        return question, context

    def predict(self, batch: list[tuple[str, str]], parameters: Parameters) -> list[Any]:
        count = within(parameters, "top_k", 1, 100, 1)
        longest = within(parameters, "max_answer_len", 1, self._window, 15)
        with torch.inference_mode():
            ranked = [self._answers(*pair, count, longest) for pair in batch]
        return ranked if count > 1 else [answers[0] for answers in ranked]

    def _answers(self, question: str, context: str, count: int, longest: int) -> list[Any]:
        windows = self.tokenizer(
            question,
            context,
            truncation="only_second",
            max_length=self._window,
            stride=self._window // 3,
            return_overflowing_tokens=True,
        )
        scores: dict[tuple[int, int], float] = {}
        for number, window in enumerate(windows.encodings):
            names = self.tokenizer.model_input_names
            inputs = {name: torch.tensor([windows[name][number]]) for name in names}
            output = self.model(**transformers.BatchEncoding(inputs).to(self.model.device))
            # The first token stands for "no answer", and takes its share of the probability.
            places = [0, *(place for place, part in enumerate(window.sequence_ids) if part == 1)]
            starts = output.start_logits[0, places].float().softmax(0)[1:]
            ends = output.end_logits[0, places].float().softmax(0)[1:]
            spans = torch.outer(starts, ends).triu().tril(longest - 1)
            best = spans.flatten().topk(min(count, spans.numel()))
            for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                first, last = (window.word_ids[places[1 + at]] for at in divmod(index, len(ends)))
                span = window.word_to_chars(first, 1)[0], window.word_to_chars(last, 1)[1]
                scores[span] = max(score, scores.get(span, 0.0))
        return [
            {"score": scores[start, end], "start": start, "end": end, "answer": context[start:end]}
            for start, end in sorted(scores, key=scores.__getitem__, reverse=True)[:count]
        ]
