"""Classifies one text or a pair, cut and encoded as in training."""

from typing import Any

import torch
import transformers

from trainshed.serve.hugging_face import tasks
from trainshed.serve.hugging_face.loading import (
    can_pad,
    load_model,
    load_tokenizer,
    longest_input,
)
from trainshed.serve.hugging_face.pipelines import one_or_two_texts
from trainshed.serve.messages import Refusal
from trainshed.serve.predictor import (
    TEXT_FIELDS,
    WHOLE,
    Parameters,
    Predictor,
    Setup,
    shown,
    within,
)

from ..shared.exports import read_notes
from .examples import USUAL_TEXTS, plain_text
from .options import GlueOptions
from .tasks import MULTI_LABEL, TASKS
from .tokens import encode

Encoded = dict[str, list[int]]


def load(setup: Setup) -> Predictor:
    is_usual = tasks.stated_task(setup) in ("", "text-classification")
    return Classifying(setup) if is_usual else tasks.load(setup)


class Classifying(Predictor):
    parameters = dict.fromkeys(["top_k"], WHOLE)

    def __init__(self, setup: Setup) -> None:
        self.model = load_model(setup, transformers.AutoModelForSequenceClassification)
        self.tokenizer = load_tokenizer(setup)
        notes, task = read_notes(setup.folder), getattr(self.model.config, "finetuning_task", None)
        usual = GlueOptions().max_seq_length
        trained = setup.settings.max_seq_length or notes.get("max_seq_length", usual)
        self._longest = min(trained, longest_input(self.model, self.tokenizer))
        print(f"trainshed: Texts are cut at {self._longest} tokens.")
        self._texts = notes.get("text_columns") or (TASKS[task].texts if task in TASKS else ())
        """For each text, the names that its column may have. Nothing, if that is not known."""
        self.columns = [*TEXT_FIELDS, *(n for names in (*self._texts, *USUAL_TEXTS) for n in names)]
        self._padding = "longest"
        if not can_pad(self.model, self.tokenizer):  # Such a model's answer depends on its padding.
            self.batch_size = 1
            self._padding = "max_length" if notes.get("pad_to_max_length") else "longest"

    def prepare(self, record: Any, parameters: Parameters) -> Encoded:
        texts = one_or_two_texts(self._cells(record) if isinstance(record, dict) else record)
        if self._texts and len(texts) != len(self._texts):
            wanted = (
                'pairs, as in {"text": ..., "text_pair": ...}' if texts[1:] == [] else "one text"
            )
            raise Refusal(f"This model was trained on {wanted}, but got {shown(record)}.")
        encoded = encode(self.tokenizer, [[plain_text(text) for text in texts]], self._longest)
        return {name: encoded[name][0] for name in self.tokenizer.model_input_names}

    def length(self, prepared: Encoded) -> int:
        return len(prepared["input_ids"])

    def predict(self, batch: list[Encoded], parameters: Parameters) -> list[Any]:
        config = self.model.config
        count = within(parameters, "top_k", 1, 2**31, None)
        inputs = self.tokenizer.pad(batch, self._padding, self._longest, return_tensors="pt")
        with torch.inference_mode():
            scores = self.model(**inputs.to(self.model.device)).logits.float()
        if config.problem_type == MULTI_LABEL:
            scores = scores.sigmoid()
        elif config.num_labels > 1:
            scores = scores.softmax(1)
        answers: list[Any] = []
        for row in scores.tolist():
            ranked = [{"label": config.id2label[n], "score": score} for n, score in enumerate(row)]
            ranked.sort(key=lambda each: -each["score"])
            if "top_k" in parameters:
                answers.append(ranked[:count])
            elif config.problem_type == MULTI_LABEL:
                answers.append([each for each in ranked if each["score"] > 0.5])
            else:
                answers.append(ranked[0])
        return answers

    def _cells(self, record: dict[str, Any]) -> Any:
        """A row's texts, from the columns that training read, or else from the usual ones."""
        row = {name.strip().lower(): value for name, value in record.items()}
        own = [next((name for name in names if name in row), None) for names in self._texts]
        for names in (own, *USUAL_TEXTS):
            if names and all(name in row for name in names):
                return [row[str(name)] for name in names]
        return record
