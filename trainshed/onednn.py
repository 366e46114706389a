"""Runs a model's linear layers with oneDNN, on the CPUs where that is faster than torch's choice.

torch multiplies fp32 matrices with MKL, which is at its best only on Intel's processors. On AMD's
with AVX-512, oneDNN takes half the time, in the same precision.
"""

import os
from pathlib import Path
from typing import Any

import torch

_CPU_INFO = Path("/proc/cpuinfo")
_LEAST_ROWS, _LEAST_WEIGHTS = 16, 2**17
"""oneDNN lays the weights out anew for each call, so small products are left to torch."""
_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
"""oneDNN and torch each keep kernels for 1,024 shapes. Nearly every batch has a new shape, and
the kernels that stay behind split up the heap, until the process has twice the memory it needs."""


def speed_up_linear_layers(model: Any) -> None:
    """In place, and before the model first runs. The layers keep their weights and names."""
    if not _is_amd_with_avx512():
        return
    for name, size in _CACHE_SIZES.items():
        os.environ.setdefault(name, size)
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.numel() >= _LEAST_WEIGHTS:
            layer.__class__ = Linear


class Linear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, inputs: "torch.Tensor") -> "torch.Tensor":
        is_fp32 = inputs.dtype == self.weight.dtype == torch.float32
        has_rows = inputs.numel() >= _LEAST_ROWS * self.in_features
        if not (inputs.is_cpu and is_fp32 and has_rows) or torch.is_autocast_enabled("cpu"):
            return super().forward(inputs)
        # In more dimensions the product would be a view, which no model could change in place.
        rows = _Product.apply(inputs.flatten(0, -2), self.weight, self.bias)
        return rows.unflatten(0, inputs.shape[:-1])


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, inputs: "torch.Tensor", weight: "torch.Tensor", bias: Any) -> Any:
        # A frozen layer's inputs are not needed again, and under LoRA most layers are frozen.
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: "torch.Tensor") -> tuple[Any, Any, Any]:
        inputs, weight = context.saved_tensors
        to_inputs, to_weight, to_bias = context.needs_input_grad
        return (
            _linear(gradient, weight.T) if to_inputs else None,
            _linear(gradient.T, inputs.T) if to_weight else None,
            gradient.sum(0) if to_bias else None,
        )


def _is_amd_with_avx512() -> bool:
    words = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
    return "AuthenticAMD" in words and "avx512f" in words


def _linear(inputs: "torch.Tensor", weight: "torch.Tensor", bias: Any = None) -> "torch.Tensor":
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
