"""Checks a ready data-bin, and lays it out in scratch space as fairseq expects it."""

import json
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import Dictionary
from fairseq.data.indexed_dataset import MMapIndexedDataset

from trainshed.contract.checksums import checksum
from trainshed.contract.errors import JobError

from ..shared.run import Run
from ..shared.text import read_lines
from .corpus import CODES, Corpus, dictionary_name, find_codes, find_file

_MMAP_MAGIC = b"MMIDIDX\0\0"
_LEGACY_MAGIC = b"TNTIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_IDS_AT_A_TIME = 2**22
_DICTIONARY_LINE = re.compile(r"(.+?)[ \t]+(\d+)( #fairseq:overwrite)?")


class _Index(NamedTuple):
    sizes: Any
    """Of each sentence, in tokens."""
    dtype: Any
    is_legacy: bool
    """That format stores each id plus one."""


def binary_path(corpus: Corpus, folder: Path, split: str, language: str) -> Path:
    return folder / f"{split}.{corpus.source}-{corpus.target}.{language}"


def stage(run: Run, corpus: Corpus, folders: list[Path], into: Path) -> None:
    # The ids in a data-bin mean something only with its own dictionaries.
    copy_dictionaries(corpus, [corpus.folder], into)
    if codes := find_codes(run, folders):
        copy_codes(codes, into)
    run.say_not_needed(("bpe-operations", "joined-dictionary"), "the data-bin has its vocabulary")
    sizes = [len(Dictionary.load(str(into / dictionary_name(code)))) for code in corpus.languages]
    for split, prefixes in corpus.splits.items():
        counts = [_check(prefix, size) for prefix, size in zip(prefixes, sizes, strict=True)]
        if counts[0] != counts[1]:
            raise JobError(
                f"{prefixes[0]}.idx has {counts[0]:,} sentences but {prefixes[1]}.idx has "
                f"{counts[1]:,}."
            )
        for prefix, language in zip(prefixes, corpus.languages, strict=True):
            _place_as_mmap(prefix, binary_path(corpus, into, split, language))
        for alignments in corpus.folder.glob(f"{split}.align.*.idx"):
            _place_as_mmap(alignments.with_suffix(""), into / alignments.stem)


def has_dictionaries(corpus: Corpus, folders: list[Path]) -> bool:
    return all(find_file(folders, dictionary_name(language)) for language in corpus.languages)


def copy_dictionaries(corpus: Corpus, folders: list[Path], into: Path) -> None:
    for name in map(dictionary_name, corpus.languages):
        path = find_file(folders, name)
        if path is None:
            raise JobError(f"{corpus.folder / name} is missing from channel 'training'.")
        (into / name).write_text(clean_dictionary(path), "utf-8")


def clean_dictionary(path: Path) -> str:
    entries, seen = [], set(Dictionary().symbols)
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        entry = _DICTIONARY_LINE.fullmatch(line.rstrip())
        if not entry:
            raise JobError(f"{path}, line {number}: expected a token and a count, not {line!r}.")
        if entry[1] in seen and not entry[3]:
            raise JobError(f"{path}, line {number}: the token {entry[1]!r} is already listed.")
        seen.add(entry[1])
        entries.append(f"{entry[1]} {entry[2]}{entry[3] or ''}\n")
    if not entries:
        raise JobError(f"{path} is empty.")
    return "".join(entries)


def copy_codes(path: Path, into: Path) -> None:
    lines: list[str] = []
    for number, line in enumerate(read_lines(path), 1):
        fields = [field for field in re.split("[ \t]+", line) if field]
        if len(fields) == 3 and fields[2].isdecimal():
            # fastBPE adds a count, and has no header for the version that it follows.
            lines = lines or ["#version: 0.2\n"]
            del fields[2]
        if len(fields) == 2:
            lines.append(" ".join(fields) + "\n")
        elif fields:
            raise JobError(f"{path}, line {number}: expected two symbols to merge, not {line!r}.")
    if not lines:
        raise JobError(f"{path} is empty.")
    (into / CODES).write_text("".join(lines), "utf-8")


def checksums(run: Run, folder: Path) -> dict[str, str]:
    """Of each file, by its name. Each host reads them once."""

    def write(into: Path) -> None:
        sums = {file.name: checksum(file) for file in sorted(folder.iterdir())}
        (into / "sums.json").write_text(json.dumps(sums))

    return dict(json.loads((run.once_per_host("checksums", write) / "sums.json").read_text()))


def _place_as_mmap(prefix: Path, destination: Path) -> None:
    """fairseq's reader of the legacy format cannot serve its trainer, so that one is converted."""
    index = _read_index(Path(f"{prefix}.idx"))
    if not index.is_legacy:
        for suffix in (".idx", ".bin"):
            Path(f"{destination}{suffix}").symlink_to(f"{prefix}{suffix}")
        return
    ids = np.memmap(f"{prefix}.bin", index.dtype, "r")
    with open(f"{destination}.bin", "wb") as file:
        for start in range(0, len(ids), _IDS_AT_A_TIME):
            file.write((ids[start : start + _IDS_AT_A_TIME] - 1).tobytes())
    with MMapIndexedDataset.Index.writer(f"{destination}.idx", index.dtype.type) as writer:
        writer.write(index.sizes.tolist())


def _check(prefix: Path, vocabulary_size: int) -> int:
    """The number of sentences. fairseq itself would fail on a bad file only when it got there."""
    index = _read_index(Path(f"{prefix}.idx"))
    data = Path(f"{prefix}.bin")
    if not data.is_file():
        raise JobError(f"{data} is missing from channel 'training'.")
    tokens = int(index.sizes.sum(dtype="i8"))
    if not tokens:
        raise JobError(f"{prefix}.idx holds no sentences.")
    expected, size = tokens * index.dtype.itemsize, data.stat().st_size
    if size != expected:
        raise JobError(f"{data} has {size:,} bytes, but its index describes {expected:,}.")
    largest = int(np.memmap(data, index.dtype, "r").max()) - index.is_legacy
    if largest >= vocabulary_size:
        raise JobError(
            f"{data} holds token {largest}, but its dictionary has only {vocabulary_size} entries. "
            "They are from different runs of fairseq-preprocess."
        )
    return len(index.sizes)


def _read_index(path: Path) -> _Index:
    try:
        with path.open("rb") as file:
            header = file.read(48)
        if header.startswith(_MMAP_MAGIC):
            code, count = struct.unpack_from("<BQ", header, 17)
            size_type, start, end = "<i4", 26, 26 + 12 * count
        elif header.startswith(_LEGACY_MAGIC):
            code, _, count, _ = struct.unpack_from("<QQQQ", header, 16)
            size_type, start, end = "<i8", 64 + 16 * count, 64 + 24 * count
        else:
            raise JobError(f"{path} is not a fairseq index in the mmap or the legacy format.")
        if path.stat().st_size != end:
            raise JobError(f"{path} is truncated or damaged.")
        sizes = np.fromfile(path, size_type, count, offset=start)
        return _Index(sizes, np.dtype(_DTYPES[code]), header.startswith(_LEGACY_MAGIC))
    except (struct.error, KeyError):
        raise JobError(f"{path} is truncated or damaged.") from None
