"""The tensors of a checkpoint. They go by name, so another division of the model can resume.

Each rank writes its own shards with torch.distributed.checkpoint. A tensor that is not sharded is
written by one rank that has it. None is ever gathered.
"""

import fnmatch
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from ..training.checkpoints import Saves
from .optimizer import Optimizer
from .replica import Replica
from .task import Batch

_CURRENT, _BEST = "part", "best"
"""Each group has the files GROUP-N.safetensors and GROUP-N.pt, and maybe a folder GROUP-shards."""


class State:
    def __init__(self, replica: Replica, optimizer: Optimizer) -> None:
        self._replica, self._optimizer = replica, optimizer
        self._best: Batch = {}
        """This rank's part of the best weights, in the host's memory."""

    def keep_as_best(self) -> None:
        self._best = {name: each.to("cpu", copy=True) for name, each in self._weights().items()}

    def return_to_best(self) -> None:
        self._assign(self._best)

    def save(self, folder: Path) -> None:
        replica, current = self._replica, self._weights()
        for name, parameter in replica.parameters().items():
            for key, value in self._optimizer.inner.state.get(parameter, {}).items():
                if value is not None:
                    current[f"{name}/{key}"] = torch.as_tensor(value)
        groups = {_CURRENT: current, _BEST: self._best} if self._best else {_CURRENT: current}
        try:
            for group, tensors in groups.items():
                if shards := {n: each for n, each in tensors.items() if isinstance(each, DTensor)}:
                    place = folder / f"{group}-shards"
                    dcp.save(shards, checkpoint_id=place, process_group=replica.ranks.group)
        except dcp.CheckpointException as error:
            # All ranks get it. Those that it is about tell the store, which tells the others.
            if replica.run.rank in error.failures:
                raise error.failures[replica.run.rank][0] from None
            return
        if replica.run.rank in replica.holders:
            number = replica.holders.index(replica.run.rank)
            for group, tensors in groups.items():
                rest = {n: each for n, each in tensors.items() if not isinstance(each, DTensor)}
                _write(rest, folder / f"{group}-{number}")

    def load(self, saves: Saves, with_best: bool) -> None:
        if with_best:
            self._best = {name: each.cpu() for name, each in self._read(saves, _BEST).items()}
        stored = self._read(saves, _CURRENT)
        self._assign(stored)
        numbers = {name: number for number, name in enumerate(self._optimizer.names)}
        states: dict[int, Batch] = {}
        for key, tensor in stored.items():
            name, _, state_key = key.partition("/")
            if state_key and name in numbers:
                states.setdefault(numbers[name], {})[state_key] = tensor
        inner = self._optimizer.inner
        inner.load_state_dict(inner.state_dict() | {"state": states})

    def _weights(self) -> Batch:
        """Without the frozen ones, which the starting weights bring back."""
        return {
            name: each.detach()
            for name, each in self._replica.tensors().items()
            if each.requires_grad or not isinstance(each, torch.nn.Parameter)
        }

    def _assign(self, stored: Batch) -> None:
        for name, tensor in self._replica.tensors().items():
            if name in stored:
                tensor.detach().copy_(stored[name].to(tensor.device))

    def _read(self, saves: Saves, group: str) -> Batch:
        """What a group has for this rank's tensors, sharded as they are."""
        own, stored = self._replica.tensors(), {}
        files = fnmatch.filter(saves.files, f"{group}*.pt")
        files += fnmatch.filter(saves.files, f"{group}*.safetensors")
        folder = saves.fetch(files)
        for file in files:
            for key, tensor in _tensors_in(folder / file):
                if (like := own.get(key.partition("/")[0])) is not None:
                    stored[key] = _placed_like(like, tensor)
        if f"{group}-shards/.metadata" in saves.files:
            reader, shards = _FetchingReader(saves, f"{group}-shards"), {}
            for key, about in reader.read_metadata().state_dict_metadata.items():
                if (like := own.get(key.partition("/")[0])) is not None:
                    shards[key] = torch.empty_like(like.detach(), dtype=about.properties.dtype)
            # Each rank works out by itself what to read, which torch warns of.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                dcp.load(shards, storage_reader=reader, no_dist=True)
            stored |= shards
        return stored


class _FetchingReader(dcp.FileSystemReader):  # type: ignore[misc]
    """Has this host fetch the files that its ranks need, if they are only on another's disk."""

    def __init__(self, saves: Saves, folder: str) -> None:
        super().__init__(saves.fetch([f"{folder}/.metadata"]) / folder)
        self._saves, self._folder = saves, folder

    def read_data(self, plan: Any, planner: Any) -> Any:
        files = {self.storage_data[item.storage_index].relative_path for item in plan.items}
        self.path = self._saves.fetch(f"{self._folder}/{file}" for file in files) / self._folder
        return super().read_data(plan, planner)


def _write(tensors: Batch, stem: Path) -> None:
    """The weights get the very file that the finished model has, so a disk can hold it once."""
    # safetensors takes only contiguous tensors, and of those that share their memory only one.
    fit = {
        each.untyped_storage().data_ptr(): name
        for name, each in tensors.items()
        if "/" not in name and each.is_contiguous()
    }
    weights = {name: tensors[name] for name in fit.values()}
    save_file(weights, file := stem.with_suffix(".safetensors"), {"format": "pt"})
    file.chmod(0o644)
    torch.save(
        {n: each for n, each in tensors.items() if n not in weights}, stem.with_suffix(".pt")
    )


def _tensors_in(file: Path) -> Iterator[tuple[str, "torch.Tensor"]]:
    """Mapped, so that those which this rank does not need are never read."""
    if file.suffix == ".pt":
        yield from torch.load(file, "cpu", mmap=True, weights_only=True).items()
        return
    with safe_open(file, "pt") as stored:
        yield from ((name, stored.get_tensor(name)) for name in stored.offset_keys())


def _placed_like(like: "torch.Tensor", tensor: "torch.Tensor") -> "torch.Tensor":
    """A copy, which does not keep the mapped file on the disk."""
    if isinstance(like, DTensor) and tensor.shape == like.shape:
        mesh = like.device_mesh
        tensor = distribute_tensor(
            tensor.to(mesh.device_type), mesh, like.placements, src_data_rank=None
        )
    return tensor.clone()
