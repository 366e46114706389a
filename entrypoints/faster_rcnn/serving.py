"""Finds the objects in an image, with the function that evaluation ran."""

from typing import Any

import numpy as np

from trainshed.serve.predictor import (
    NUMBER,
    Parameters,
    Predictor,
    Setup,
    as_file,
    bytes_of,
    within,
)

from ..shared.imports import importing_framework
from .images import read_header, read_image

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def load(setup: Setup) -> Predictor:
    return Detecting(setup)


class Detecting(Predictor):
    batch_size = 1
    parameters = dict.fromkeys(["threshold"], NUMBER)

    def __init__(self, setup: Setup) -> None:
        with importing_framework("torch"):
            import tensorflow as tf
        self._detect = tf.saved_model.load(str(setup.folder))
        self._detect(np.zeros((32, 32, 3), np.uint8))  # The first call optimises the graph.

    def prepare(self, record: Any, parameters: Parameters) -> bytes:
        """It stays compressed until its turn, since a request may hold many."""
        return bytes_of(record, "an image")

    def predict(self, batch: list[bytes], parameters: Parameters) -> list[Any]:
        threshold = within(parameters, "threshold", 0, 1, 0.5)
        return [self._objects(content, threshold) for content in batch]

    def _objects(self, content: bytes, threshold: float) -> list[dict[str, Any]]:
        with as_file(content, "The input") as file:
            _, orientation = read_header(file, None, file)
            found = self._detect(np.asarray(read_image(file, orientation)))
        names = ("scores", "category_names", "category_ids", "boxes")
        rows = zip(*(found[name].numpy().tolist() for name in names), strict=True)
        return [
            {
                "score": score,
                "label": name.decode(),
                "category_id": category,
                "box": dict(zip(_CORNERS, box, strict=True)),
            }
            for score, name, category, box in rows
            if score >= threshold
        ]
