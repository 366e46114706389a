"""Finds the files of each split, and streams their records. This imports no framework."""

from collections.abc import Iterator
from pathlib import Path

from trainshed.contract.errors import JobError

from ..shared.channels import list_names, unpack_if_packed, walk
from ..shared.run import Run
from ..shared.splits import SPLIT_WORDS, names_split
from ..shared.tables import SUFFIXES, read_rows, stem_of, suffix_of
from ..shared.text import MAX_LINE_LENGTH, read_lines
from .formats import KEYS, Plain, Record, recognise

_NOT_DATA = ("dataset_info", "dataset_infos", "dataset_dict", "state", "readme", "license")
"""What data sets keep beside their rows."""


def check_channels(run: Run) -> None:
    if len({"training", "train"} & run.channels.keys()) != 1:
        raise JobError(
            "The llm model needs its examples in one channel, named training or train; the job "
            f"has {', '.join(map(repr, run.channels)) or 'neither'}."
        )


def find_files(run: Run) -> dict[str, list[Path]]:
    """Those for "train" and, if there are any, for "validation"."""
    root, files = _open(run, "training" if "training" in run.channels else "train")
    train, validation = divide(root, files)
    if "validation" in run.channels:
        its_root, its_files = _open(run, "validation")
        named = by_split(its_root, its_files)
        validation = named["validation"] or named["test"] or its_files
    if unused := sorted({*files} - {*train, *validation}):
        names = list_names(unused, root)
        run.warn(f"By their names, these files are neither trained nor evaluated on: {names}.")
    return {"train": train, "validation": validation} if validation else {"train": train}


def data_files(root: Path) -> list[Path]:
    """The tables or, where there are none, the text files. A model's folder has neither."""
    files = [file for file in walk(root) if stem_of(file) not in _NOT_DATA]
    models = {file.parent for file in files if file.name == "tokenizer_config.json"}
    files = [file for file in files if file.parent not in models]
    tables = [file for file in files if suffix_of(file) in (*SUFFIXES, ".arrow")]
    return tables or [file for file in files if suffix_of(file) == ".txt"]


def divide(root: Path, files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Those to train on, and those to evaluate on."""
    named = by_split(root, files)
    held_out = {*named["validation"], *named["test"]}
    train = named["train"] or [file for file in files if file not in held_out]
    return (train, named["validation"] or named["test"]) if train else (files, [])


def by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """A file's own name counts before its folders'."""
    named: dict[str, list[Path]] = {split: [] for split in SPLIT_WORDS}
    for file in files:
        parts = reversed(file.relative_to(root).parts)
        splits = (split for part in parts for split in SPLIT_WORDS if names_split(part, split))
        if split := next(splits, None):
            named[split].append(file)
    return named


def read_records(files: list[Path], text_key: str | None) -> Iterator[tuple[str, Record]]:
    """Each with its file and line."""
    for file in files:
        if suffix_of(file) == ".txt":
            yield from _documents(file)
            continue
        for row in read_rows(file, (text_key,) if text_key else KEYS):
            yield row.place, recognise(row, text_key)


def has_preferences(path: Path) -> bool:
    """By the first row, if that can be read where the job is only planned."""
    try:
        root, files = (path, data_files(path)) if path.is_dir() else (path.parent, [path])
        _, record = next(read_records(divide(root, files)[0], None))
    except (JobError, StopIteration, ImportError):
        return False
    return len(record.answers) == 2


def _open(run: Run, channel: str) -> tuple[Path, list[Path]]:
    root = unpack_if_packed(run, channel, run.channels[channel])
    if files := data_files(root):
        return root, files
    others = list(walk(root))
    state = f"has only {list_names(others, root)}" if others else "is empty"
    raise JobError(
        f"Channel {channel!r} ({root}) {state}.\n"
        "Expected JSON Lines, JSON, CSV or Parquet files, or plain text in .txt files."
    )


def _documents(file: Path) -> Iterator[tuple[str, Record]]:
    """A text file is one document, unless it is too long to tokenise at once."""
    lines: list[str] = []
    length, first = 0, 1
    for number, line in enumerate(read_lines(file), 1):
        lines.append(line)
        length += len(line) + 1
        if length > MAX_LINE_LENGTH:
            yield f"{file}, line {first}", Plain("", ("\n".join(lines),))
            lines, length, first = [], 0, number + 1
    if lines:
        yield f"{file}, line {first}", Plain("", ("\n".join(lines),))
