"""The targets and the four losses of a batch. Each image counts alike, whatever rank has it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from ..shared.horovod.update import Batch
from . import boxes
from .batches import CROWD, PADDING
from .boxes import BACKGROUND, IGNORED
from .declaration import DetectorOptions
from .detector import HEAD_DEVIATIONS, RPN_DEVIATIONS, propose
from .network import Network

_RPN_SAMPLES = 256
_MOST_IN_CROWD = 0.5


class _Stage(NamedTuple):
    high_iou: float
    low_iou: float
    keeps_best: bool
    positive_share: float
    deviations: tuple[float, ...]
    huber_limit: float


_RPN = _Stage(0.7, 0.3, True, 0.5, RPN_DEVIATIONS, 1 / 9)
_HEAD = _Stage(0.5, 0.5, False, 0.25, HEAD_DEVIATIONS, 1.0)


class Samples(NamedTuple):
    """Some anchors or proposals, with what they are to learn."""

    images: Any
    indices: Any
    boxes: Any
    classes: Any
    deltas: Any
    weights: Any
    """They add up to one for each image."""


def batch_losses(
    network: Network, batch: Batch, options: DetectorOptions, total: Callable[[Any], Any]
) -> dict[str, Any]:
    """Summed over the images. `total` sums a tensor over the ranks."""
    levels = network.pyramid(batch["images"], batch["sizes"])
    anchors = network.anchors(levels)
    everywhere = tf.stop_gradient(network.rpn(levels))
    by_anchor, by_roi = [], []
    for row in range(batch["images"].shape[0]):
        size, seeds = batch["sizes"][row], tf.random.split(batch["seeds"][row])
        annotated = batch["boxes"][row], batch["classes"][row]
        in_image = tf.reduce_all(anchors[:, :2] + anchors[:, 2:] < 2 * size, 1)
        by_anchor.append(sample(_RPN, row, anchors, in_image, *annotated, _RPN_SAMPLES, seeds[0]))
        # With the objects themselves, the head has something to learn from the first step on.
        proposals = propose(everywhere[row], anchors, size, options.proposals)
        rois = tf.concat([proposals, annotated[0][annotated[1] > PADDING]], 0)
        by_roi.append(sample(_HEAD, row, rois, True, *annotated, options.rois_per_image, seeds[1]))
    first, second = _joined(by_anchor, batch["present"]), _joined(by_roi, batch["present"])
    outputs = network.rpn_at(levels, first.images, first.indices)
    is_object = tf.cast(first.classes > 0, tf.float32)
    objectness = tf.nn.sigmoid_cross_entropy_with_logits(is_object, outputs[:, 0])
    logits, deltas = network.box_head(levels, second.boxes, second.images, total)
    count = network.architecture.classes
    wanted = tf.one_hot(second.classes, count) * (1 - options.ls) + options.ls / count
    errors = -tf.reduce_sum(wanted * tf.nn.log_softmax(logits), 1)
    return {
        "rpn_class_loss": tf.reduce_sum(first.weights * objectness),
        "rpn_box_loss": _box_loss(_RPN, first, outputs[:, 1:]),
        "class_loss": tf.reduce_sum(second.weights * errors),
        "box_loss": _box_loss(_HEAD, second, tf.gather(deltas, second.classes, batch_dims=1)),
    }


def sample(
    stage: _Stage,
    row: int,
    candidates: Any,
    usable: Any,
    annotated: Any,
    classes: Any,
    most: int,
    seed: Any,
) -> Samples:
    objects, crowds = annotated[classes > PADDING], annotated[classes == CROWD]
    matches = boxes.match(objects, candidates, stage.high_iou, stage.low_iou, stage.keeps_best)
    # A crowd is full of objects that have no box, so nothing in it is taught as background.
    in_crowd = tf.reduce_any(
        boxes.intersections(crowds, candidates) > _MOST_IN_CROWD * boxes.area(candidates), 0
    )
    matches = tf.where(
        (matches == BACKGROUND) & (in_crowd | tf.logical_not(usable)), IGNORED, matches
    )
    luck = tf.random.stateless_uniform(tf.shape(matches), seed)

    def draw(is_eligible: Any, wanted: Any) -> Any:
        eligible = tf.cast(tf.where(is_eligible)[:, 0], tf.int32)
        _, drawn = tf.math.top_k(tf.gather(luck, eligible), tf.minimum(wanted, tf.size(eligible)))
        return tf.gather(eligible, drawn)

    positive = draw(matches >= 0, int(stage.positive_share * most))
    negative = draw(matches == BACKGROUND, most - tf.size(positive))
    matched, indices = tf.gather(matches, positive), tf.concat([positive, negative], 0)
    deltas = boxes.encode(
        tf.gather(objects, matched), tf.gather(candidates, positive), stage.deviations
    )
    count = tf.size(indices)
    return Samples(
        images=tf.fill([count], row),
        indices=indices,
        boxes=tf.gather(candidates, indices),
        classes=tf.pad(tf.gather(classes[classes > PADDING], matched), [[0, tf.size(negative)]]),
        deltas=tf.pad(deltas, [[0, tf.size(negative)], [0, 0]]),
        weights=tf.fill([count], 1 / tf.cast(count, tf.float32)),
    )


def _joined(by_image: list[Samples], present: Any) -> Samples:
    """Those of a row that only fills the batch get no weight."""
    samples = Samples(*(tf.concat(column, 0) for column in zip(*by_image, strict=True)))
    return samples._replace(weights=samples.weights * tf.gather(present, samples.images))


def _box_loss(stage: _Stage, samples: Samples, deltas: Any) -> Any:
    error, limit = tf.abs(deltas - samples.deltas), stage.huber_limit
    near = tf.minimum(error, limit)
    smooth = tf.reduce_sum(0.5 * near * near / limit + error - near, 1)
    return tf.reduce_sum(smooth * samples.weights * tf.cast(samples.classes > 0, tf.float32))
