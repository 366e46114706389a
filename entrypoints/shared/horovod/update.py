"""One update: gradients of each batch, one allreduce for them all, clipping, and the optimizer."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..run import Run
from ..training.trainable import Votes
from .optimizers import Optimizer
from .ranks import Ranks

Batch = Mapping[str, Any]

_FIRST_LOSS_SCALE = 2.0**15
_STEPS_TO_DOUBLE_SCALE = 2000


class Update:
    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        optimizer: Optimizer,
        measure: Callable[[Batch], Mapping[str, Any]],
        max_grad_norm: float,
        use_xla: bool,
        signature: Mapping[str, Any] | None = None,
    ) -> None:
        """`measure` gives a batch's share of the step's "loss", and of any other figures.

        `signature` has the tensors' specifications, where batches vary in shape.
        """
        self._run, self.optimizer, self._measure = run, optimizer, measure
        self._variables = optimizer.variables
        self._most = max_grad_norm or math.inf
        self._names: list[str] = []
        self._is_scaled = ranks.dtype == tf.float16
        self.loss_scale = _FIRST_LOSS_SCALE if self._is_scaled else 1.0
        # XLA cannot compile the allreduce, so that stays between these two.
        self._gradients = tf.function(
            self._flat_gradients,
            input_signature=signature and [signature, tf.TensorSpec([None], tf.float32)],
            jit_compile=use_xla,
            autograph=False,
        )
        self._apply = tf.function(self._clip_and_apply, jit_compile=use_xla, autograph=False)
        self._sum = tf.function(ranks.sum, autograph=False)

    @property
    def traces(self) -> int:
        """How often the gradients' graph has been built. Each time stalls every rank."""
        return int(self._gradients.experimental_get_tracing_count())

    def __call__(
        self, batches: Sequence[Batch], rate: float, step: int, votes: Votes
    ) -> tuple[dict[str, float], Votes]:
        """Returns what the model reports and "grad_norm", and the tally of the votes."""
        settings = np.array([rate, step, self.loss_scale, *votes], np.float32)
        flat = self._gradients(batches[0], settings)
        for batch in batches[1:]:
            flat += self._gradients(batch, settings)
        if self._run.world_size > 1:
            flat[-1].numpy()  # A GPU may still be computing, which is not to count as waiting.
            with self._run.clock.spending("waiting"):
                flat = self._sum(flat)
                flat[-1].numpy()
        norm, *figures, to_stop, to_save = self._apply(flat, settings).numpy().tolist()
        if self._is_scaled and not math.isfinite(norm) and self.loss_scale > 1:
            self.loss_scale, norm = self.loss_scale / 2, 0.0  # That step was skipped.
        elif self._is_scaled and step % _STEPS_TO_DOUBLE_SCALE == 0:
            self.loss_scale *= 2
        values = dict(zip(self._names, figures, strict=True)) | {"grad_norm": norm}
        return values, Votes(stop=to_stop > 0, save=to_save > 0)

    def _flat_gradients(self, batch: Batch, settings: Any) -> Any:
        """All of them in one vector, and then the batch's figures and the rank's votes."""
        with tf.GradientTape() as tape:
            values = self._measure(batch)
            scaled = values["loss"] * settings[2]
        self._names = list(values)
        variables = list(self._variables.values())
        gradients = tape.gradient(
            scaled, variables, unconnected_gradients=tf.UnconnectedGradients.ZERO
        )
        parts = (*gradients, *values.values(), settings[3:])
        return tf.concat([tf.reshape(each, [-1]) for each in parts], 0)

    def _clip_and_apply(self, total: Any, settings: Any) -> Any:
        """Returns the gradient's norm, and what followed the gradients."""
        rate, step, loss_scale = tf.unstack(settings[:3])
        sizes = [each.shape.num_elements() for each in self._variables.values()]
        flat, rest = total[: sum(sizes)], total[sum(sizes) :]
        norm = tf.norm(flat) / loss_scale

        def apply() -> Any:
            clipping = tf.minimum(1.0, self._most / (norm + 1e-6))
            parts = tf.split(flat * (clipping / loss_scale), sizes)
            pairs = zip(self._variables.items(), parts, strict=True)
            gradients = {name: tf.reshape(part, each.shape) for (name, each), part in pairs}
            self.optimizer.apply(gradients, rate, step)
            return norm

        if self._is_scaled:
            return tf.concat([[tf.cond(tf.math.is_finite(norm), apply, lambda: norm)], rest], 0)
        return tf.concat([[apply()], rest], 0)
