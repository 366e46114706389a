"""Tells from file names what the channels hold. Imports no framework."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from trainshed.contract.errors import JobError

from ..shared.channels import Search, list_names, visible_entries
from ..shared.run import Run
from ..shared.splits import SPLIT_WORDS
from .declaration import FairseqOptions
from .flag_checks import is_on

CODES = "bpecodes"
_CODES_NAMES = (CODES, "code", "codes", "bpe.codes")
_SPELLINGS = {"train": SPLIT_WORDS["train"], "valid": SPLIT_WORDS["validation"]}

MODEL_SEARCH = Search("model", lambda file: file.suffix == ".pt", "a fairseq checkpoint, *.pt")


@dataclass(frozen=True)
class Corpus:
    folder: Path
    source: str
    target: str
    is_binary: bool
    splits: Mapping[str, tuple[Path, Path]]
    """Each split's source and target: text files, or a data-bin's paths less .idx and .bin."""
    train: str
    scored: str | None
    """The split that BLEU is measured on."""

    @property
    def languages(self) -> tuple[str, str]:
        return self.source, self.target


def check_channels(run: Run) -> None:
    """All that can be checked without opening a file or an archive."""
    found = _training_search(run).locate(run)
    if found.is_dir():
        _describe(run, found)
    if "model" in run.channels:
        MODEL_SEARCH.locate(run)


def open_corpus(run: Run) -> Corpus:
    return _describe(run, _training_search(run).open(run))


def dictionary_name(language: str) -> str:
    return f"dict.{language}.txt"


def find_file(folders: Iterable[Path], *names: str) -> Path | None:
    for folder in folders:
        files = {entry.name.lower(): entry for entry in visible_entries(folder) if entry.is_file()}
        for name in names:
            if name.lower() in files:
                return files[name.lower()]
    return None


def find_codes(run: Run, folders: list[Path]) -> Path | None:
    if given := run.options.read(FairseqOptions).bpe_codes:
        return find_named("bpe-codes", given, folders)
    return find_file(folders, *_CODES_NAMES)


def find_named(option: str, text: str, folders: list[Path]) -> Path:
    """The path that an option gives: absolute, or inside one of the channels' folders."""
    for folder in folders:
        if (folder / text).exists():
            return folder / text
    places = "" if Path(text).is_absolute() else " in " + " or ".join(map(str, folders))
    raise JobError(f"Hyperparameter {option!r}: there is no {text}{places}.")


def _training_search(run: Run) -> Search:
    train = run.options.passed_on.get("train-subset", "train")
    start = re.compile(rf"({'|'.join(map(re.escape, _spellings(train)))})[._-]", re.IGNORECASE)
    return Search(
        "training",
        lambda file: bool(start.match(file.name)) and file.suffix != ".zip",
        f"a fairseq data-bin, parallel text such as {train}.de and {train}.en, "
        "or a tar archive of either",
    )


def _describe(run: Run, folder: Path) -> Corpus:
    flags = run.options.passed_on
    files = [entry for entry in visible_entries(folder) if not entry.is_dir()]
    is_binary = any(file.suffix in (".idx", ".bin") for file in files)
    source, target = _languages(run, folder, files, is_binary)
    train = flags.get("train-subset", "train")
    valid = flags.get("valid-subset", "valid").split(",")
    test = flags.get("gen-subset", "test")
    required = [train]
    if not is_on(flags, "disable-validation"):
        required += valid
    if "gen-subset" in flags:
        required.append(test)
    names = dict.fromkeys([train, *valid, test])
    if is_binary:  # fairseq adds train1, train2 and so on to train.
        numbered = (file.name.partition(".")[0] for file in files if file.suffix == ".idx")
        names |= {name: None for name in numbered if name.rstrip("0123456789") in (train, "valid")}
    splits = {}
    for name in names:
        find = _find_binary if is_binary else _find_text
        sides = [find(files, name, source, target, language) for language in (source, target)]
        if sides[0] and sides[1]:
            splits[name] = (sides[0], sides[1])
        elif name == test and name not in required and not sides[1]:
            if sides[0]:
                run.say(f"{sides[0]} has no translation beside it, so it is not scored.")
        elif name in required or any(sides):
            language = target if sides[0] else source
            middle, end = (f".{source}-{target}", ".idx") if is_binary else ("", "")
            raise JobError(
                f"{folder / name}{middle}.{language}{end} is missing from channel 'training'.\n"
                f"It has {list_names(files, folder, most=12)}."
            )
    scored = next((name for name in (test, valid[0]) if name in splits), None)
    return Corpus(folder, source, target, is_binary, splits, train, scored)


def _languages(run: Run, folder: Path, files: list[Path], is_binary: bool) -> tuple[str, str]:
    options = run.options.read(FairseqOptions)
    source, target = options.source_lang, options.target_lang
    if is_binary and not (source and target):
        matches = (re.fullmatch(r"[^.]+\.([^.-]+)-([^.-]+)\.[^.]+\.idx", f.name) for f in files)
        pairs = {(match[1], match[2]) for match in matches if match}
        if source or target:  # A data-bin serves both directions.
            pairs |= {(second, first) for first, second in pairs}
        fitting = [(s, t) for s, t in pairs if source in (None, s) and target in (None, t)]
        if len(fitting) == 1:
            return fitting[0]
    if not (source and target):
        raise JobError(
            "Hyperparameters 'source-lang' and 'target-lang' must say which way to translate.\n"
            f"Channel 'training' has {list_names(files, folder)}."
        )
    if source.lower() == target.lower():
        raise JobError(f"Hyperparameters 'source-lang' and 'target-lang' are both {source!r}.")
    return source, target


def _find_binary(
    files: list[Path], split: str, source: str, target: str, language: str
) -> Path | None:
    for pair in (f"{source}-{target}", f"{target}-{source}"):
        for file in files:
            if file.name == f"{split}.{pair}.{language}.idx":
                return file.with_suffix("")
    return None


def _find_text(
    files: list[Path], split: str, source: str, target: str, language: str
) -> Path | None:
    pair = f"{re.escape(source)}-{re.escape(target)}|{re.escape(target)}-{re.escape(source)}"
    for spelling in _spellings(split):
        pattern = rf"{re.escape(spelling)}[._-](({pair})[._-])?{re.escape(language)}(\.txt)?(\.gz)?"
        found = [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]
        if len(found) > 1:
            raise JobError(f"{found[0]} and {found[1].name} both claim to be {split}.{language}.")
        if found:
            return found[0]
    return None


def _spellings(split: str) -> tuple[str, ...]:
    return _SPELLINGS.get(split, (split,))
