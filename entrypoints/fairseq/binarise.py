"""Makes a data-bin from plain text. Nothing here is random, so all hosts get the same one."""

import contextlib
import functools
import io
import itertools
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from fairseq.data import Dictionary, encoders, indexed_dataset
from omegaconf import OmegaConf
from subword_nmt import apply_bpe, learn_bpe

from trainshed.contract.errors import JobError

from ..shared.run import Run
from .corpus import CODES, Corpus, dictionary_name, find_codes
from .data_bin import binary_path, copy_codes, copy_dictionaries, has_dictionaries
from .declaration import FairseqOptions
from .parallel_text import ParallelText

REFERENCES = "references.txt"
_PAIRS_AT_A_TIME = 20_000
_CACHED_WORDS = 1_000_000

Segmenter = Callable[[str], Iterable[str]]


def tokenizer_config(options: FairseqOptions, source: str, target: str) -> dict[str, Any]:
    """fairseq's configuration for a tokenizer that encodes `source` and decodes `target`."""
    if options.tokenizer == "space":
        return {"_name": "space"}
    return {
        "_name": "moses",
        "source_lang": source.lower(),
        "target_lang": target.lower(),
        "moses_no_dash_splits": options.moses_no_dash_splits,
        "moses_no_escape": options.moses_no_escape,
    }


def build_tokenizer(options: FairseqOptions, source: str, target: str) -> Any:
    return encoders.build_tokenizer(OmegaConf.create(tokenizer_config(options, source, target)))


def binarise(run: Run, corpus: Corpus, folders: list[Path], joined: bool, into: Path) -> None:
    """Codes and dictionaries that lie in `folders` are used, and not made anew."""
    options = run.options.read(FairseqOptions)
    texts = {split: ParallelText(*paths) for split, paths in corpus.splits.items()}
    _tokenizers[:] = [build_tokenizer(options, code, code) for code in corpus.languages]
    words = _tokenise(run, corpus, texts, into)
    given_dictionaries = has_dictionaries(corpus, folders)
    if codes := find_codes(run, folders):
        copy_codes(codes, into)
    elif not given_dictionaries:
        _learn_codes(words[0] + words[1], options.bpe_operations, into / CODES)
    if codes or given_dictionaries:
        run.say_not_needed(["bpe-operations"], "a channel gives the vocabulary")
    segment = segmenter(into / CODES)
    if given_dictionaries:
        copy_dictionaries(corpus, folders, into)
    else:
        for language, counts in zip(corpus.languages, words, strict=True):
            dictionary = _build_dictionary(words[0] + words[1] if joined else counts, segment)
            dictionary.save(str(into / dictionary_name(language)))
    for language in corpus.languages:
        dictionary = Dictionary.load(str(into / dictionary_name(language)))
        for split in texts:
            tokens = into / f"{split}.{language}.tokens"
            _write_binary(tokens, segment, dictionary, binary_path(corpus, into, split, language))
            tokens.unlink()


_tokenizers: list[Any] = []
"""The source's and the target's. The pool's processes inherit them."""


def _tokenise_pair(pair: tuple[str, str]) -> list[str]:
    return [tokenizer.encode(side) for tokenizer, side in zip(_tokenizers, pair, strict=True)]


def _tokenise(
    run: Run, corpus: Corpus, texts: Mapping[str, ParallelText], into: Path
) -> list[Counter[str]]:
    """Writes each split's tokens, and returns the word counts of the training split's sides."""
    words: list[Counter[str]] = [Counter(), Counter()]
    with multiprocessing.get_context("fork").Pool(run.cpus) as pool:
        for split, text in texts.items():
            pairs, total = iter(text), 0
            while chunk := list(itertools.islice(pairs, _PAIRS_AT_A_TIME)):
                total += len(chunk)
                sides = zip(*pool.map(_tokenise_pair, chunk), strict=True)
                for language, lines, counts in zip(corpus.languages, sides, words, strict=True):
                    _append(into / f"{split}.{language}.tokens", lines)
                    if split == corpus.train:
                        counts.update(word for line in lines for word in line.split())
                if split == corpus.scored:
                    _append(into / REFERENCES, (target for _, target in chunk))
            _report(run, corpus.splits[split], text, total)
    return words


def _report(run: Run, paths: tuple[Path, Path], text: ParallelText, total: int) -> None:
    names = f"{paths[0]} and {paths[1].name}"
    if not total:
        raise JobError(f"{names} have no line with text in both.")
    print(f"Read {total:,} sentence pairs from {names}.")
    if text.one_sided:
        run.warn(
            f"Left out {text.one_sided:,} lines that are blank in only one of {names}, "
            f"the first at line {text.first_one_sided}."
        )


def _append(path: Path, lines: Iterable[str]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def _learn_codes(words: Counter[str], operations: int, path: Path) -> None:
    if not operations or all(len(word) == 1 for word in words):
        return
    codes = io.StringIO()
    counts = [f"{word} {count}" for word, count in sorted(words.items())]
    with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar.
        learn_bpe.learn_bpe(counts, codes, operations, is_dict=True)
    merges = codes.getvalue().count("\n") - 1
    print(f"Learned {merges:,} BPE merges.")
    if merges:
        path.write_text(codes.getvalue(), "utf-8")


def segmenter(codes: Path) -> Segmenter:
    if not codes.exists():
        return lambda word: (word,)
    with codes.open(encoding="utf-8") as file:
        bpe = apply_bpe.BPE(file)

    @functools.lru_cache(_CACHED_WORDS)
    def segment(word: str) -> Iterable[str]:
        bpe.cache.clear()  # Its own cache has no bound.
        return tuple(bpe.segment_tokens([word]))

    return segment


def _build_dictionary(words: Counter[str], segment: Segmenter) -> Any:
    dictionary = Dictionary()
    for word, count in words.items():
        for piece in segment(word):
            dictionary.add_symbol(piece, count)
    dictionary.finalize()
    return dictionary


def encode_tokens(line: str, segment: Segmenter, dictionary: Any) -> list[int]:
    ids = [dictionary.index(piece) for word in line.split() for piece in segment(word)]
    return [*ids, dictionary.eos()]


def _write_binary(tokens: Path, segment: Segmenter, dictionary: Any, prefix: Path) -> None:
    builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(dictionary))
    with tokens.open(encoding="utf-8", newline="\n") as file:
        for line in file:
            builder.add_item(torch.tensor(encode_tokens(line, segment, dictionary)))
    builder.finalize(f"{prefix}.idx")
