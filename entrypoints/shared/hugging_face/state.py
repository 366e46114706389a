"""Saves and restores a run. Tensors go by name, so another division of the model can resume."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from ..checkpoints import Checkpoints
from ..metrics import Metrics
from ..pacing import Window
from .optimizer import Optimizer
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


class State:
    def __init__(self, task: Task, replica: Replica, optimizer: Optimizer, examples_per_step: int):
        self._task, self._replica, self._optimizer = task, replica, optimizer
        self._run, self._ranks = replica.run, replica.ranks
        identity = {
            "model": self._run.model.name,
            **task.identity,
            "number of examples in a step": examples_per_step,
            "optimizer": type(optimizer.inner).__name__,
        }
        self._checkpoints = Checkpoints(self._run.checkpoint_folder, identity)
        self._best_file = self._run.scratch / _BEST
        self.position = Position(loss_scale=optimizer.loss_scale)
        self.resumed_from: Path | None = None

    def restore(self) -> None:
        folder = self._checkpoints.newest() if self._run.is_main else None
        saved = self._ranks.from_main(folder and json.loads((folder / _POSITION).read_text()))
        if not saved:
            return
        self._run.say(f"Resuming from {folder}.")
        self.position, self.resumed_from = Position(**saved), folder
        if self._optimizer.loss_scale != 1:
            self._optimizer.loss_scale = self.position.loss_scale
        if folder and (folder / _BEST).exists():
            shutil.copyfile(folder / _BEST, self._best_file)
        self._load(sorted(folder.glob("part-*.pt")) if folder else [])

    def save(self, metrics: Metrics) -> None:
        self.position.loss_scale = self._optimizer.loss_scale
        parts = self._collect(with_optimizer=True)
        if not self._run.is_main:
            list(parts)
            return
        with self._checkpoints.writing(self.position.step) as folder:
            for number, part in enumerate(parts):  # One at a time, so the whole need not fit.
                torch.save(part, folder / f"part-{number}.pt")
                part.clear()
            if self.position.best_score is not None:
                shutil.copyfile(self._best_file, folder / _BEST)
            (folder / _POSITION).write_text(json.dumps(asdict(self.position)))
            metrics.copy_history(folder)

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
