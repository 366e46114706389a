"""The optimizer and its schedule, as transformers' Trainer would make them."""

import math
from typing import Any

import torch
import transformers

from trainshed.contract.errors import JobError

from .options import Arguments
from .replica import Replica

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000


class Optimizer:
    def __init__(self, args: Arguments, replica: Replica, last_step: int) -> None:
        self._args = args
        self._replica = replica
        parameters = replica.parameters()
        # Biases and normalisation weights are the only ones with one dimension.
        self.names = sorted(parameters, key=lambda name: parameters[name].ndim < 2)
        matrices = [each for each in parameters.values() if each.ndim > 1]
        vectors = [each for each in parameters.values() if each.ndim < 2]
        groups = [
            {"params": matrices, "weight_decay": args.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        self.inner = _build(args, groups)
        self._share_of_peak = _schedule(args, self.inner, last_step)
        self._is_scaled = replica.hardware.precision == "fp16"
        self.loss_scale = _FIRST_LOSS_SCALE if self._is_scaled else 1.0

    def learning_rate(self, step: int) -> float:
        return float(self._args.learning_rate * self._share_of_peak(step - 1))

    def update(self, step: int) -> float:
        """Applies the gradients, and returns their norm. In fp16, an overflow skips the step."""
        norm = float(self._replica.gradient_norm()) / self.loss_scale
        if math.isfinite(norm):
            most = self._args.max_grad_norm or math.inf
            factor = min(1.0, most / (norm + 1e-6)) / self.loss_scale
            if factor != 1:
                parameters = self._replica.parameters().values()
                torch._foreach_mul_([p.grad for p in parameters if p.grad is not None], factor)
            for group in self.inner.param_groups:
                group["lr"] = self.learning_rate(step)
            self.inner.step()
            if self._is_scaled and step % _STEPS_TO_DOUBLE_SCALE == 0:
                self.loss_scale *= 2
        elif self._is_scaled and self.loss_scale > 1:
            self.loss_scale, norm = self.loss_scale / 2, 0.0
        self.inner.zero_grad()
        return norm


def optimizer_class(args: Arguments) -> Any:
    others = {
        "adafactor": transformers.Adafactor,
        "sgd": torch.optim.SGD,
        "adagrad": torch.optim.Adagrad,
        "rmsprop": torch.optim.RMSprop,
    }
    return torch.optim.AdamW if args.optim.startswith("adamw") else others[args.optim]


def _build(args: Arguments, groups: list[dict[str, Any]]) -> Any:
    kind, rate = optimizer_class(args), args.learning_rate
    if args.optim.startswith("adamw"):
        return kind(groups, rate, (args.adam_beta1, args.adam_beta2), args.adam_epsilon, fused=True)
    if args.optim == "adafactor":
        return kind(groups, rate, scale_parameter=False, relative_step=False)
    return kind(groups, rate)


def _schedule(args: Arguments, optimizer: Any, last_step: int) -> Any:
    """A function of the step alone, so that a checkpoint needs nothing of it."""
    warm_up = args.warmup_steps or args.warmup_ratio * (1 - 1e-12)
    warm_up = int(warm_up) if warm_up >= 1 else math.ceil(warm_up * last_step)
    try:
        schedule = transformers.get_scheduler(
            args.lr_scheduler_type, optimizer, warm_up, last_step, args.lr_scheduler_kwargs
        )
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise JobError(f"The {args.lr_scheduler_type} schedule cannot be made: {error}") from None
    return schedule.lr_lambdas[0]
