"""Saves and restores a run. Tensors go by name, so another division of the model can resume."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from trainshed.checkpoints.manifests import Checkpoint
from trainshed.checkpoints.recipes import VALIDATION_DATA, Recipe

from ..metrics import Metrics
from ..pacing import Window
from ..training.checkpoints import Saves
from .optimizer import Optimizer, optimizer_class
from .options import BEST_MODEL_OPTIONS
from .order import Order
from .replica import Replica, placed_like, whole
from .task import Batch, Task

_POSITION = "position.json"
_BEST = "best.pt"


@dataclass
class Position:
    step: int = 0
    evaluated_step: int = -1
    loss_scale: float = 1.0
    loss_sum: float = 0.0
    window: Window = field(default_factory=dict)
    best_score: float | None = None
    best_step: int = 0
    evaluations_without_gain: int = 0


def open_saves(task: Task, replica: Replica) -> Saves:
    run, args = replica.run, replica.args
    options = {name: getattr(args, name.replace("-", "_")) for name in run.model.result_options}
    if not args.load_best_model_at_end:  # Then evaluations only watch.
        del options["metric-for-best-model"], options["greater-is-better"]
        run.inputs.pop(VALIDATION_DATA, None)

    def is_past_limit(checkpoint: Checkpoint, per_step: int) -> bool:
        return checkpoint.step > Order(args, task.lengths, replica.count, per_step).last_step

    recipe = Recipe(
        identity={**task.identity, "optimizer": optimizer_class(args).__name__},
        choices=options,
        examples_per_replica=args.per_device_train_batch_size * args.gradient_accumulation_steps,
        replicas=replica.count,
        is_past_limit=is_past_limit,
    )
    return Saves(run, replica.ranks, recipe)


class State:
    def __init__(self, task: Task, replica: Replica, optimizer: Optimizer, saves: Saves) -> None:
        self._task, self._replica, self._optimizer, self._saves = task, replica, optimizer, saves
        self._run, self._ranks = replica.run, replica.ranks
        self._best_file = self._run.scratch / _BEST
        self.position = Position(loss_scale=optimizer.loss_scale)

    def restore(self) -> None:
        if not (folder := self._saves.resumed_from):
            return
        is_main = self._run.is_main
        self._run.say(f"Resuming from {folder}.")
        saved = json.loads((folder / _POSITION).read_text()) if is_main else {}
        self.position = position = Position(**self._ranks.from_main(saved))
        if self._saves.changed:
            position.evaluations_without_gain = 0
        if self._saves.changed & {VALIDATION_DATA, *BEST_MODEL_OPTIONS}:  # Scores do not compare.
            position.best_score, position.best_step, position.evaluated_step = None, 0, -1
        if self._optimizer.loss_scale != 1:
            self._optimizer.loss_scale = position.loss_scale
        if is_main and position.best_score is not None:
            shutil.copyfile(folder / _BEST, self._best_file)
        self._load(sorted(folder.glob("part-*.pt")) if is_main else [])

    def save(self, metrics: Metrics) -> None:
        self.position.loss_scale = self._optimizer.loss_scale
        parts = self._collect(with_optimizer=True)

        def write(folder: Path) -> None:
            if not self._run.is_main:
                list(parts)
                return
            for number, part in enumerate(list(parts)):  # One at a time, so the whole need not fit.
                torch.save(part, folder / f"part-{number}.pt")
                part.clear()
            if self.position.best_score is not None:
                shutil.copyfile(self._best_file, folder / _BEST)
            (folder / _POSITION).write_text(json.dumps(asdict(self.position)))
            metrics.copy_history(folder)

        self._saves.store.save(self.position.step, write)

    def keep_as_best(self) -> None:
        weights = self._weights()
        if self._run.is_main:
            torch.save(weights, self._best_file)

    def export(self) -> None:
        """Writes the model folder, with the best weights if any were kept. They stay loaded."""
        if self.position.best_score is not None and self.position.best_step != self.position.step:
            self._run.say(f"The best model is that of step {self.position.best_step}.")
            self._load([self._best_file])
        weights = self._weights()
        if self._run.is_main:
            self._task.export(weights, self._run.model_folder)
        self._ranks.wait_for_all()

    def _weights(self) -> Batch:
        return {name: each for part in self._collect(False) for name, each in part.items()}

    def _collect(self, with_optimizer: bool) -> Iterator[Batch]:
        """On rank 0, each holder's tensors. Every rank must exhaust this."""
        replica = self._replica
        own: Batch = {}
        holds = self._run.rank in replica.holders
        for name, parameter in replica.parameters().items() if holds or replica.is_sharded else ():
            state = self._optimizer.inner.state.get(parameter, {}) if with_optimizer else {}
            tensors = {name: parameter} | {f"{name}/{key}": value for key, value in state.items()}
            for key, value in tensors.items():
                if value is not None:
                    tensor = whole(torch.as_tensor(value).detach())
                    own |= {key: tensor.cpu()} if holds else {}
        if holds:
            persistent = replica.module.state_dict()
            buffers = replica.module.named_buffers()
            own |= {n: each.cpu() for n, each in buffers if n in persistent and not each.is_meta}
        for holder in replica.holders:
            yield self._ranks.send_to_main(holder, own)

    def _load(self, files: list[Path]) -> None:
        stored: Batch = {}
        for file in files if self._run.is_main else []:
            stored |= torch.load(file, mmap=True, weights_only=True)
        parameters = self._replica.parameters()
        buffers = {n: each for n, each in self._replica.module.named_buffers() if not each.is_meta}
        states: dict[int, Batch] = {}
        for key, tensor in self._ranks.share_tensors(stored):
            name, _, state_key = key.partition("/")
            if name in buffers:
                buffers[name].copy_(tensor)
            elif name in parameters and state_key:
                state = states.setdefault(self._optimizer.names.index(name), {})
                state[state_key] = placed_like(parameters[name], tensor)
            elif name in parameters:
                parameters[name].detach().copy_(placed_like(parameters[name], tensor))
        if states:
            inner = self._optimizer.inner
            inner.load_state_dict(inner.state_dict() | {"state": states})
