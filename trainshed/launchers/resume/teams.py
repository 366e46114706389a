"""The ranks of one fit, joined by whichever engine the script itself uses."""

import datetime
import functools
import pickle
from typing import Any, TypeVar

from ...checkpoints.team import Team
from .worker import HOST

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(hours=2)
"""The others wait this long for a rank that writes or checks a checkpoint."""


class Ranks(Team):
    """By itself, one process that fits alone."""

    def __init__(self, rank: int = 0) -> None:
        hosts = self.gather(HOST)
        super().__init__(rank, local_rank=hosts[:rank].count(HOST))
        self.size = len(hosts)

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))


class TorchRanks(Ranks):
    def __init__(self) -> None:
        import torch.distributed

        self._distributed = torch.distributed
        self._group = _own_group(torch.distributed.group.WORLD)
        super().__init__(torch.distributed.get_rank())

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self._group.size()
        self._distributed.all_gather_object(values, value, group=self._group)
        return values

    def from_rank(self, rank: int, value: T) -> T:
        box = [value]
        self._distributed.broadcast_object_list(box, rank, group=self._group)
        return box[0]


@functools.lru_cache(maxsize=1)
def _own_group(_world: object) -> Any:
    """On the CPU, so that a vote neither waits for the GPU nor mixes with the gradients."""
    import torch.distributed

    return torch.distributed.new_group(backend="gloo", timeout=_TIMEOUT)


class HorovodRanks(Ranks):
    def __init__(self, horovod: Any) -> None:
        self._horovod = horovod
        super().__init__(horovod.rank())

    def gather(self, value: T) -> list[T]:
        return list(self._horovod.allgather_object(value, name="trainshed_gather"))

    def from_rank(self, rank: int, value: T) -> T:
        received: T = self._horovod.broadcast_object(value, rank, name="trainshed_broadcast")
        return received


class MirroredRanks(Ranks):
    """The processes of a MultiWorkerMirroredStrategy, each of which may have several replicas."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._replicas = len(strategy.extended.worker_devices)
        numbers = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        super().__init__(int(strategy.experimental_local_results(numbers)[0]) // self._replicas)

    def gather(self, value: T) -> list[T]:
        import numpy
        import tensorflow

        # The strategy joins tensors end to end, so each begins with its length.
        data = pickle.dumps(value)
        data += bytes(-len(data) % 8)
        words = numpy.frombuffer(data, numpy.int64)
        framed = tensorflow.constant(numpy.concatenate([[len(words)], words]))
        rest = _traced_gather(self._strategy)(framed).numpy()
        values = []
        while len(rest):
            end = 1 + rest[0]
            values.append(pickle.loads(rest[1:end].tobytes()))
            rest = rest[end:]
        return values[:: self._replicas]


@functools.lru_cache(maxsize=1)
def _traced_gather(strategy: Any) -> Any:
    """Traced once, since the strategy's own `gather` would trace a function at every call."""
    import tensorflow

    def in_replica(words: Any) -> Any:
        on_device = tensorflow.identity(words)
        return tensorflow.distribute.get_replica_context().all_gather(on_device, axis=0)

    def gather(words: Any) -> Any:
        return strategy.experimental_local_results(strategy.run(in_replica, (words,)))[0]

    signature = [tensorflow.TensorSpec([None], tensorflow.int64)]
    return tensorflow.function(gather, input_signature=signature, autograph=False)
