"""mp_parameters: how the job asks for the model to be divided."""

import json
from dataclasses import dataclass, fields

from trainshed.contract.errors import JobError, suggest
from trainshed.contract.values import boolean, one_of, whole_number

from ..shared.hugging_face.options import Arguments

_PARSERS = {
    "partitions": whole_number(1),
    "microbatches": whole_number(1),
    "pipeline": one_of("interleaved", "simple"),
    "placement_strategy": one_of("cluster", "spread"),
    "optimize": one_of("memory", "speed"),
    "ddp": boolean,
}


@dataclass(frozen=True)
class Parallelism:
    partitions: int = 1
    microbatches: int = 1
    pipeline: str = "interleaved"
    placement_strategy: str = "cluster"
    optimize: str = "memory"
    ddp: bool = True


def parse_parallelism(text: str) -> Parallelism:
    """From JSON, or from the a=1,b=2 that sagemaker-training makes of that."""
    try:
        given = dict(
            json.loads(text) if "{" in text else (p.split("=") for p in text.split(",") if p)
        )
    except (ValueError, TypeError):
        raise ValueError('an object such as {"partitions": 2}') from None
    values = {}
    for key, value in given.items():
        name = key.strip().replace("pipeline_parallel_degree", "partitions")
        if name not in _PARSERS:
            known = ", ".join(field.name for field in fields(Parallelism))
            raise _refusal(
                f"{key!r} is not offered.{suggest(name, _PARSERS)}\n"
                f"The keys are {known}. To shard the weights instead, use the hyperparameter fsdp."
            )
        try:
            values[name] = _PARSERS[name](str(value))
        except ValueError as expected:
            raise _refusal(f"{key}: expected {expected}, but got {value!r}.") from None
    return Parallelism(**values)  # type: ignore[arg-type]


def check_parallelism(asked: Parallelism, args: Arguments, world_size: int) -> None:
    batch = args.per_device_train_batch_size
    if world_size % asked.partitions:
        raise _refusal(
            f"{asked.partitions} partitions do not divide the job's {world_size} "
            "processes. Set trainshed_processes_per_host."
        )
    if batch % asked.microbatches:
        raise _refusal(
            f"{asked.microbatches} microbatches do not divide "
            f"per_device_train_batch_size, which is {batch}."
        )
    if not asked.ddp and world_size > asked.partitions:
        raise _refusal(
            f"ddp is false, but {world_size} processes make "
            f"{world_size // asked.partitions} replicas of {asked.partitions} partitions."
        )
    if asked.partitions > 1 and (args.fsdp or args.torch_compile):
        other = "fsdp" if args.fsdp else "torch-compile"
        raise _refusal(f"partitions cannot be combined with {other}.")


def _refusal(problem: str) -> JobError:
    return JobError(f"mp_parameters: {problem}", hyperparameter="mp_parameters")
