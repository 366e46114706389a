"""This rank's part in one copy of the model: all of it under DDP, or a shard under FSDP2."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from trainshed.onednn import speed_up_linear_layers

from ..run import Run
from ..torch_ranks import Ranks
from .hardware import Hardware
from .options import Arguments
from .order import Piece
from .task import Batch, Task

T = TypeVar("T")
_M_MMAP_THRESHOLD = -3
"""From glibc's malloc.h."""


class Replica:
    copies_weights_at_start = True
    """Whether DDP sends rank 0's weights to the others, the frozen ones too."""

    def __init__(self, run: Run, args: Arguments, ranks: Ranks, hardware: Hardware, model: Any):
        self.run, self.args, self.ranks, self.hardware = run, args, ranks, hardware
        self.index, self.count = run.rank, run.world_size
        """Which replica this is, and how many there are."""
        self.has_outputs = True
        self.holders: Sequence[int] = [0]
        """Ranks that have the whole model between them."""
        self.is_sharded = bool(args.fsdp) and run.world_size > 1
        self.module = model
        hardware.fit_to(model.config)
        if args.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if not (hardware.has_gpu or args.torch_compile):
            speed_up_linear_layers(model)
        self._place()

    def _place(self) -> None:
        model, args = self.module, self.args
        if args.torch_compile:
            model.compile(dynamic=True)
        self._parallel = model
        if self.is_sharded:
            if not self.hardware.has_gpu:
                # If glibc keeps the gathered blocks, they split up its heap, until each rank has
                # several times the whole model. So large tensors go back to the kernel.
                ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
            mesh = init_device_mesh(self.hardware.device.type, (self.count,))
            options = {"mesh": mesh, "reshard_after_forward": "shard_grad_op" not in args.fsdp}
            for block in _blocks(model):
                self.shard(block, **options)
            self.shard(model, **options)
            return
        if args.fsdp:
            self.run.say_not_needed(["fsdp"], "there is one process")
        model.to(self.hardware.device)
        if self.count > 1:
            self._parallel = torch.nn.parallel.DistributedDataParallel(
                model,
                broadcast_buffers=False,
                init_sync=self.copies_weights_at_start,
                gradient_as_bucket_view=True,
                find_unused_parameters=args.ddp_find_unused_parameters,
                bucket_cap_mb=args.ddp_bucket_cap_mb,
            )

    def shard(self, block: Any, **options: Any) -> None:
        """Each of the repeated layers, and then the whole model."""
        fully_shard(block, **options)

    def parameters(self) -> dict[str, Any]:
        """Those that this rank trains, by their names in the whole model."""
        named = self.module.named_parameters()
        return {name: each for name, each in named if each.requires_grad and not each.is_meta}

    def tensors(self) -> dict[str, Any]:
        """This rank's weights, frozen or not, and the buffers that are saved with them."""
        saved = self.module.state_dict()
        buffers = [(name, each) for name, each in self.module.named_buffers() if name in saved]
        everything = (*self.module.named_parameters(), *buffers)
        return {name: each for name, each in everything if not each.is_meta}

    def gather_weights(self) -> Batch:
        """On rank 0, all of the model's tensors."""
        own: Batch = {}
        for name, tensor in self.tensors().items():
            unsharded = whole(tensor.detach())
            if self.run.rank in self.holders:
                own[name] = unsharded.cpu()
        weights: Batch = {}
        for holder in self.holders:
            weights |= self.ranks.send_to_main(holder, own)
        return weights

    def accumulate(self, task: Task, batches: list[tuple[Piece, Batch]], scale: float) -> Batch:
        """Leaves the step's gradients, times `scale`, and returns this rank's part of the loss."""
        self.module.train()
        sums: Batch = {}
        for number, (piece, batch) in enumerate(batches, 1):
            torch.manual_seed(piece.seed)  # So a checkpoint needs no random state.
            waits = number < len(batches) and hasattr(self._parallel, "no_sync")
            with self._parallel.no_sync() if waits else contextlib.nullcontext():
                with self.hardware.autocast():
                    losses = task.losses(self._parallel, self.hardware.move(batch))
                # The engines average over the replicas, but the weights already do that.
                self._backward(losses["loss"].sum() * (piece.weight * scale * self.count))
            for name, values in losses.items():
                sums[name] = sums.get(name, 0) + values.detach().float().sum() * piece.weight
        return sums

    def _backward(self, loss: "torch.Tensor") -> None:
        """DDP and FSDP wait for the other ranks in a callback at the end. Ours runs before it."""
        clock, engine = self.run.clock, torch.autograd.Variable._execution_engine
        if self.count > 1:
            loss.register_hook(lambda _: engine.queue_callback(lambda: clock.turn_to("waiting")))
        with clock.spending("computing"):
            loss.backward()

    def gradient_norm(self) -> "torch.Tensor":
        gradients = [each.grad for each in self.parameters().values() if each.grad is not None]
        return whole(torch.nn.utils.get_total_norm(gradients, foreach=True))

    def forward(self, **batch: "torch.Tensor") -> Any:
        return self.module(**batch)

    def infer(self, lengths: "np.ndarray", work: Callable[["np.ndarray"], Sequence[T]]) -> list[T]:
        """`work`'s result for each example, once and in order, on every rank."""
        self.module.eval()
        size = self.args.per_device_eval_batch_size
        batches = np.split(np.argsort(-lengths, kind="stable"), range(size, len(lengths), size))
        results: dict[int, T] = {}
        # Shards need every rank to make the same number of passes.
        passes = math.ceil(len(batches) / self.count) * self.count
        for number in range(self.index, passes, self.count):
            self.ranks.stop_if_asked()
            examples = batches[number] if number < len(batches) else batches[-1][:1]
            with torch.no_grad(), self.hardware.autocast():
                values = work(examples)
            if self.has_outputs and number < len(batches):
                results.update(zip(examples.tolist(), values, strict=True))
        if self.is_sharded:
            self.module.reshard()
        for others in self.ranks.gather(results):
            results |= others
        return [results[example] for example in range(len(lengths))]

    def require_equal_weights(self) -> None:
        if not self.is_sharded:
            self.ranks.require_equal_weights(self.module)


def whole(tensor: "torch.Tensor") -> "torch.Tensor":
    """Every rank must call this together, if the tensor is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _blocks(module: Any) -> Iterator[Any]:
    """The repeated layers, which are gathered one at a time."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList) and len(child) > 1:
            yield from child
        else:
            yield from _blocks(child)
