"""The two losses, their evaluation and the export, as the training loop sees them."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.numpy
import tensorflow as tf

from ..shared.horovod.optimizers import Adam, Lamb
from ..shared.horovod.ranks import Ranks
from ..shared.horovod.training import Training
from ..shared.horovod.update import Batch, Update
from ..shared.run import Run
from ..shared.training.checkpoints import Saves
from ..shared.training.pacing import Schedule
from ..shared.training.trainable import Evaluation
from .corpus import Corpus
from .declaration import AlbertOptions
from .network import Albert
from .starting_point import MODEL_FILE
from .vocabulary import Vocabulary

OPTIMIZERS = {"lamb": Lamb, "adam": Adam}
_FINAL_RATE = 3e-5


class Pretraining(Training):
    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        saves: Saves,
        network: Albert,
        corpus: Corpus,
        vocabulary: Vocabulary | None,
    ):
        self._options = options = run.options.read(AlbertOptions)
        self._network, self._corpus, self._vocabulary = network, corpus, vocabulary
        self._share = _share_of_step(run, saves.examples_per_step)
        self._score = tf.function(self._sums, autograph=False)
        optimizer = OPTIMIZERS[options.optimizer](_trained_variables(network, options))
        use_xla = not options.skip_xla and not options.eager
        update = Update(run, ranks, optimizer, self._measure, options.max_grad_norm, use_xla)
        schedule = Schedule(
            last=options.total_steps,
            log=options.log_frequency,
            evaluate=options.validate_frequency,
            save=options.checkpoint_frequency,
            save_minutes=options.checkpoint_minutes,
        )
        super().__init__(run, ranks, saves, network.variables, update, schedule)

    def batches(self, step: int) -> Sequence[Batch]:
        return self._corpus.training_batches(step, self._share)

    def flops(self, batch: Batch) -> float:
        """Six for each token and each weight in the layers' matrices."""
        config = self._network.config
        layer = config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size)
        tokens = (batch["input_mask"] * batch["present"][:, None]).sum()
        return 6.0 * config.num_hidden_layers * layer * int(tokens)

    def learning_rate(self, step: int) -> float:
        peak, warm_up = self._options.learning_rate, self._options.warmup_steps
        if step <= warm_up:
            return peak * step / warm_up
        fall = peak - min(peak, _FINAL_RATE)
        return peak - fall * (step - warm_up) / max(1, self._options.total_steps - warm_up)

    def evaluate(self) -> Evaluation:
        sums: Counter[str] = Counter()
        for batch in self._corpus.held_out_batches(self._options.num_eval_batches):
            sums.update({name: float(value) for name, value in self._score(batch).items()})
        total: Counter[str] = Counter()
        for own in self._ranks.gather(sums):
            total.update(own)
        scores = {}
        for head in ("mlm", "sop"):
            for name in (f"{head}_loss", f"{head}_accuracy"):
                scores[name] = total[name] / max(1, total[f"{head}_count"])
        scores = {"loss": self._loss(scores), **scores, "samples": round(total["sop_count"])}
        return Evaluation({f"eval_{name}": value for name, value in scores.items()})

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self._run.is_main and self._vocabulary:  # The weights mean nothing without it.
            self._vocabulary.copy_to(folder)

    def export(self, folder: Path) -> None:
        if self._run.is_main:
            write_model(self._network, self._vocabulary, folder)

    def _measure(self, batch: Batch) -> dict[str, Any]:
        """Each example counts alike, so no rank needs to know how many masks the others have."""
        weights = tf.convert_to_tensor(batch["masked_lm_weights"] * batch["present"][:, None])
        weights = tf.math.divide_no_nan(weights, tf.reduce_sum(weights, 1, keepdims=True))
        sums = self._weighted(batch, weights, batch["present"])
        values = {name: value / self._saves.examples_per_step for name, value in sums.items()}
        return {"loss": self._loss(values), **values}

    def _loss(self, values: dict[str, Any]) -> Any:
        is_skipped = {"mlm_loss": self._options.skip_mlm, "sop_loss": self._options.skip_sop}
        return sum(values[name] for name in is_skipped if not is_skipped[name])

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


def write_model(network: Albert, vocabulary: Vocabulary | None, folder: Path) -> None:
    arrays = {name: each.numpy() for name, each in network.variables.items()}
    (folder / MODEL_FILE).write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))
    network.config.write(folder)
    if vocabulary:
        vocabulary.copy_to(folder)


def _trained_variables(network: Albert, options: AlbertOptions) -> dict[str, Any]:
    """Weight decay must not wear down a head that has no loss."""
    idle: tuple[str, ...] = ()
    if options.skip_mlm:
        idle = ("predictions.",)
    elif options.skip_sop:
        idle = ("sop_classifier.", "albert.pooler.")
    return {name: each for name, each in network.variables.items() if not name.startswith(idle)}


def _share_of_step(run: Run, examples: int) -> int:
    """What the ranks that have this rank's data take of a step: all, or their host's part."""
    if not run.sharded_channels:
        return examples
    first = run.rank - run.local_rank
    end = first + int(os.environ["LOCAL_WORLD_SIZE"])
    return examples * end // run.world_size - examples * first // run.world_size
