"""Fills the masks in a text, and embeds a text that has none."""

import re
from typing import Any, NamedTuple

from trainshed.serve.hugging_face import tasks
from trainshed.serve.hugging_face.pipelines import Pipeline, Prepared
from trainshed.serve.messages import Refusal
from trainshed.serve.predictor import Parameters, Predictor, Setup, check_parameters, text_of

_MASK = "[MASK]"
_MISSPELT_MASK = re.compile(r"[\[<]mask[\]>]", re.IGNORECASE)


def load(setup: Setup) -> Predictor:
    return tasks.load(setup) if setup.settings.task else FillingOrEmbedding(setup)


class Routed(NamedTuple):
    pipeline: Pipeline
    prepared: Prepared


class FillingOrEmbedding(Predictor):
    wraps_one = False

    def __init__(self, setup: Setup) -> None:
        self._filling = Pipeline(setup, "fill-mask")
        self._embedding = Pipeline(setup, "feature-extraction")
        self.parameters = {**self._filling.parameters, **self._embedding.parameters}

    def prepare(self, record: Any, parameters: Parameters) -> Routed:
        text = text_of(record)
        if _MASK not in text and (found := _MISSPELT_MASK.search(text)):
            raise Refusal(f"This model's mask is {_MASK}, and not {found[0]}.")
        pipeline = self._filling if _MASK in text else self._embedding
        check_parameters(parameters, pipeline.parameters)
        return Routed(pipeline, pipeline.prepare(text, parameters))

    def length(self, prepared: Routed) -> int:
        return prepared.prepared.tokens

    def predict(self, batch: list[Routed], parameters: Parameters) -> list[Any]:
        masked = [each.prepared for each in batch if each.pipeline is self._filling]
        filled = iter(self._filling.predict(masked, parameters) if masked else ())
        return [
            next(filled)
            if pipeline is self._filling
            else pipeline.predict([prepared], parameters)[0]
            for pipeline, prepared in batch
        ]
