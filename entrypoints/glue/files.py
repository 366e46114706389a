"""Finds the files of each split. This imports no framework."""

import re
from pathlib import Path

from trainshed.contract.errors import JobError

from ..shared.channels import MAX_DEPTH, Search, list_names, visible_entries, walk
from ..shared.hub import download
from ..shared.hugging_face.sources import hub_access
from ..shared.run import Run
from ..shared.splits import SPLIT_WORDS
from ..shared.tables import SUFFIXES, stem_of, suffix_of
from .options import GlueOptions
from .tasks import task_name

SPLITS = tuple(SPLIT_WORDS)
MISMATCHED = "_mm"
Files = dict[str, list[Path]]
"""By split. MNLI's mismatched ones have a suffix."""

_WORDS = {word: split for split, words in SPLIT_WORDS.items() for word in words}
_NAME = re.compile(
    rf"(?:.*[-_. ])?({'|'.join(_WORDS)})(?:[-_](?:mis)?matched)?(?:[-_. ]?\d+(?:-of-\d+)?)?"
)
_TABLES = "CSV, TSV, JSON Lines or Parquet"


def find_files(run: Run, args: GlueOptions) -> Files:
    files: Files = {}
    named = {split: name for split in SPLITS if (name := getattr(args, f"{split}_file"))}
    if "training" in run.channels and not named:
        files = _training_files(run, args)
    for split in SPLITS:
        if split in named:
            found = [_named_file(run, split, named[split])]
        elif split in run.channels:
            found = _channel_files(run, split)
        else:
            continue
        files.pop(split + MISMATCHED, None)
        files |= _matched_and_not(split, found)
    return files


def fetch_files(run: Run, args: GlueOptions) -> Files:
    folder = args.dataset_config_name or args.task_name
    if not folder and "dataset-name" not in run.options.spelling:
        raise JobError(
            "There is no data. Add a channel named training or train, or set task_name to fetch a "
            "GLUE task from the Hub."
        )
    advice = "put train.tsv and dev.tsv in a channel named training"
    patterns = [f"{folder or 'data'}/*.parquet"]
    root = download(
        run, args.dataset_name, patterns, advice, repo_type="dataset", **hub_access(args)
    )
    if not (root / (folder or "data")).is_dir():
        raise JobError(f"{args.dataset_name} has no files like {patterns[0]}.")
    return _by_name(run, root / (folder or "data"))


def _split_of(file: Path) -> str | None:
    match = _NAME.fullmatch(stem_of(file))
    return _WORDS[match[1]] if match and suffix_of(file) in SUFFIXES else None


def _is_this_tasks(args: GlueOptions, file: Path) -> bool:
    """The channel may hold all of GLUE, with a folder for each task."""
    try:
        is_another_tasks = bool(args.task_name) and task_name(file.parent.name) != args.task_name
    except ValueError:
        is_another_tasks = False
    return _split_of(file) is not None and not is_another_tasks


def _training_files(run: Run, args: GlueOptions) -> Files:
    """Where no name gives a split, one table or its numbered parts are the training data."""

    def is_unnamed(file: Path) -> bool:
        return (
            _is_table(file) and not _split_of(file) and not file.with_name("config.json").exists()
        )

    expected = f"train.tsv and dev.tsv, tables named like them, or one table: {_TABLES}"
    try:
        search = Search("training", lambda file: _is_this_tasks(args, file), expected)
        return _by_name(run, search.open(run))
    except JobError as refusal:
        try:
            folder = Search("training", is_unnamed, expected).open(run)
        except JobError:
            raise refusal from None
        tables = [each for each in visible_entries(folder) if each.is_file() and is_unnamed(each)]
        tables = [each for each in tables if suffix_of(each) != ".txt"] or tables
        # Beside files of a split, such as another task's, a stray table is not the data.
        has_named = any(map(_split_of, walk(run.channels["training"], MAX_DEPTH)))
        if has_named or len({re.sub(r"\d+", "", stem_of(each)) for each in tables}) > 1:
            raise
    run.say(f"The training data is {list_names(tables, folder)}.")
    return _matched_and_not("train", tables)


def _is_table(file: Path) -> bool:
    return suffix_of(file) in (*SUFFIXES, ".txt") and not stem_of(file).startswith("readme")


def _by_name(run: Run, folder: Path) -> Files:
    entries = [entry for entry in visible_entries(folder) if entry.is_file()]
    if unused := [entry for entry in entries if not _split_of(entry)]:
        run.say(f"Not read, since their names give no split: {list_names(unused, folder)}.")
    files: Files = {}
    for split in SPLITS:
        files |= _matched_and_not(split, [each for each in entries if _split_of(each) == split])
    return files


def _channel_files(run: Run, channel: str) -> list[Path]:
    folder = Search(channel, _is_table, f"tables: {_TABLES}").open(run)
    tables = [entry for entry in visible_entries(folder) if entry.is_file() and _is_table(entry)]
    # People point all three channels at one folder.
    own = [table for table in tables if _split_of(table) == channel]
    chosen = (
        own if own and any(_split_of(table) not in (channel, None) for table in tables) else tables
    )
    if unused := [entry for entry in visible_entries(folder) if entry not in chosen]:
        run.say(f"Not read from channel {channel!r}: {list_names(unused, folder)}.")
    return chosen


def _named_file(run: Run, split: str, name: str) -> Path:
    folders = [run.channels[each] for each in (split, "training", *SPLITS) if each in run.channels]
    for path in (Path(name), *(folder / name for folder in folders)):
        if path.is_file():
            return path
    raise JobError(f"Hyperparameter '{split}_file': there is no {name}, also not in a channel.")


def _matched_and_not(split: str, files: list[Path]) -> Files:
    stems = [stem_of(file) for file in files]
    if twins := [file for file in files if stems.count(stem_of(file)) > 1]:
        raise JobError(
            f"{twins[0]} and {twins[1].name} look like one table in two formats. Remove one."
        )
    others = [file for file in files if "mismatched" in stem_of(file) and split != "train"]
    groups = {split: [file for file in files if file not in others], split + MISMATCHED: others}
    return {name: group for name, group in groups.items() if group}
