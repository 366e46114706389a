"""The log-probabilities of a batch's learned tokens, without the logits of the whole batch."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from .attention import EACH_EXAMPLE, can_keep_examples_apart
from .memory import LOGITS_AT_ONCE


class Scores(NamedTuple):
    log_probs: "torch.Tensor"
    router_loss: "torch.Tensor | None"
    """What keeps a mixture's experts evenly used."""


class Scorer:
    def __init__(self, model: Any, with_router_loss: bool = False) -> None:
        self.model = model
        self._config = model.config.get_text_config()
        self._options = {"use_cache": False}
        if with_router_loss and hasattr(self._config, "output_router_logits"):
            self._options["output_router_logits"] = True
        self.needs_padding = not can_keep_examples_apart(model)
        if not self.needs_padding:
            model.set_attn_implementation(EACH_EXAMPLE)
        self._is_head_separable: bool | None = None

    def score(self, ids: "torch.Tensor", lengths: list[int], places: "torch.Tensor") -> Scores:
        """`ids` are the examples end to end. The token after each of the `places` is scored."""
        if self._is_head_separable is None:
            self._is_head_separable = self._try_head(ids)
        inputs, rows = self._inputs(ids, lengths, places)
        targets = ids[places + 1]
        if self._is_head_separable:
            output, hidden, _ = self._run_without_head(inputs)
            log_probs = self._in_chunks(hidden.flatten(0, 1).index_select(0, rows), targets)
        else:
            output = self.model(**inputs)
            log_probs = _log_probs(output.logits.flatten(0, 1)[rows], targets)
        router_loss = getattr(output, "aux_loss", None)
        return Scores(log_probs, router_loss if torch.is_tensor(router_loss) else None)

    def generate(self, **arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if not self.needs_padding:
                self.model.set_attn_implementation("sdpa")
                stack.callback(self.model.set_attn_implementation, EACH_EXAMPLE)
            return self.model.generate(**arguments)

    def _inputs(
        self, ids: "torch.Tensor", lengths: list[int], places: "torch.Tensor"
    ) -> tuple[dict[str, Any], "torch.Tensor"]:
        """The model's arguments, and where the `places` are in its flattened output."""
        if self.needs_padding:
            mask = pad_sequence(torch.ones_like(ids).split(lengths), batch_first=True)
            padded = pad_sequence(ids.split(lengths), batch_first=True)
            inputs = {"input_ids": padded, "attention_mask": mask}
            return inputs | self._options, mask.flatten().nonzero()[places, 0]
        positions = torch.cat([torch.arange(length) for length in lengths]).to(ids.device)
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        return inputs | {"example_lengths": lengths} | self._options, places

    def _run_without_head(self, inputs: dict[str, Any]) -> tuple[Any, Any, Any]:
        """The model's output, all that reaches its head, and the head's result for one token."""
        seen = {}

        def keep_input(_: Any, arguments: tuple[Any, ...]) -> Any:
            seen["hidden"] = arguments[0]
            return arguments[0][:, :1].detach()

        head = self.model.get_output_embeddings()
        with (
            head.register_forward_pre_hook(keep_input),
            head.register_forward_hook(lambda _, __, result: seen.update(result=result.clone())),
        ):
            output = self.model(**inputs)
        return output, seen.get("hidden"), seen.get("result")

    def _try_head(self, ids: "torch.Tensor") -> bool:
        """Whether `_finish` is all that this model does to the head's result."""
        if self.model.get_output_embeddings() is None:
            return False
        inputs, _ = self._inputs(ids[:2], [2], ids.new_zeros(1))
        with torch.no_grad(), torch.random.fork_rng([ids.device] if ids.is_cuda else []):
            output, hidden, result = self._run_without_head(inputs)
        if hidden is None or hidden.shape[:-1] != (1, 2) or result.shape != output.logits.shape:
            return False
        return bool(torch.allclose(self._finish(result).float(), output.logits.float()))

    def _in_chunks(self, hidden: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        """A chunk's logits are computed again for its gradient. The last is used at once."""
        size = max(1, LOGITS_AT_ONCE // self._config.vocab_size)
        chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
        *others, largest = reversed(chunks)
        parts = [checkpoint(self._chunk, *chunk, use_reentrant=False) for chunk in others]
        return torch.cat([self._chunk(*largest), *reversed(parts)])

    def _chunk(self, hidden: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        return _log_probs(self._finish(self.model.get_output_embeddings()(hidden)), targets)

    def _finish(self, logits: "torch.Tensor") -> "torch.Tensor":
        """Cohere multiplies its logits, Granite divides them, and Gemma caps them."""
        if factor := getattr(self._config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits


def _log_probs(logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
