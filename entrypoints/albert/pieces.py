"""Learns a SentencePiece model from the job's text."""

import io
import itertools
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainshed.contract.errors import JobError

from ..shared.text import read_lines
from .documents import read_documents, split_documents

SPECIAL = ("<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]")
_ALWAYS = string.ascii_lowercase + string.digits + string.punctuation
_SAMPLED_SENTENCES = 2_000_000
_THREADS = 16
"""Fixed, so that every host arrives at the same vocabulary."""


def learn_pieces(files: Sequence[Path], size: int) -> bytes:
    """In lower case, with accents, and with a piece for each character that there is room for."""
    # As the tokenizer does it: str.lower alone would give a word's last sigma another form.
    sentences = [
        each.replace("\u03a3", "\u03c3").lower() for each in _sample(files, read_documents)
    ]
    model = _parse(_train(sentences, size, "nmt_nfkc", files[0]))
    counts: Counter[str] = Counter()
    for sentence in sentences:
        counts.update(unicodedata.normalize("NFKC", sentence))
    seen = [each for each, _ in counts.most_common() if each.isprintable() and each != " "]
    _add_characters(model, [*_ALWAYS, *seen], size)
    return bytes(model.SerializeToString())


def learn_pieces_of_version_1(files: Sequence[Path], size: int) -> bytes:
    """Those checkpoints do not hold their vocabulary, so this must give the very same again."""
    sentences = _sample(files, lambda file: split_documents(read_lines(file)))
    return _train(sentences, size, "nmt_nfkc_cf", files[0])


def pieces_of(file: Path) -> list[str]:
    """Only the learnt ones."""
    return [each.piece for each in _parse(file.read_bytes()).pieces if each.type == each.NORMAL]


def _add_characters(model: Any, characters: Sequence[str], size: int) -> None:
    """They replace the least likely longer pieces, but never over half of those.

    The trainer drops the rarest 0.05% of the text, and with full coverage it would fail on a
    text that has more characters than the vocabulary has pieces.
    """
    known = {each.piece for each in model.pieces}
    missing = [each for each in dict.fromkeys(characters) if each not in known]
    longer = [each for each in model.pieces if each.type == each.NORMAL and len(each.piece) > 1]
    longer.sort(key=lambda each: each.score)
    lowest, room = min(each.score for each in model.pieces), size - len(model.pieces)
    for character in missing[:room]:
        model.pieces.add(piece=character, score=lowest)
    for piece, character in zip(longer[: len(longer) // 2], missing[room:], strict=False):
        piece.piece, piece.score = character, lowest


def _parse(content: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    return ModelProto.FromString(content)


def _sample(files: Sequence[Path], read: Callable[[Path], Iterator[list[str]]]) -> list[str]:
    """A list, since sentencepiece would swallow an error that names a file's line."""
    share = _SAMPLED_SENTENCES // len(files) + 1
    return [
        sentence.replace("<unk>", " ")
        for file in files
        for sentence in itertools.islice(itertools.chain.from_iterable(read(file)), share)
    ]


def _train(sentences: list[str], size: int, normalization: str, origin: Path) -> bytes:
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            normalization_rule_name=normalization,
            control_symbols=list(SPECIAL[2:]),
            pad_id=0,
            unk_id=1,
            bos_id=-1,
            eos_id=-1,
            num_threads=_THREADS,
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2] or "there is no text"
        raise JobError(f"No vocabulary of {size} can be learnt from {origin}: {cause}") from None
    return model.getvalue()
