"""The box arithmetic against values worked out here, with loops and from the definitions."""

import math

import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose

from trainshed_models.faster_rcnn import boxes, losses

RANDOM = np.random.default_rng(0)


def random_boxes(count, extent=100):
    corners = np.sort(RANDOM.uniform(0, extent, (count, 2, 2)), 1)
    return corners.reshape(count, 4).astype(np.float32)


def overlap(one, other):
    width, height = (max(0, min(one[n + 2], other[n + 2]) - max(one[n], other[n])) for n in (0, 1))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (one, other)]
    return width * height / (sum(areas) - width * height)


def check_anchors():
    found = boxes.anchors(2, 3, 8, 32).numpy().reshape(2, 3, 3, 4)
    long, short = 16 * math.sqrt(2), 16 / math.sqrt(2)
    halves = [(long, short), (16, 16), (short, long)]
    assert_allclose(found[1, 2], [(20 - x, 12 - y, 20 + x, 12 + y) for x, y in halves], atol=1e-5)


def check_coding():
    reference, target = tf.constant([[0.0, 0, 10, 20]]), tf.constant([[5.0, 0, 25, 10]])
    deviations = (0.1, 0.1, 0.2, 0.2)
    deltas = [[10, -2.5, 5 * math.log(2), -5 * math.log(2)]]
    assert_allclose(boxes.encode(target, reference, deviations), deltas, rtol=1e-5)
    assert_allclose(boxes.decode(tf.constant(deltas), reference, deviations), target, atol=1e-4)
    huge = boxes.decode(tf.constant([[0.0, 0, 999, 0]]), reference, deviations)
    assert_allclose(huge[0, 2] - huge[0, 0], 10 * 1000 / 16, rtol=1e-5)


def check_matching():
    objects, candidates = random_boxes(7), random_boxes(300)
    table = np.array([[overlap(each, candidate) for candidate in candidates] for each in objects])
    for keep_best in (False, True):
        expected = [
            column.argmax()
            if column.max() >= 0.6 or (keep_best and number in table.argmax(1))
            else (boxes.BACKGROUND if column.max() < 0.3 else boxes.IGNORED)
            for number, column in enumerate(table.T)
        ]
        assert {boxes.BACKGROUND, boxes.IGNORED, 0} < set(expected) or not keep_best
        assert boxes.match(objects, candidates, 0.6, 0.3, keep_best).numpy().tolist() == expected
    assert set(boxes.match(objects[:0], candidates, 0.7, 0.3, True).numpy()) == {boxes.BACKGROUND}


def check_suppression():
    found, scores = random_boxes(200), RANDOM.random(200, np.float32)
    kept = []
    for index in np.argsort(-scores):
        if all(overlap(found[index], found[other]) <= 0.4 for other in kept):
            kept.append(index)
    assert boxes.suppress(found, scores, 200, 0.4).numpy().tolist() == kept

    classes, left, expected = RANDOM.integers(3, size=200), dict(enumerate(scores)), {}
    while len(expected) < 100:
        best = max(left, key=left.get)
        expected[best] = left.pop(best)
        for other in (other for other in left if classes[other] == classes[best]):
            left[other] *= math.exp(-(overlap(found[best], found[other]) ** 2) / 0.5)
    kept, lowered = boxes.suppress_softly(tf.constant(found), scores, classes, 100, 0.5, 0.001)
    assert kept.numpy().tolist() == list(expected)
    assert_allclose(lowered, list(expected.values()), rtol=1e-3)


def aligned(features, box, stride):
    def at(y, x):
        y, x = np.clip(y, 0, len(features) - 1), np.clip(x, 0, len(features[0]) - 1)
        down, across = (
            np.maximum(0, 1 - abs(np.arange(n) - v))
            for n, v in zip(features.shape, (y, x), strict=False)
        )
        return np.einsum("y,x,yxc->c", down, across, features)

    left, top, right, bottom = box / stride - 0.5
    ys, xs = (
        start + (np.arange(14) + 0.5) * (end - start) / 14
        for start, end in ((top, bottom), (left, right))
    )
    return np.array([[at(y, x) for x in xs] for y in ys]).reshape(7, 2, 7, 2, -1).mean((1, 3))


def check_roi_align():
    levels = [
        RANDOM.normal(size=(2, 512 // s, 640 // s, 2)).astype(np.float32) for s in (4, 8, 16, 32)
    ]
    rois = [
        [0, 0, 640, 512],
        [0, 0, 3, 2],
        [9, 7, 233, 231],
        [630, 500, 640, 512],
        [9, 7, 232, 231],
    ]
    rois, images, expected_levels = np.float32(rois), [1, 0, 0, 1, 1], [3, 0, 2, 0, 1]
    expected = [
        aligned(levels[level][image], roi, 4 << level)
        for roi, image, level in zip(rois, images, expected_levels, strict=True)
    ]
    found = boxes.pyramid_roi_align(list(map(tf.constant, levels)), rois, tf.constant(images))
    assert_allclose(found, expected, atol=1e-4)


def check_sampling():
    annotated = tf.constant([[0.0, 0, 10, 10], [50, 50, 99, 99], [0, 0, 0, 0]])
    candidates = tf.constant(
        [[0.0, 0, 10, 11]] * 9 + [[60, 60, 70, 70]] * 9 + [[20, 20, 30, 30]] * 9
    )
    arguments = (candidates, True, annotated, tf.constant([4, -1, 0]))
    drawn = losses.sample(losses._HEAD, 0, *arguments, 16, [0, 0])
    # A quarter are objects, and nothing inside the crowd is background.
    assert drawn.classes.numpy().tolist() == [4] * 4 + [0] * 9
    assert (drawn.indices.numpy() // 9).tolist() == [0] * 4 + [2] * 9
    assert_allclose(sum(drawn.weights), 1, rtol=1e-6)


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print("passed", name)
