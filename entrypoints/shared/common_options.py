"""Options and metrics that several models declare alike. This imports no framework."""

from dataclasses import dataclass

from trainshed.contract.values import duration, one_of
from trainshed.dispatch.declaration import option


@dataclass(frozen=True)
class CheckpointOptions:
    checkpoint_minutes: float = option(
        duration, 30, "The longest time between checkpoints. 0 is no limit."
    )


@dataclass(frozen=True)
class HorovodOptions(CheckpointOptions):
    precision: str | None = option(
        one_of("fp32", "bf16", "fp16"),
        None,
        "By default `bf16` on a GPU that has it, `fp16` on another, and `fp32` on a CPU.",
    )


HOROVOD_METRICS = ("grad_norm", "learning_rate", "samples_per_second", "input_wait_percent")
