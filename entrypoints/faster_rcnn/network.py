"""The layers: ResNet, feature pyramid, proposal network and box head."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from .architecture import Architecture, Convolution
from .boxes import RATIOS, STRIDES, anchors, pyramid_roi_align

_MOST_GROUPS, _LEAST_GROUP_WIDTH = 32, 4
_EPSILON = 1e-5
_NORM_MOMENTUM = 0.9


@dataclass(frozen=True)
class Network:
    architecture: Architecture
    variables: Mapping[str, Any]
    dtype: Any
    """Of the activations. Weights, norms' statistics and boxes are always float32."""

    def stages(self, images: Any, sizes: Any) -> list[Any]:
        """`sizes` has each image's width and height. Beyond them is padding."""
        widths, heights = tf.unstack(tf.cast(sizes, tf.int32), 2, axis=1)
        across = tf.sequence_mask(widths, tf.shape(images)[2], tf.float32)
        down = tf.sequence_mask(heights, tf.shape(images)[1], tf.float32)
        pixels = tf.cast(images, tf.float32) - self.variables["pixels/mean"]
        pixels *= self.variables["pixels/scale"] * across[:, None, :, None] * down[:, :, None, None]
        backbone = self.architecture.backbone
        x = tf.nn.relu(self._normed(backbone.stem, tf.cast(pixels, self.dtype)))
        x = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 0], [1, 0], [0, 0]]), 3, 2, "VALID")
        outputs = []
        for stage in backbone.stages():
            for block in stage:
                y = x
                for each in block.branch[:-1]:
                    y = tf.nn.relu(self._normed(each, y))
                y = self._normed(block.branch[-1], y)
                x = tf.nn.relu(y + (self._normed(block.shortcut, x) if block.shortcut else x))
            outputs.append(x)
        return outputs

    def pyramid(self, images: Any, sizes: Any) -> list[Any]:
        levels: list[Any] = []
        above = None
        for level, stage in reversed(list(enumerate(self.stages(images, sizes)))):
            x = self._layer(f"pyramid/{level}/lateral", stage)
            if above is not None:
                x += tf.image.resize(above, tf.shape(x)[1:3], "nearest")
            above = x
            levels.insert(0, self._layer(f"pyramid/{level}/output", x))
        return [*levels, levels[-1][:, ::2, ::2]]

    def anchors(self, levels: Sequence[Any]) -> Any:
        side = self.architecture.anchor_size
        grids = [
            anchors(tf.shape(x)[1], tf.shape(x)[2], stride, side * stride / STRIDES[0])
            for x, stride in zip(levels, STRIDES, strict=True)
        ]
        return tf.concat(grids, 0)

    def rpn(self, levels: Sequence[Any]) -> Any:
        """For each image and anchor, the logit of an object and four deltas."""
        outputs = []
        for x in levels:
            hidden = tf.nn.relu(self._layer("rpn/hidden", x))
            output = self._layer("rpn/output", tf.reshape(hidden, [-1, hidden.shape[-1]]))
            outputs.append(tf.reshape(output, [tf.shape(x)[0], -1, 5]))
        return tf.cast(tf.concat(outputs, 1), tf.float32)

    def rpn_at(self, levels: Sequence[Any], images: Any, chosen: Any) -> Any:
        """The same for some anchors of some images.

        The loss looks at one anchor in a thousand. Computing those a second time is far cheaper
        than a backward pass through the whole pyramid.
        """
        cells, ratios = chosen // len(RATIOS), chosen % len(RATIOS)
        patches, groups, first = [], [], 0
        for x in levels:
            height, width = tf.shape(x)[1], tf.shape(x)[2]
            groups.append(tf.where((first <= cells) & (cells < first + height * width))[:, 0])
            cell = tf.gather(cells, groups[-1])[:, None] - first
            rows = cell // width + [-1, -1, -1, 0, 0, 0, 1, 1, 1]
            columns = cell % width + [-1, 0, 1] * 3
            is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
            places = (tf.gather(images, groups[-1])[:, None] * height + rows) * width + columns
            found = tf.gather_nd(
                tf.reshape(x, [-1, x.shape[-1]]), tf.where(is_inside, places, 0)[..., None]
            )
            patches.append(found * tf.cast(is_inside, self.dtype)[..., None])
            first += height * width
        order = tf.math.invert_permutation(tf.cast(tf.concat(groups, 0), tf.int32))
        depth = self.architecture.pyramid_width
        kernel = tf.reshape(self._weight("rpn/hidden/kernel"), [-1, depth])
        flat = tf.reshape(tf.gather(tf.concat(patches, 0), order), [-1, kernel.shape[0]])
        hidden = tf.nn.relu(flat @ kernel + self._weight("rpn/hidden/bias"))
        outputs = tf.cast(self._layer("rpn/output", hidden), tf.float32)
        return tf.gather(tf.reshape(outputs, [-1, len(RATIOS), 5]), ratios, batch_dims=1)

    def box_head(
        self,
        levels: Sequence[Any],
        rois: Any,
        images: Any,
        total: Callable[[Any], Any] | None = None,
    ) -> tuple[Any, Any]:
        """Each class's logit, and its four deltas. In training, `total` sums over the ranks."""
        x = tf.cast(pyramid_roi_align(levels[:-1], rois, images), self.dtype)
        x = self._batch_norm("head/input", x, total)
        for name in ("head/0", "head/1"):
            x = tf.nn.relu(self._batch_norm(name, self._layer(name, x), total))
        logits = tf.cast(self._layer("head/classes", x), tf.float32)
        deltas = tf.cast(self._layer("head/boxes", x), tf.float32)
        return logits, tf.reshape(deltas, [-1, self.architecture.classes, 4])

    def _weight(self, name: str) -> Any:
        return tf.cast(self.variables[name], self.dtype)

    def _layer(self, name: str, x: Any) -> Any:
        """Dense or a convolution, as its kernel is."""
        kernel = self._weight(f"{name}/kernel")
        if kernel.shape.rank == 2:
            x = tf.reshape(x, [-1, kernel.shape[0]]) @ kernel
        else:
            x = tf.nn.conv2d(x, kernel, 1, "SAME")
        return tf.nn.bias_add(x, self._weight(f"{name}/bias"))

    def _normed(self, each: Convolution, x: Any) -> Any:
        kernel = self.variables[f"{each.name}/kernel"]
        scale, shift = self.variables[f"{each.name}/scale"], self.variables[f"{each.name}/shift"]
        is_frozen = self.architecture.backbone.is_pretrained
        # A frozen norm is cheaper to apply to the kernel than to its output.
        kernel = tf.cast(kernel * scale if is_frozen else kernel, self.dtype)
        edge = [each.size // 2] * 2
        # With a stride, "SAME" pads one side only, which the published weights do not expect.
        padding = [[0, 0], edge, edge, [0, 0]] if each.stride > 1 and each.size > 1 else "SAME"
        x = tf.nn.conv2d(x, kernel, each.stride, padding)
        if is_frozen:
            return tf.nn.bias_add(x, tf.cast(shift, self.dtype))
        return tf.cast(_group_norm(tf.cast(x, tf.float32), scale, shift), self.dtype)

    def _batch_norm(self, layer: str, x: Any, total: Callable[[Any], Any] | None) -> Any:
        if not self.architecture.has_head_norms:
            return x
        parts = ("scale", "shift", "mean", "variance")
        scale, shift, mean, variance = (self.variables[f"{layer}/norm/{part}"] for part in parts)
        x = tf.cast(x, tf.float32)
        if total:
            rows = tf.reshape(x, [-1, x.shape[-1]])
            count = tf.fill(mean.shape, tf.cast(tf.shape(rows)[0], tf.float32))
            sums = total(tf.stack([count, tf.reduce_sum(rows, 0), tf.reduce_sum(rows * rows, 0)]))
            now = sums[1] / sums[0], tf.nn.relu(sums[2] / sums[0] - tf.square(sums[1] / sums[0]))
            for running, value in zip((mean, variance), now, strict=True):
                # A step that overflows in fp16 is skipped, and must leave no trace here either.
                change = tf.where(tf.math.is_finite(value), value - running, 0.0)
                running.assign_add((1 - _NORM_MOMENTUM) * change)
            mean, variance = now
        x = tf.nn.batch_normalization(x, mean, variance, shift, scale, _EPSILON)
        return tf.cast(x, self.dtype)


def _group_norm(x: Any, scale: Any, shift: Any) -> Any:
    """The statistics go through each channel's means, so that the large tensor is read least."""
    width = x.shape[-1]
    group_width = width // math.gcd(_MOST_GROUPS, width // _LEAST_GROUP_WIDTH)

    def group_mean(values: Any) -> Any:
        groups = tf.reshape(tf.reduce_mean(values, [1, 2]), [-1, width // group_width, group_width])
        means = tf.reduce_mean(groups, 2, keepdims=True) + tf.zeros_like(groups)
        return tf.reshape(means, [-1, 1, 1, width])

    mean = group_mean(x)
    factor = scale * tf.math.rsqrt(tf.nn.relu(group_mean(x * x) - mean * mean) + _EPSILON)
    return x * factor + (shift - mean * factor)
