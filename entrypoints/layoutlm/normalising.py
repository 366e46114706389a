"""The seq2seq task: from one text to another, judged by what the model generates."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.distributed.fsdp import register_fsdp_forward_method

from ..shared.hugging_face.pretrained import Pretrained
from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.rows import Rows, RowWriter, pad
from ..shared.hugging_face.task import IGNORED, Batch, Task, identity_of, mean_token_loss
from .options import LayoutOptions
from .pairs import Pair

SCORE_NAMES = ("acc",)
_CHUNK = 2048


def write_pairs(pairs: Iterator[Pair], tokenizer: Any, args: LayoutOptions, folder: Path) -> int:
    """Returns how many of them reach a limit of length."""
    cut, limits = 0, (args.max_seq_length, args.max_target_length)
    with contextlib.ExitStack() as stack:
        sources, targets, answers = (
            stack.enter_context(RowWriter(folder / name))
            for name in ("sources", "targets", "answers")
        )
        while chunk := list(itertools.islice(pairs, _CHUNK)):
            prompts, wanted = map(list, zip(*chunk, strict=True))
            source_ids = tokenizer(prompts, truncation=True, max_length=limits[0]).input_ids
            target_ids = tokenizer(
                text_target=wanted, truncation=True, max_length=limits[1]
            ).input_ids
            for source, target, answer in zip(source_ids, target_ids, wanted, strict=True):
                sources.add(np.array(source, np.int32))
                targets.add(np.array(target, np.int32))
                answers.add(np.frombuffer(answer.encode(), np.uint8))
                cut += len(source) == limits[0] or len(target) == limits[1]
    return cut


class PairTokens:
    def __init__(self, folder: Path) -> None:
        self.sources = Rows(folder / "sources", np.int32)
        self.targets = Rows(folder / "targets", np.int32)
        self.lengths = self.sources.lengths
        self._answers = Rows(folder / "answers", np.uint8)

    def is_answer(self, example: int, text: str) -> bool:
        """By the target as it was given, with whatever the tokenizer cannot spell."""
        answer: str = self._answers[example].tobytes().decode()
        return text.strip().casefold() == answer.strip().casefold()


class Normalising(Task):
    def __init__(
        self, args: LayoutOptions, pretrained: Pretrained, splits: Mapping[str, PairTokens]
    ):
        self._args, self._pretrained, self._splits = args, pretrained, splits
        self.model = pretrained.load(transformers.AutoModelForSeq2SeqLM)
        self._model_class = type(self.model)
        self._generation = _plain_generation(self.model.generation_config, args.max_target_length)
        self.model.generation_config = self._generation
        self.lengths = splits["train"].lengths if "train" in splits else np.zeros(0)
        self.identity = identity_of(self.model, "seq2seq")

    def collate(self, examples: "np.ndarray", seed: int) -> Batch:
        return self._batch(self._splits["train"], examples)

    def losses(self, model: Any, batch: Batch) -> Batch:
        logits = model(**batch, use_cache=False).logits
        return {"loss": mean_token_loss(logits, batch["labels"], self._args.label_smoothing_factor)}

    def evaluate(self, replica: Replica) -> dict[str, float]:
        pairs = self._splits["validation"]
        if replica.is_sharded and "generate" not in vars(self.model):
            register_fsdp_forward_method(self.model, "generate")

        def work(examples: "np.ndarray") -> list[tuple[float, bool]]:
            batch = replica.hardware.move(self._batch(pairs, examples))
            losses = self.losses(replica.forward, batch)["loss"].tolist()
            del batch["labels"]
            written = self.model.generate(**batch, synced_gpus=replica.is_sharded)
            texts = self._pretrained.tokenizer.batch_decode(
                written, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            return list(zip(losses, map(pairs.is_answer, examples, texts), strict=True))

        loss, accuracy = np.mean(replica.infer(pairs.lengths, work), axis=0).tolist()
        return {"loss": loss, "acc": accuracy, "n_examples": len(pairs.lengths)}

    def export(self, replica: Replica, folder: Path) -> None:
        self._pretrained.save(self._model_class, replica, folder)
        if replica.run.is_main:
            self._generation.save_pretrained(folder)

    def _batch(self, pairs: PairTokens, examples: "np.ndarray") -> Batch:
        args, padding = self._args, self._pretrained.tokenizer.pad_token_id
        sources, targets = ([rows[n] for n in examples] for rows in (pairs.sources, pairs.targets))
        ids = pad(sources, np.int64(padding), args.pad_to_multiple_of, args.max_seq_length)
        arrays = {
            "input_ids": ids,
            "attention_mask": np.arange(ids.shape[1]) < pairs.lengths[examples, None],
            "labels": pad(
                targets, np.int64(IGNORED), args.pad_to_multiple_of, args.max_target_length
            ),
        }
        return {name: torch.from_numpy(each).long() for name, each in arrays.items()}


def _plain_generation(inherited: Any, longest: int) -> Any:
    """Greedy, without what an earlier task may have left, such as a summary's least length."""
    names = ("bos", "eos", "pad", "decoder_start", "forced_bos")
    tokens = {f"{name}_token_id": getattr(inherited, f"{name}_token_id", None) for name in names}
    return transformers.GenerationConfig(max_new_tokens=longest, **tokens)
