"""A split's tokens, kept on disk so that its size is not limited by memory."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..shared.hugging_face.rows import Rows, RowWriter
from ..shared.hugging_face.task import Batch
from .examples import Example
from .labels import Labels

_CHUNK = 2048
_COLUMNS = {"ids": np.int32, "types": np.int8, "lengths": np.int32, "labels": np.float64}


def encode(tokenizer: Any, examples: list[list[str]], longest: int) -> Any:
    """Each example has one text, or each has two."""
    columns = [list(column) for column in zip(*examples, strict=True)]
    return tokenizer(*columns, truncation=True, max_length=longest, return_token_type_ids=True)


def write_tokens(
    examples: Iterator[Example], labels: Labels, tokenizer: Any, longest: int, folder: Path
) -> None:
    cut = 0
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _COLUMNS}
        lists = stack.enter_context(RowWriter(folder / "classes")) if labels.is_multiple else None
        while chunk := list(itertools.islice(examples, _CHUNK)):
            encoded = encode(tokenizer, [each.texts for each in chunk], longest)
            lengths = list(map(len, encoded["input_ids"]))
            cut += lengths.count(longest)
            columns = {
                "ids": itertools.chain(*encoded["input_ids"]),
                "types": itertools.chain(*encoded["token_type_ids"]),
                "lengths": lengths,
                "labels": [
                    0 if lists or each.label is None else labels.value(each) for each in chunk
                ],
            }
            if lists:
                for each in chunk:
                    lists.add(
                        np.array([] if each.label is None else labels.classes(each), np.int32)
                    )
            for name, values in columns.items():
                files[name].write(np.fromiter(values, _COLUMNS[name]).tobytes())
    (folder / "counts.json").write_text(json.dumps({"cut": cut}))


class Tokens:
    def __init__(self, folder: Path, labels: Labels, tokenizer: Any, least_width: int) -> None:
        self.lengths = np.fromfile(folder / "lengths", _COLUMNS["lengths"])
        self._values = np.fromfile(folder / "labels", _COLUMNS["labels"])
        self._lists = Rows(folder / "classes", np.int32) if labels.is_multiple else None
        self._class_count = len(labels.names)
        self.cut: int = json.loads((folder / "counts.json").read_text())["cut"]
        self._starts = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])
        self._folder = folder
        self._padding = {"input_ids": ("ids", tokenizer.pad_token_id)}
        if "token_type_ids" in tokenizer.model_input_names:
            self._padding["token_type_ids"] = ("types", tokenizer.pad_token_type_id)
        self._pads_left = tokenizer.padding_side == "left"
        self._least_width = least_width
        self._columns: dict[str, np.ndarray] = {}

    def labels(self, examples: "np.ndarray") -> "np.ndarray":
        """A number for each example or, where it may have several classes, a 0 or 1 for each."""
        if self._lists is None:
            return self._values[examples]
        flags = np.zeros((len(examples), self._class_count), np.float32)
        for row, example in enumerate(examples):
            flags[row, self._lists[example]] = 1
        return flags

    def batch(self, examples: "np.ndarray") -> Batch:
        lengths = self.lengths[examples]
        mask = np.arange(max(self._least_width, lengths.max(), 1)) < lengths[:, None]
        mask = mask[:, ::-1].copy() if self._pads_left else mask
        batch = {"attention_mask": mask.astype(np.int64)}
        for name, (file, padding) in self._padding.items():
            if file not in self._columns:
                self._columns[file] = np.memmap(self._folder / file, _COLUMNS[file], "r")
            rows = [self._columns[file][self._starts[i] : self._starts[i + 1]] for i in examples]
            batch[name] = np.full(mask.shape, padding, np.int64)
            batch[name][mask] = np.concatenate(rows)
        return {name: torch.from_numpy(values) for name, values in batch.items()}
