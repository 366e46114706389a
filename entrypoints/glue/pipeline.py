"""A replica whose stages lie on several ranks, run by torch.distributed.pipelining."""

import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from ..shared.hugging_face.order import Piece
from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.task import Batch
from .options import GlueOptions
from .parallelism import Parallelism
from .stages import Stage, divide

_WIDTH_STEP = 16
"""A schedule is tied to one shape, so batches are padded to a few widths that have one each."""


class PipelineReplica(Replica):
    args: GlueOptions

    def _place(self) -> None:
        self._asked = asked = self.args.mp_parameters or Parallelism()
        self.count = self.run.world_size // asked.partitions
        sizes = {"replicas": self.count, "stages": asked.partitions}
        # The last dimension's ranks are neighbours.
        names = tuple(sizes) if asked.placement_strategy == "cluster" else tuple(reversed(sizes))
        mesh = init_device_mesh(
            self.hardware.device.type, tuple(map(sizes.get, names)), mesh_dim_names=names
        )
        self._peers, self._stages = mesh["replicas"].get_group(), mesh["stages"].get_group()
        self.index, self._number = map(mesh.get_local_rank, sizes)
        self.has_outputs = self._number == asked.partitions - 1
        self.holders = mesh.mesh.select(names.index("replicas"), 0).tolist()
        layers = divide(self.module, asked.partitions, asked.optimize)[self._number]
        self._stage = Stage(self.module, layers, self.hardware)
        self._schedules: dict[tuple[int, int, bool], Any] = {}
        weights = sum(each.numel() for each in self.parameters().values())
        print(
            f"Rank {self.run.rank} is stage {self._number} of replica {self.index}: layers "
            f"{layers.start} to {layers.stop - 1}, {weights:,} weights."
        )
        self._is_early = asked.pipeline == "interleaved" and asked.microbatches >= asked.partitions
        if asked.pipeline == "interleaved" and not self._is_early:
            self.run.say("With fewer microbatches than partitions, the pipeline is the simple one.")

    def accumulate(self, task: Any, batches: list[tuple[Piece, Batch]], scale: float) -> Batch:
        self._stage.train()
        self._loss_of, rows = task.loss_of, self.args.per_device_train_batch_size
        losses: list[torch.Tensor] = []
        for piece, batch in batches:
            weights = torch.zeros(rows)
            weights[: len(piece.examples)] = piece.weight * scale
            padded = self._padded(batch, rows)
            target = torch.column_stack([padded.pop("labels"), weights]).to(self.hardware.device)
            own: list[torch.Tensor] = []
            self._pass(self.hardware.move(padded), piece.seed, target=target, losses=own)
            losses += own
        if self.count > 1:
            gradients = [each.grad for each in self.parameters().values()]
            sums = [dist.all_reduce(each, group=self._peers, async_op=True) for each in gradients]
            with self.run.clock.spending("waiting"):
                for each in sums:
                    each.wait()
        return {"loss": sum(loss.detach() for loss in losses) / scale}

    def gradient_norm(self) -> "torch.Tensor":
        squares = super().gradient_norm() ** 2
        dist.all_reduce(squares, group=self._stages)
        return squares.sqrt()

    def forward(self, **batch: "torch.Tensor") -> Any:
        self._stage.eval()
        logits = self._pass(self._padded(batch, self.args.per_device_eval_batch_size), seed=0)
        if not self.has_outputs:
            return None
        return SimpleNamespace(logits=logits[: len(batch["input_ids"])])

    def require_equal_weights(self) -> None:
        self.ranks.require_equal_weights(self._stage, part=self._number)

    def _pass(self, batch: Batch, seed: int, **training: Any) -> Any:
        ids = batch.pop("input_ids")
        shape = (len(ids), ids.shape[1], bool(training))
        if shape not in self._schedules:
            self._schedules[shape] = self._new_schedule(*shape)
        # Each microbatch takes its first row's, whatever order the schedule runs them in.
        seeds = seed + (self._number << 40) + (torch.arange(len(ids)) << 32)
        inputs = (ids,) if self._number == 0 else ()
        return self._schedules[shape].step(
            *inputs, seeds=seeds, return_outputs=not training, **batch, **training
        )

    def _new_schedule(self, rows: int, width: int, is_training: bool) -> Any:
        asked, config = self._asked, self.module.config
        microbatches = asked.microbatches if is_training else 1

        def like(*shape: int) -> "torch.Tensor":
            return torch.empty(
                rows // microbatches, *shape, device="meta", requires_grad=is_training
            )

        ids = torch.empty(rows // microbatches, width, device="meta", dtype=torch.long)
        stage = PipelineStage(
            self._stage,
            self._number,
            asked.partitions,
            self.hardware.device,
            input_args=like(width, config.hidden_size) if self._number else ids,
            output_args=like(config.num_labels)
            if self.has_outputs
            else like(width, config.hidden_size),
            group=self._stages,
        )
        if not is_training:
            return _simple_schedule(stage, microbatches)
        kind = Schedule1F1B if self._is_early else _simple_schedule
        return kind(stage, microbatches, loss_fn=self._weighted_loss, scale_grads=False)

    def _weighted_loss(self, logits: "torch.Tensor", target: "torch.Tensor") -> "torch.Tensor":
        labels, weights = target[:, :-1].squeeze(1), target[:, -1]
        return (self._loss_of(logits, labels) * weights).sum()

    def _padded(self, batch: Batch, rows: int) -> Batch:
        """Missing rows are copies of the first."""
        present, width = batch["input_ids"].shape
        extra = min(math.ceil(width / _WIDTH_STEP) * _WIDTH_STEP, self.args.max_seq_length) - width
        padded = {}
        for name, values in batch.items():
            values = torch.cat([values, *[values[:1]] * (rows - present)])
            if name != "labels":
                filler = (self.module.config.pad_token_id or 0) if name == "input_ids" else 0
                values = torch.nn.functional.pad(values, (0, extra), value=filler)
            padded[name] = values
        return padded


def _simple_schedule(stage: Any, microbatches: int, **options: Any) -> Any:
    try:
        return ScheduleGPipe(stage, microbatches, **options)
    except ValueError:
        # torch 2.10, which V100s need, asks for a microbatch a stage, though only 1F1B needs that.
        schedule = ScheduleGPipe(stage, stage.num_stages, **options)
        schedule._n_microbatches = microbatches
        return schedule
