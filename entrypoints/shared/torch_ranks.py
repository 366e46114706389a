"""Sets torch.distributed up, and carries whatever is not a gradient."""

import hashlib
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from .agreement import Agreement
from .run import Run

T = TypeVar("T")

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
            self.group = dist.new_group(backend="gloo", timeout=timeout)

    def any(self, *flags: bool) -> list[bool]:
        return [count > 0 for count in self.sum(*flags)]

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(list(map(float, values)), dtype=torch.float64)
        if self._run.world_size > 1:
            dist.all_reduce(totals, group=self.group)
        return list(totals.tolist())

    def from_rank(self, rank: int, value: T) -> T:
        box = [value]
        if self._run.world_size > 1:
            dist.broadcast_object_list(box, src=rank, group=self.group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self._run.world_size
        if self._run.world_size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def send_to_main(self, sender: int, value: T) -> T:
        """On rank 0, the sender's value. Only those two ranks take part."""
        box = [value]
        if sender and self.rank == sender:
            dist.send_object_list(box, 0, group=self.group)
        elif sender and self.is_main:
            dist.recv_object_list(box, sender, group=self.group)
        return box[0]

    def copy_weights_from_main(self, model: "torch.nn.Module") -> None:
        if self._run.world_size > 1:
            for tensor in model.state_dict().values():
                dist.broadcast(tensor, src=0)

    def require_equal_weights(self, model: "torch.nn.Module", part: int = 0) -> None:
        if self._run.world_size == 1:
            return
        digest = hashlib.sha256()
        for weights in (each for each in model.parameters() if each.requires_grad):
            digest.update(weights.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
        self._require_equal_digests(digest.hexdigest(), part)
