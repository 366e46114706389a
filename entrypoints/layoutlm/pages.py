"""A split's windows and thumbnails, from disk, as batches."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..shared.hugging_face.rows import Rows, pad
from ..shared.hugging_face.task import Batch
from .family import Family
from .images import unpack_thumbnail
from .windows import TOKEN


class Pages:
    def __init__(self, folder: Path, family: Family, width_multiple: int) -> None:
        self.windows = Rows(folder / "windows", TOKEN)
        self.lengths = self.windows.lengths
        self.page_of_window = np.fromfile(folder / "pages", np.int32)
        self._thumbnails = Rows(folder / "thumbnails", np.uint8)
        self._family, self._width_multiple = family, width_multiple

    def tokens(self, examples: "np.ndarray") -> "np.ndarray":
        filler = np.zeros((), TOKEN)
        filler["id"] = self._family.tokenizer.pad_token_id
        rows = [self.windows[example] for example in examples]
        return pad(rows, filler, self._width_multiple, self._family.longest)

    def thumbnail(self, page: int) -> "np.ndarray":
        return unpack_thumbnail(self._thumbnails[page], self._family.image_side)

    def thumbnails(self, examples: "np.ndarray") -> list["np.ndarray"]:
        pages = self.page_of_window[examples] if len(self._thumbnails.lengths) else ()
        return [self.thumbnail(page) for page in pages]

    def inputs(
        self, examples: "np.ndarray", tokens: "np.ndarray", thumbnails: Sequence["np.ndarray"]
    ) -> Batch:
        inputs = text_inputs(tokens, self.lengths[examples])
        return inputs | (self._family.image_input(np.stack(thumbnails)) if thumbnails else {})


def text_inputs(tokens: "np.ndarray", lengths: "np.ndarray") -> Batch:
    arrays = {
        "input_ids": tokens["id"],
        "bbox": tokens["box"],
        "attention_mask": np.arange(tokens.shape[1]) < lengths[:, None],
    }
    return {name: torch.from_numpy(each.astype(np.int64)) for name, each in arrays.items()}
