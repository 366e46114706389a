"""All that runs in a step, as the one module that DDP or FSDP2 takes charge of."""

from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from ..shared.hugging_face.replica import Replica
from .adapter import adapter_off
from .base import DTYPES
from .scoring import Scorer


class Output(NamedTuple):
    log_probs: "torch.Tensor"
    """Of each learned token."""
    reference_log_probs: "torch.Tensor | None"
    router_loss: "torch.Tensor | None"


class Network(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, reference: Any, with_router_loss: bool) -> None:
        """DPO's `reference` is a second model, or `model` itself with its adapter off."""
        super().__init__()
        self.model, self.config = model, model.config
        self.scorer = Scorer(model, with_router_loss)
        self._reference_scorer = self.scorer if reference is model else None
        if reference is not None and reference is not model:
            self.frozen_copy = reference.requires_grad_(False)
            self._reference_scorer = Scorer(reference)
        trained = {name for name, each in model.named_parameters() if each.requires_grad}
        # The reference is held as the model is, so that at first their scores are equal.
        self._in_fp32 = {
            id(parameter)
            for each in self.children()
            for name, parameter in each.named_parameters()
            if name in trained
        }

    def forward(self, generation: dict[str, Any] | None = None, **batch: "torch.Tensor") -> Any:
        """Generating comes through here too, since that is when FSDP2 gathers the embeddings."""
        if generation:
            return self.scorer.generate(**generation)
        inputs = batch["ids"], batch["lengths"].tolist(), batch["places"]
        reference = None
        if self._reference_scorer:
            with torch.no_grad(), adapter_off(self.model):
                reference = self._reference_scorer.score(*inputs).log_probs
        scores = self.scorer.score(*inputs)
        return Output(scores.log_probs, reference, scores.router_loss)

    def train(self, mode: bool = True) -> Any:
        """Dropout would make DPO's rewards noise. Checkpointing needs the training mode itself."""
        super().train(mode)
        for module in self.modules() if self._reference_scorer else ():
            if not getattr(module, "gradient_checkpointing", False):
                module.training = False
        return self

    def gradient_checkpointing_enable(self, options: dict[str, Any]) -> None:
        self.model.activation_checkpointing_enable(options)

    def compile(self, **options: Any) -> None:
        """Only the parts that treat each token alone. Attention differs with every batch."""
        for name, module in self.named_modules():
            if name.endswith((".mlp", "norm")):
                module.compile(**options)

    def cast(self, part: Any, frozen_dtype: "torch.dtype") -> None:
        """Trained weights are held in fp32, since half precision would lose small updates."""
        for parameter in part.parameters():
            if parameter.is_floating_point() and not isinstance(parameter, DTensor):
                is_exact = id(parameter) in self._in_fp32
                parameter.data = parameter.data.to(torch.float32 if is_exact else frozen_dtype)


class NetworkReplica(Replica):
    copies_weights_at_start = False

    def _place(self) -> None:
        if not self.is_sharded:
            self.module.cast(self.module, DTYPES[self.hardware.precision])
        super()._place()

    def shard(self, block: Any, **options: Any) -> None:
        """The weights are still mapped from their files, so only this block is in memory."""
        dtype = DTYPES[self.hardware.precision]
        self.module.cast(block, dtype)
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        super().shard(block, mp_policy=policy, **options)
