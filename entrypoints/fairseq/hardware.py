"""Fits fairseq's arguments to the processes and devices that this job has."""

from typing import Any

import torch
from fairseq.optim import adam

from ..shared.precision import half_precision
from ..shared.run import Run
from .flags import Flags
from .original_job import is_from_2018

_PRECISION_FLAGS = {"fp16", "bf16", "amp", "memory_efficient_fp16", "memory_efficient_bf16"}


class FusedAdam(torch.optim.AdamW):  # type: ignore[misc]
    """fairseq's Adam is AdamW, one tensor at a time. Its own fused version needs apex."""

    supports_flat_params = True

    def __init__(self, parameters: Any, **config: Any) -> None:
        super().__init__(parameters, fused=True, **config)


def fit_to_hardware(run: Run, flags: Flags) -> None:
    args = flags.args
    args.distributed_world_size = run.world_size
    args.distributed_rank = run.rank
    args.device_id = run.local_rank
    args.tpu = False  # fairseq's parser takes bf16 to mean a TPU.
    has_gpu = torch.cuda.is_available()
    if args.cpu and has_gpu and is_from_2018(run.options.passed_on):
        run.say_not_needed(["cpu"], "in 2018 it did not apply to training")
        args.cpu = False
    args.cpu = args.cpu or not has_gpu
    if args.cpu:
        _fit_to_cpu(run, flags)
    else:
        _fit_to_gpu(flags)
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 or args.amp else "fp32"
    run.say(f"Training on {'CPU' if args.cpu else 'GPU'} in {precision}.")


def _fit_to_cpu(run: Run, flags: Flags) -> None:
    args = flags.args
    if args.fp16 or args.amp:
        run.say("Hyperparameters 'fp16' and 'amp' need a GPU, so they are off.")
        args.fp16 = args.memory_efficient_fp16 = args.amp = False
    if "distributed_backend" in flags.given and args.distributed_backend != "gloo":
        run.say("Hyperparameter 'distributed-backend' needs a GPU, so gloo is used.")


def _fit_to_gpu(flags: Flags) -> None:
    args = flags.args
    if not _PRECISION_FLAGS & flags.given:
        args.bf16 = half_precision(torch.cuda.get_device_capability(0)) == "bf16"
        args.fp16 = not args.bf16
    # Those two keep half-precision weights beside full-precision state, which torch's cannot.
    keeps_mixed_state = args.memory_efficient_fp16 or args.memory_efficient_bf16
    if args.optimizer == "adam" and not args.use_old_adam and not keeps_mixed_state:
        adam.Adam = FusedAdam
