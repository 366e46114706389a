"""Opens the channels, and checks every line that can be checked without a model."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from trainshed.contract.errors import JobError

from ..shared.channels import list_names, walk
from ..shared.run import Run
from ..shared.tables import SUFFIXES, suffix_of
from .dates import make_dates
from .folders import Folder, open_channel, responses_in
from .manifests import Classes, Entry, read_entries
from .options import LayoutOptions
from .pairs import Pair, read_pairs, saved_data_set

_MANIFEST_SUFFIXES = (".manifest", ".jsonl", ".ndjson", ".json")


def limits(args: LayoutOptions) -> dict[str, int | None]:
    """The splits that are used, each with its most examples."""
    train = {"train": args.max_train_samples} if args.do_train else {}
    return train | ({"validation": args.max_eval_samples} if args.do_eval else {})


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Puts the manifest's line, if there is one, before what is wrong with a file of it."""
    try:
        yield
    except JobError as error:
        raise JobError(f"{place}: {error}" if place else str(error)) from None


class Documents:
    """The input of ner and mlm."""

    def __init__(self, run: Run, args: LayoutOptions) -> None:
        self._attribute = args.annotation_attr
        self.responses = Folder("textract", open_channel(run, "textract"), args.textract_prefix)
        self.classes = Classes(args.num_labels) if args.task_name == "ner" else None
        self._manifests = {
            split: _files(run, split, _MANIFEST_SUFFIXES)
            for split in limits(args)
            if split in run.channels
        }
        for split in limits(args):
            count = 0
            for entry in self.entries(split):
                count += 1
                with blaming(entry.place):
                    self.responses.resolve(entry.textract_ref)
            if not count and split in self._manifests:
                raise JobError(f"{self._manifests[split][0]} has no lines.")
            if not count:
                raise JobError(f"Channel 'textract' ({self.responses.root}) has no JSON files.")
            if split not in self._manifests:
                also = ", those of the validation data too" if args.do_eval else ""
                run.say(f"There is no manifest, so training takes all {count:,} responses{also}.")

    def entries(self, split: str) -> Iterator[Entry]:
        if split in self._manifests:
            return read_entries(self._manifests[split], self._attribute, self.classes)
        root = self.responses.root
        return (Entry("", str(path.relative_to(root))) for path in responses_in(root))


class Texts:
    """The input of seq2seq."""

    def __init__(self, run: Run, args: LayoutOptions) -> None:
        self._args = args
        self._files: dict[str, list[Path]] = {}
        for split in limits(args):
            if split not in run.channels:
                run.say(f"There is no channel {split!r}, so generated dates take its place.")
                continue
            saved = saved_data_set(open_channel(run, split), split)
            self._files[split] = saved or _files(run, split, (*SUFFIXES, ".manifest", ".txt"))
            if next(self.pairs(split), None) is None:
                raise JobError(f"{self._files[split][0]} has no pairs of texts.")

    def pairs(self, split: str) -> Iterator[Pair]:
        if split in self._files:
            pairs = read_pairs(self._files[split], self._args.annotation_attr)
        else:
            pairs = iter(make_dates(self._args.seed)[split])
        return itertools.islice(pairs, limits(self._args)[split])


def _files(run: Run, channel: str, suffixes: tuple[str, ...]) -> list[Path]:
    root = open_channel(run, channel)
    everything = list(walk(root))
    wanted = [file for file in everything if suffix_of(file) in suffixes]
    others = [file for file in everything if suffix_of(file) not in suffixes]
    if not wanted:
        raise JobError(
            f"Channel {channel!r} ({root}) has only {list_names(others, root) or 'empty folders'}."
            f"\nExpected files whose names end in {', '.join(suffixes)}."
        )
    if others:
        run.say(f"In channel {channel!r}, these are not read: {list_names(others, root)}.")
    return wanted
