"""From an image to its detections. Evaluation and the saved model run this same function."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from . import boxes
from .batches import CANVAS_MULTIPLE, Scaling
from .network import Network

RPN_DEVIATIONS = (1.0, 1.0, 1.0, 1.0)
HEAD_DEVIATIONS = (0.1, 0.1, 0.2, 0.2)
MOST_DETECTIONS = 100

_CANDIDATES_PER_PROPOSAL = 6
_PROPOSAL_IOU = 0.7
_LEAST_SIDE = 1e-2
_SOFT_NMS_SIGMA = 0.5
_SCORE_FLOOR = 0.001


def propose(outputs: Any, anchors: Any, size: Any, most: int) -> Any:
    """`outputs` are the proposal network's, for one image."""
    count = tf.minimum(_CANDIDATES_PER_PROPOSAL * most, tf.shape(anchors)[0])
    scores, best = tf.math.top_k(outputs[:, 0], count)
    deltas = tf.gather(outputs, best)[:, 1:]
    found = boxes.clip(boxes.decode(deltas, tf.gather(anchors, best), RPN_DEVIATIONS), size)
    # This also drops what is not a number, so that a diverged loss is reported as one.
    is_box = tf.reduce_all(found[:, 2:] - found[:, :2] > _LEAST_SIDE, 1)
    found, scores = found[is_box], scores[is_box]
    return tf.gather(found, boxes.suppress(found, scores, most, _PROPOSAL_IOU))


class Detector:
    def __init__(
        self, network: Network, scaling: Scaling, proposals: int, categories: Mapping[int, str]
    ) -> None:
        self._network, self._scaling, self._proposals = network, scaling, proposals
        self._categories = categories
        image = tf.TensorSpec([None, None, 3], tf.uint8, "image")
        self.detect = tf.function(self._detect, input_signature=[image], autograph=False)

    def save(self, folder: Path) -> None:
        module = tf.Module()
        module.weights = list(self._network.variables.values())
        # Given the function and not its graph, saving would trace it all over again.
        module.__call__ = graph = self.detect.get_concrete_function()
        tf.saved_model.save(module, str(folder), graph)
        names = json.dumps(self._categories, indent=2)
        (folder / "categories.json").write_text(names + "\n")

    def _detect(self, image: Any) -> dict[str, Any]:
        network = self._network
        original = tf.cast([tf.shape(image)[1], tf.shape(image)[0]], tf.float32)
        factor = tf.minimum(
            self._scaling.short_side / tf.reduce_min(original),
            self._scaling.long_side / tf.reduce_max(original),
        )
        size = tf.maximum(1.0, tf.round(original * factor))
        shape = tf.cast([size[1], size[0]], tf.int32)
        resized = tf.image.resize(image, shape, antialias=True)
        margin = -shape % CANVAS_MULTIPLE
        canvas = tf.pad(resized, [[0, margin[0]], [0, margin[1]], [0, 0]])
        levels = network.pyramid(tf.ensure_shape(canvas[None], [1, None, None, 3]), size[None])
        rois = propose(network.rpn(levels)[0], network.anchors(levels), size, self._proposals)
        logits, deltas = network.box_head(levels, rois, tf.zeros(tf.shape(rois)[:1], tf.int32))

        scores = tf.nn.softmax(logits)[:, 1:]
        pairs = tf.where(scores > _SCORE_FLOOR)
        chosen_rois, classes = tf.gather(rois, pairs[:, 0]), pairs[:, 1]
        found = boxes.decode(tf.gather_nd(deltas[:, 1:], pairs), chosen_rois, HEAD_DEVIATIONS)
        found = boxes.clip(found * tf.tile(original / size, [2]), original)
        kept, scores = boxes.suppress_softly(
            found,
            tf.gather_nd(scores, pairs),
            classes,
            MOST_DETECTIONS,
            _SOFT_NMS_SIGMA,
            _SCORE_FLOOR,
        )
        classes = tf.gather(classes, kept)
        return {
            "boxes": tf.gather(found, kept),
            "scores": scores,
            "category_ids": tf.gather(tf.constant(list(self._categories), tf.int64), classes),
            "category_names": tf.gather(list(self._categories.values()), classes),
        }
