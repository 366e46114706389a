"""What training a torch model on one token costs, for the job's MFU."""

from typing import Any

import torch

_NOT_DENSE = ("is_encoder_decoder", "num_experts", "num_local_experts", "n_routed_experts")


def flops_per_token(module: Any) -> int:
    """Six for each weight of a matrix, or four if it is frozen. Attention's scores are left out.

    An embedding is only looked up, and another stage of a pipeline has its weights on `meta`.
    """
    layers = (each for each in module.modules() if not isinstance(each, torch.nn.Embedding))
    return sum(
        (6 if weight.requires_grad else 4) * weight.numel()
        for layer in layers
        for weight in layer.parameters(recurse=False)
        if weight.ndim in (2, 3) and not weight.is_meta
    )


def flops_per_token_of_transformer(model: Any) -> int:
    """For a model of transformers. Zero, unless each token passes through all of it."""
    config = model.config
    if any(getattr(config, name, None) for name in _NOT_DENSE):
        return 0
    flops = flops_per_token(model)
    if config.model_type == "albert":  # Its layers share their weights.
        repeats = config.num_hidden_layers // config.num_hidden_groups
        flops += (repeats - 1) * flops_per_token(model.base_model.encoder.albert_layer_groups)
    return flops
