"""Sets torch.distributed up, and carries whatever is not a gradient."""

import hashlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .agreement import Agreement
from .run import Run

T = TypeVar("T")

Tensors = dict[str, "torch.Tensor"]

_LEAST_TIMEOUT = 1800


class Ranks(Agreement):
    def __init__(self, run: Run, use_gpu: bool, backend: str | None = None) -> None:
        super().__init__(run)
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        run.check_gpus(gpus, is_cuda_build=bool(torch.version.cuda))
        if use_gpu:
            run.check_own_gpu(gpus)
            torch.cuda.set_device(run.local_rank)
        if run.world_size > 1:
            # The hosts prepare their data apart, and the first one done waits here for the last.
            timeout = timedelta(seconds=max(run.start_timeout, _LEAST_TIMEOUT))
            backend = (backend or "nccl") if use_gpu else "gloo"
            dist.init_process_group(backend, timeout=timeout)
            # Always on the CPU, so that agreeing never waits for the GPU's queue.
            self._group = dist.new_group(backend="gloo", timeout=timeout)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank raised it."""
        return [count > 0 for count in self.sum(*flags)]

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(list(map(float, values)), dtype=torch.float64)
        if self._run.world_size > 1:
            dist.all_reduce(totals, group=self._group)
        return list(totals.tolist())

    def from_rank(self, rank: int, value: T) -> T:
        box = [value]
        if self._run.world_size > 1:
            dist.broadcast_object_list(box, src=rank, group=self._group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self._run.world_size
        if self._run.world_size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def send_to_main(self, sender: int, tensors: Tensors) -> Tensors:
        """On rank 0, the sender's tensors. Only those two ranks take part."""
        if sender == 0 or self._run.rank not in (0, sender):
            return tensors if self._run.is_main else {}
        if not self._run.is_main:
            dist.send_object_list([_shapes(tensors)], 0, group=self._group)
            for tensor in tensors.values():
                dist.send(tensor.contiguous(), 0, group=self._group)
            return {}
        box: list[Any] = [None]
        dist.recv_object_list(box, sender, group=self._group)
        received = {name: torch.empty(shape, dtype=kind) for name, shape, kind in box[0]}
        for tensor in received.values():
            dist.recv(tensor, sender, group=self._group)
        return received

    def share_tensors(self, tensors: Tensors) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Copies of rank 0's, one at a time, so that a rank need keep only its own."""
        for name, shape, kind in self.from_main(_shapes(tensors)):
            copy = torch.empty(shape, dtype=kind)
            if self._run.is_main:
                copy.copy_(tensors[name])
            if self._run.world_size > 1:
                dist.broadcast(copy, 0, group=self._group)
            yield name, copy

    def copy_weights_from_main(self, model: "torch.nn.Module") -> None:
        if self._run.world_size > 1:
            for tensor in model.state_dict().values():
                dist.broadcast(tensor, src=0)

    def require_equal_weights(self, model: "torch.nn.Module", part: int = 0) -> None:
        if self._run.world_size == 1:
            return
        digest = hashlib.sha256()
        for weights in model.parameters():
            digest.update(weights.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
        self._require_equal_digests(digest.hexdigest(), part)


def _shapes(tensors: Tensors) -> list[tuple[str, Any, Any]]:
    return [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
