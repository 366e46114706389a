"""The models for pretraining. transformers has one for v1 only, and none that scores images."""

from typing import Any

import torch
import transformers

from ..shared.hugging_face.task import Batch
from .family import V1, named


def pretraining_classes(version: str) -> tuple[Any, Any]:
    """The class to train, and the one to save.

    The first predicts only the masked tokens, which spares most of the vocabulary's large product.
    """
    if version == V1:
        return LayoutLMForPretraining, transformers.LayoutLMForMaskedLM
    with_heads = _with_heads(named(version, "PreTrainedModel"), named(version, "Model"))
    with_heads.__name__ = f"{version}ForPretraining"
    return with_heads, with_heads


class LayoutLMForPretraining(transformers.LayoutLMForMaskedLM):  # type: ignore[misc]
    def forward(self, is_masked: "torch.Tensor", **inputs: "torch.Tensor") -> Batch:
        return {"mlm": self.cls(self.layoutlm(**inputs).last_hidden_state[is_masked])}


def _with_heads(base_class: Any, body_class: Any) -> Any:
    class WithHeads(base_class):  # type: ignore[misc]
        """The body keeps its usual name, so transformers' own classes load it and skip the rest."""

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            width = config.hidden_size
            setattr(self, self.base_model_prefix, body_class(config))
            self.mlm_head = torch.nn.Sequential(
                torch.nn.Linear(width, width),
                torch.nn.GELU(),
                torch.nn.LayerNorm(width, config.layer_norm_eps),
            )
            self.tia_head = torch.nn.Linear(width, 1)
            self.tim_head = torch.nn.Linear(width, 1)
            self.post_init()

        def forward(self, is_masked: "torch.Tensor", **inputs: "torch.Tensor") -> Batch:
            # The image's patches follow the text.
            text = self.base_model(**inputs).last_hidden_state[:, : is_masked.shape[1]]
            vocabulary = self.base_model.get_input_embeddings().weight
            return {
                "mlm": self.mlm_head(text[is_masked]) @ vocabulary.T,
                "tia": self.tia_head(text)[..., 0],
                "tim": self.tim_head(text[:, 0])[..., 0],
            }

    return WithHeads
