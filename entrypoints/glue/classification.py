"""Classification or regression over one text or two, as the training loop sees it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..shared.hugging_face.pretrained import Pretrained
from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.task import Batch, Task, identity_of
from .files import MISMATCHED
from .labels import Labels
from .options import GlueOptions
from .scores import score
from .tasks import TASKS
from .tokens import Tokens


def metric_names(args: GlueOptions, labels: Labels) -> tuple[str, ...]:
    if args.task_name:
        return TASKS[args.task_name].metrics
    if not labels.names:
        return ("mse", "pearson", "spearmanr")
    if labels.is_multiple:
        return ("accuracy", "micro_f1", "macro_f1")
    return ("accuracy", "f1" if len(labels.names) == 2 else "macro_f1")


class Classification(Task):
    def __init__(
        self,
        args: GlueOptions,
        pretrained: Pretrained,
        model: Any,
        labels: Labels,
        splits: Mapping[str, Tokens],
    ):
        self._args, self._pretrained, self._labels, self._splits = args, pretrained, labels, splits
        self._model_class = type(model)
        self.lengths = splits["train"].lengths if "train" in splits else np.zeros(0)
        self.identity = identity_of(model, args.task_name) | {"list of labels": list(labels.names)}
        self.identity["problem type"] = labels.problem_type

    def collate(self, examples: "np.ndarray", seed: int) -> Batch:
        train = self._splits["train"]
        return train.batch(examples) | {"labels": torch.from_numpy(train.labels(examples)).float()}

    def losses(self, model: Any, batch: Batch) -> Batch:
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        return {"loss": self.loss_of(model(**inputs).logits, batch["labels"])}

    def loss_of(self, logits: "torch.Tensor", labels: "torch.Tensor") -> "torch.Tensor":
        if not self._labels.names:
            return (logits[:, 0].float() - labels) ** 2
        smoothing = self._args.label_smoothing_factor
        if self._labels.is_multiple:
            wanted = labels.float() * (1 - smoothing) + smoothing / 2
            return torch.nn.functional.binary_cross_entropy_with_logits(
                logits.float(), wanted, reduction="none"
            ).mean(dim=1)
        return torch.nn.functional.cross_entropy(
            logits.float(), labels.long(), reduction="none", label_smoothing=smoothing
        )

    def evaluate(self, replica: Replica) -> dict[str, float]:
        scores: dict[str, float] = {}
        for suffix in ("", MISMATCHED):
            if tokens := self._splits.get("validation" + suffix):
                logits = self._logits(replica, tokens)
                truth = tokens.labels(np.arange(len(logits)))
                own = {}
                if replica.run.is_main:
                    names = metric_names(self._args, self._labels)
                    own = score(names, truth, self._decide(logits), self._labels.positive)
                if self._args.task_name and len(own) > 1:
                    own["combined_score"] = sum(own.values()) / len(own)
                loss = self.loss_of(torch.from_numpy(logits), torch.from_numpy(truth))
                own |= {"loss": float(loss.mean()), "samples": len(logits)}
                scores |= {name + suffix: value for name, value in own.items()}
        return replica.ranks.from_main(scores)

    def predictions(self, replica: Replica, split: str) -> str:
        """As run_glue.py writes them."""
        shown = map(self._shown, self._decide(self._logits(replica, self._splits[split])))
        return "index\tprediction\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(shown))

    def export(self, replica: Replica, folder: Path) -> None:
        self._pretrained.save(self._model_class, replica, folder)

    def _logits(self, replica: Replica, tokens: Tokens) -> "np.ndarray":
        def work(examples: "np.ndarray") -> list["np.ndarray"]:
            output = replica.forward(**replica.hardware.move(tokens.batch(examples)))
            return list(output.logits.float().cpu().numpy()) if replica.has_outputs else []

        return np.stack(replica.infer(tokens.lengths, work))

    def _decide(self, logits: "np.ndarray") -> "np.ndarray":
        if self._labels.is_multiple:
            return logits > 0
        return logits.argmax(axis=1) if self._labels.names else logits[:, 0]

    def _shown(self, decision: Any) -> str:
        names = self._labels.names
        if self._labels.is_multiple:
            return json.dumps([names[n] for n in np.flatnonzero(decision)], ensure_ascii=False)
        return " ".join(names[decision].split()) if names else f"{decision:3.3f}"
