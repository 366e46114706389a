"""The job's tokenizer: that of its starting weights, a given one, or one that it trains.

Weights keep the version of the rules that they began with. Version 1 strips accents, and learns
no pieces for rare characters.
"""

import hashlib
import os
import shutil
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainshed.checkpoints.manifests import MANIFEST, Manifest, checkpoints_in
from trainshed.contract.errors import JobError

from ..shared.hub import SMALL_FILES, download
from ..shared.imports import importing_framework
from ..shared.run import Run
from ..shared.text import read_json_object
from .config import PUBLISHED_VOCABULARY, read_config
from .declaration import AlbertOptions
from .pieces import SPECIAL, learn_pieces, learn_pieces_of_version_1, pieces_of
from .places import Files, Start

VERSION_KEY = "version of the tokenization"
"""In a checkpoint's identity. One without it has version 1."""
DIGEST_KEY = "vocabulary"
_NEWEST_VERSION = 2
_SPIECE, _TOKENIZER, _RULES = "spiece.model", "tokenizer.json", "tokenizer_config.json"
_OWN_RULES = {"keep_accents": True, "do_lower_case": True}


@dataclass(frozen=True)
class Vocabulary:
    folder: Path
    """Has the tokenizer's files, as the model folder gets them."""
    pieces: Sequence[str]

    @property
    def digest(self) -> str:
        return _digest(self.pieces)

    def copy_to(self, folder: Path) -> None:
        for file in self.folder.iterdir():
            shutil.copyfile(file, folder / file.name)

    def number(self, piece: str) -> int:
        return self.pieces.index(piece)

    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self.folder / _TOKENIZER))
        # The file keeps the lengths of the last job that used it.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


@dataclass(frozen=True)
class Inherited:
    """What earlier weights say about their tokenizer."""

    version: int = _NEWEST_VERSION
    origin: Path | None = None
    """Their folder, if the job names a checkpoint to start from."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    digest: str | None = None
    """Of their pieces. The first release's checkpoints have only this."""


def find_inherited(run: Run, start: Start | None) -> Inherited:
    """Only rank 0's answer counts, since only it has the checkpoints."""
    own = checkpoints_in(run.checkpoint_folder) if run.is_main else []
    may_start_over = run.on_mismatch == "start_over"
    if start:
        resumable = (each.folder for each in own if not may_start_over and not each.flaw)
        return _inherited_from(next(resumable, start.folder))
    # Here the same-job check compares the vocabularies.
    for checkpoint in own:
        if isinstance(manifest := checkpoint.manifest, Manifest):
            if may_start_over and manifest.choices is None:
                break
            return Inherited(manifest.identity.get(VERSION_KEY, 1))
    return Inherited()


def _inherited_from(folder: Path) -> Inherited:
    paths = [folder / name for name in (_SPIECE, _TOKENIZER, _RULES)]
    files = {path.name: path.read_bytes() for path in paths if path.exists()}
    version, digest = _NEWEST_VERSION, None
    if (folder / MANIFEST).exists():
        identity = read_json_object(folder / MANIFEST).get("identity", {})
        version, digest = identity.get(VERSION_KEY, 1), identity.get(DIGEST_KEY)
    elif _RULES in files:
        rules = read_json_object(folder / _RULES)
        if rules.get("do_lower_case", True) and not rules.get("keep_accents"):
            version = 1
    if _TOKENIZER in files:
        digest = _digest(_read_pieces(folder))
    return Inherited(version, folder, files, digest)


def open_vocabulary(
    run: Run, files: Files, published: Path | None, inherited: Inherited
) -> Vocabulary | None:
    """Nothing, for records whose tokenizer is not to be had."""
    if inherited.version < _NEWEST_VERSION and not published:
        run.say("The weights keep their first tokenization, which strips accents.")
    folder = run.once_per_host(
        "tokenizer", lambda into: _prepare(run, files, published, inherited, into)
    )
    if not (folder / _TOKENIZER).exists():
        return None
    vocabulary = Vocabulary(folder, _read_pieces(folder))
    for piece in SPECIAL:
        if piece not in vocabulary.pieces:
            source = published or files.tokenizer or inherited.origin
            raise JobError(f"{source}: an ALBERT tokenizer needs the piece {piece}.")
    if inherited.digest not in (None, vocabulary.digest):
        raise _not_their_vocabulary(inherited, f"is not that of {files.tokenizer or 'this data'}")
    return vocabulary


def _not_their_vocabulary(inherited: Inherited, problem: str) -> JobError:
    return JobError(
        f"Hyperparameter 'checkpoint_name': the vocabulary of {inherited.origin} {problem}.\n"
        f"Name the model folder of the job that made it, or put that job's {_SPIECE} in the "
        "channel, as the only .model file."
    )


def _read_pieces(folder: Path) -> list[str]:
    try:
        return [piece for piece, _ in read_json_object(folder / _TOKENIZER)["model"]["vocab"]]
    except (KeyError, TypeError, ValueError):
        raise JobError(f"{folder / _TOKENIZER} is not an ALBERT's tokenizer.") from None


def _digest(pieces: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(pieces).encode()).hexdigest()


def _prepare(
    run: Run, files: Files, published: Path | None, inherited: Inherited, into: Path
) -> None:
    asked = run.options.read(AlbertOptions).vocab_size
    source, is_new = published or into, False
    if published and files.tokenizer:
        run.say(f"{files.tokenizer} is not read: published weights need their own tokenizer.")
    elif files.tokenizer:
        shutil.copyfile(files.tokenizer, into / _SPIECE)
        is_new = True
    elif inherited.files:
        run.say(f"The tokenizer is that of {inherited.origin}.")
        for name, content in inherited.files.items():
            (into / name).write_bytes(content)
    elif files.is_text and not published:
        if inherited.origin and not inherited.digest:
            raise _not_their_vocabulary(inherited, "is not stored there")
        run.say("Training a SentencePiece model.")
        learn = learn_pieces_of_version_1 if inherited.version == 1 else learn_pieces
        (into / _SPIECE).write_bytes(learn(files.train, asked or PUBLISHED_VOCABULARY))
        is_new = True
    elif not published:
        try:
            if asked not in (None, PUBLISHED_VOCABULARY):
                raise JobError("The published one has another size.")
            source = download(run, "albert/albert-base-v2", SMALL_FILES, "put it in the channel")
        except JobError as error:
            cause = str(error).splitlines()[0]
            run.warn(f"The channel has no {_SPIECE}, so the model gets no tokenizer. {cause}")
            return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That it finds no torch.
    with importing_framework("torch"):
        from transformers import AlbertTokenizer

    positions = read_config(published).max_position_embeddings if published else 512
    try:
        rules = {}
        if is_new and inherited.version > 1:
            rules = _rules_for(pieces_of(into / _SPIECE)) if files.tokenizer else _OWN_RULES
        tokenizer = AlbertTokenizer.from_pretrained(source, model_max_length=positions, **rules)
        if len(tokenizer) <= len(SPECIAL):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # Each of the formats that it tries has errors of its own.
        raise JobError(
            f"{published or files.tokenizer or inherited.origin} is no SentencePiece model: {error}"
        ) from None
    tokenizer.save_pretrained(into)


def _rules_for(pieces: Sequence[str]) -> dict[str, bool]:
    """ALBERT's own rules take accents and capitals from the text, so such pieces never occur."""
    letters = unicodedata.normalize("NFKD", "".join(pieces))
    return {
        "keep_accents": any(unicodedata.category(each).startswith("M") for each in letters),
        "do_lower_case": letters == letters.lower(),
    }
