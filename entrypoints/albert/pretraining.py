"""The two losses, their evaluation and the export, as the training loop sees them."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.numpy
import tensorflow as tf

from ..shared.horovod.ranks import Ranks
from ..shared.horovod.update import Batch
from ..shared.run import Run
from .corpus import Corpus
from .network import Albert
from .starting_point import MODEL_FILE
from .vocabulary import Vocabulary

_FINAL_RATE = 3e-5


class Pretraining:
    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        network: Albert,
        corpus: Corpus,
        vocabulary: Vocabulary | None,
        examples_per_step: int,
    ):
        self._own, self._ranks, self._network = run.options.own, ranks, network
        self._corpus, self._vocabulary = corpus, vocabulary
        self.examples_per_step = examples_per_step
        self._share = _share_of_step(run, examples_per_step)
        self._trained = [name for name in ("mlm", "sop") if not self._own[f"skip-{name}"]]
        self._score = tf.function(self._sums, autograph=False)

    def trained_variables(self) -> dict[str, Any]:
        """Weight decay must not wear down a head that has no loss."""
        heads = {"mlm": ("predictions.",), "sop": ("sop_classifier.", "albert.pooler.")}
        idle = tuple(
            prefix for name, own in heads.items() if name not in self._trained for prefix in own
        )
        return {
            name: each
            for name, each in self._network.variables.items()
            if not name.startswith(idle)
        }

    def batches(self, step: int) -> Sequence[Batch]:
        return self._corpus.training_batches(step, self._share)

    def learning_rate(self, step: int) -> float:
        peak, warm_up, last = (
            self._own[name] for name in ("learning-rate", "warmup-steps", "total-steps")
        )
        if step <= warm_up:
            return float(peak * step / warm_up)
        return float(
            peak - (peak - min(peak, _FINAL_RATE)) * (step - warm_up) / max(1, last - warm_up)
        )

    def measure(self, batch: Batch) -> dict[str, Any]:
        """Each example counts alike, so no rank needs to know how many masks the others have."""
        weights = tf.convert_to_tensor(batch["masked_lm_weights"] * batch["present"][:, None])
        weights = tf.math.divide_no_nan(weights, tf.reduce_sum(weights, 1, keepdims=True))
        sums = self._weighted(batch, weights, batch["present"])
        values = {name: value / self.examples_per_step for name, value in sums.items()}
        return {"loss": sum(values[f"{name}_loss"] for name in self._trained), **values}

    def evaluate(self) -> dict[str, float]:
        sums: Counter[str] = Counter()
        for batch in self._corpus.held_out_batches(self._own["num-eval-batches"]):
            sums.update({name: float(value) for name, value in self._score(batch).items()})
        total: Counter[str] = Counter()
        for own in self._ranks.gather(sums):
            total.update(own)
        scores = {
            f"{name}_{figure}": total[f"{name}_{figure}"] / max(1, total[f"{name}_count"])
            for name in ("mlm", "sop")
            for figure in ("loss", "accuracy")
        }
        loss = sum(scores[f"{name}_loss"] for name in self._trained)
        return {"loss": loss, **scores, "samples": round(total["sop_count"])}

    def export(self, folder: Path) -> None:
        arrays = {name: each.numpy() for name, each in self._network.variables.items()}
        (folder / MODEL_FILE).write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))
        self._network.config.write(folder)
        if self._vocabulary:
            self._vocabulary.copy_to(folder)

    def describe_weights(self, folder: Path) -> None:
        if self._vocabulary:
            self._vocabulary.copy_to(folder)

    def _sums(self, batch: Batch) -> dict[str, Any]:
        weights = batch["masked_lm_weights"] * batch["present"][:, None]
        counts = {"mlm_count": tf.reduce_sum(weights), "sop_count": tf.reduce_sum(batch["present"])}
        return self._weighted(batch, weights, batch["present"]) | counts

    def _weighted(self, batch: Batch, by_token: Any, by_example: Any) -> dict[str, Any]:
        tokens, order = self._network.logits(batch)
        sums = {}
        for name, logits, labels, weights in (
            ("mlm", tokens, batch["masked_lm_ids"], by_token),
            ("sop", order, batch["next_sentence_labels"], by_example),
        ):
            labels, weights = tf.reshape(labels, [-1]), tf.reshape(weights, [-1])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            # A maximum is several times quicker to find than its place.
            is_right = tf.gather(logits, labels, batch_dims=1) >= tf.reduce_max(logits, 1)
            sums[f"{name}_loss"] = tf.reduce_sum(losses * weights)
            sums[f"{name}_accuracy"] = tf.reduce_sum(tf.cast(is_right, tf.float32) * weights)
        return sums


def _share_of_step(run: Run, examples: int) -> int:
    """What the ranks that have this rank's data take of a step: all, or their host's part."""
    if not run.sharded_channels:
        return examples
    first = run.rank - run.local_rank
    end = first + int(os.environ["LOCAL_WORLD_SIZE"])
    return examples * end // run.world_size - examples * first // run.world_size
