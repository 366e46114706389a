"""The device and the precision that a run trains in."""

import contextlib
import os
from typing import Any

import torch

from ..precision import half_precision
from ..run import Run
from .options import Arguments


class Hardware:
    def __init__(self, run: Run, args: Arguments) -> None:
        self._run = run
        self._is_precision_given = args.bf16 is not None or args.fp16 is not None
        self.has_gpu = torch.cuda.is_available() and not args.use_cpu
        self.device = torch.device("cuda", run.local_rank) if self.has_gpu else torch.device("cpu")
        bf16, fp16 = args.bf16, args.fp16
        if self.has_gpu and bf16 is None and fp16 is None:
            bf16 = half_precision(torch.cuda.get_device_capability(0)) == "bf16"
            fp16 = not bf16
        if not self.has_gpu and (fp16 or args.tf32):
            run.say("Hyperparameters 'fp16' and 'tf32' need a GPU, so they are off.")
            fp16 = False
        if self.has_gpu and args.tf32 is not None:
            torch.set_float32_matmul_precision("high" if args.tf32 else "highest")
        if args.full_determinism:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        self.precision = "bf16" if bf16 else "fp16" if fp16 else "fp32"
        run.say(f"Running on {'GPU' if self.has_gpu else 'CPU'} in {self.precision}.")

    def fit_to(self, config: Any) -> None:
        """In fp16, the loss of T5 and its kin overflows."""
        is_t5 = config.model_type.endswith("t5")
        if is_t5 and self.precision == "fp16" and not self._is_precision_given:
            self.precision = "fp32"
            self._run.say("T5 overflows in fp16, so it runs in fp32 instead.")

    def autocast(self) -> Any:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(
            self.device.type, torch.bfloat16 if self.precision == "bf16" else torch.float16
        )

    def move(self, batch: dict[str, "torch.Tensor"]) -> dict[str, "torch.Tensor"]:
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
