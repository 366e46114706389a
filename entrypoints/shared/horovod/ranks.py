"""Sets TensorFlow and Horovod up, and carries whatever is not a gradient."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any, TypeVar

import tensorflow as tf

from ..agreement import Agreement
from ..precision import half_precision
from ..run import Run

T = TypeVar("T")

_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class Ranks(Agreement):
    def __init__(self, run: Run, precision: str | None) -> None:
        super().__init__(run)
        gpus = tf.config.list_physical_devices("GPU")
        self.has_gpu = bool(gpus)
        run.check_gpus(len(gpus), is_cuda_build=tf.test.is_built_with_cuda())
        if gpus:
            run.check_own_gpu(len(gpus))
            gpu = gpus[run.local_rank]
            tf.config.set_visible_devices(gpu, "GPU")
            tf.config.experimental.set_memory_growth(gpu, True)
            details = tf.config.experimental.get_device_details(gpu)
            precision = precision or half_precision(details["compute_capability"])
        else:
            threads = int(os.environ["OMP_NUM_THREADS"].partition(",")[0])
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(threads)
            # Horovod's thread asks the other ranks for work all the time, and spins until they
            # answer. Here that takes the cores that training needs.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "8")
            os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        self.dtype = tf.as_dtype(_TYPES[precision or "fp32"])
        run.say(f"Running on {'GPU' if gpus else 'CPU'} in {precision or 'fp32'}.")
        self._horovod: Any = None
        if run.world_size > 1:
            import horovod.tensorflow

            self._horovod = horovod.tensorflow
            self._horovod.init()

    def sum(self, tensor: Any) -> Any:
        return self._horovod.allreduce(tensor, op=self._horovod.Sum) if self._horovod else tensor

    def gather(self, value: T) -> list[T]:
        return list(self._horovod.allgather_object(value)) if self._horovod else [value]

    def from_rank(self, rank: int, value: T) -> T:
        shared: T = self._horovod.broadcast_object(value, rank) if self._horovod else value
        return shared

    def copy_from_main(self, variables: Iterable[Any]) -> None:
        if self._horovod:
            self._horovod.broadcast_variables(list(variables), 0)

    def require_equal_weights(self, variables: Iterable[Any]) -> None:
        if self._horovod:
            digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in variables))
            self._require_equal_digests(digest.hexdigest())

    def leave(self) -> None:
        """Together, since Horovod brings down a rank that is still writing when another exits."""
        if self._horovod:
            self.wait_for_all()
            self._horovod.shutdown()
