"""What text survives the tokenizer, in the job and in transformers. This needs no TensorFlow."""

import io
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
from transformers import AutoTokenizer

from trainshed.checkpoints.recipes import Recipe
from trainshed.checkpoints.store import Checkpoints
from trainshed.contract.errors import JobError
from trainshed_models.albert.config import SIZES
from trainshed_models.albert.declaration import MODEL
from trainshed_models.albert.places import Files, find_start
from trainshed_models.albert.vocabulary import (
    DIGEST_KEY,
    VERSION_KEY,
    Inherited,
    find_inherited,
    open_vocabulary,
)

TEXTS = [
    "Zwölf Männer überqueren die Straße.",
    "हिंदी किताबें पढ़ो",
    "Tiếng Việt rất đẹp.",
    "Ελληνικός κόσμος",
    "Йод и ёлка",
    "한국어 문장",
    "がっこうで勉強",
    "ภาษาไทยที่นี่",
]
RARE, UNSEEN = "œ ñ €", "is 97% of #4 ok?"


@pytest.fixture
def make(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join([*TEXTS * 200, RARE]))

    def make(version=2, tokenizer=None, published=None, size=30_000, inherited=None):

        def once_per_host(_name, fill):
            folder = Path(tempfile.mkdtemp(dir=tmp_path))
            fill(folder)
            return folder

        options = MODEL.parse_options([("vocab_size", str(size))])
        run = SimpleNamespace(options=options, say=print, once_per_host=once_per_host)
        files = Files(True, [tmp_path / "a.txt"], [], tokenizer)
        return open_vocabulary(run, files, published, inherited or Inherited(version))

    return make


def round_trip(vocabulary, text):
    SIZES["tiny"].write(vocabulary.folder)
    exported = AutoTokenizer.from_pretrained(vocabulary.folder)
    ids = exported.encode(text, add_special_tokens=False)
    assert ids == vocabulary.tokenizer().encode(text, add_special_tokens=False).ids
    return exported.decode(ids)


def test_text_in_many_scripts_survives_but_for_its_capitals(make):
    text = " ".join([*TEXTS, RARE, UNSEEN])
    assert round_trip(make(), text) == text.lower()


def test_a_no_break_space_is_a_space(make):
    assert round_trip(make(), TEXTS[0].replace(" ", "\xa0")) == TEXTS[0].lower()


def test_rare_characters_never_take_a_vocabulary_past_its_size(make):
    assert len(make(size=120).pieces) == 120


def test_a_given_model_keeps_the_accents_and_capitals_that_its_pieces_have(make, tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        hard_vocab_limit=False,
        control_symbols=["[CLS]", "[SEP]", "[MASK]"],
        pad_id=0,
        unk_id=1,
        bos_id=-1,
        eos_id=-1,
    )
    (tmp_path / "own.model").write_bytes(model.getvalue())
    assert round_trip(make(tokenizer=tmp_path / "own.model"), TEXTS[0]) == TEXTS[0]


def test_an_export_keeps_its_tokenization_but_not_its_jobs_length(make):
    first = make(version=1)
    assert round_trip(first, "Männer") == "manner"
    replace(SIZES["tiny"], max_position_embeddings=256).write(first.folder)
    shortened = AutoTokenizer.from_pretrained(first.folder, model_max_length=2)
    shortened("die", truncation=True)
    shortened.save_pretrained(first.folder)
    second = make(published=first.folder)
    assert round_trip(second, "Männer die die") == "manner die die"
    assert AutoTokenizer.from_pretrained(second.folder).model_max_length == 256


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("start", [None, "run", "run/000001-step-4", "model"])
def test_weights_keep_the_tokenization_that_they_began_with(tmp_path, start, version):
    identity = {VERSION_KEY: version} if version > 1 else {}
    Checkpoints(tmp_path / "run", Recipe(identity)).save(
        4, lambda into: (into / "weights.safetensors").touch()
    )
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps({"keep_accents": version > 1}))
    (tmp_path / "model/model.safetensors").touch()
    assert inherited_by(tmp_path, start, own="new" if start else "run").version == version


def inherited_by(root, start, own="new", on_mismatch="refuse"):
    run = SimpleNamespace(
        options=MODEL.parse_options([("checkpoint_name", start)] if start else []),
        checkpoint_folder=root / own,
        channels={"training": root},
        on_mismatch=on_mismatch,
        is_main=True,
    )
    return find_inherited(run, find_start(run))


def save(folder, vocabulary, has_files=True, has_digest=True):
    def write(into):
        (into / "weights.safetensors").touch()
        if has_files:
            vocabulary.copy_to(into)

    identity = {VERSION_KEY: 2, DIGEST_KEY: vocabulary.digest if has_digest else None}
    Checkpoints(folder, Recipe(identity)).save(4, write)


@pytest.mark.parametrize("start", ["run", "run/000001-step-4", "model"])
def test_named_weights_bring_their_vocabulary_to_other_text(make, tmp_path, start):
    first = make(size=120)
    save(tmp_path / "run", first)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").touch()
    first.copy_to(tmp_path / "model")
    (tmp_path / "a.txt").write_text("\n".join(TEXTS[:5] * 200))
    other = make(size=120)
    assert other.pieces != first.pieces
    second = make(inherited=inherited_by(tmp_path, start))
    assert second.pieces == first.pieces
    assert second.tokenizer().encode(TEXTS[0]).ids == first.tokenizer().encode(TEXTS[0]).ids
    with pytest.raises(JobError, match=r"is not that of .*spiece\.model"):
        make(tokenizer=other.folder / "spiece.model", inherited=inherited_by(tmp_path, start))

    # The job's own checkpoint comes before its starting point, unless that may be dropped.
    save(tmp_path / "new", other)
    assert make(inherited=inherited_by(tmp_path, start)).pieces == other.pieces
    anew = inherited_by(tmp_path, start, on_mismatch="start_over")
    assert make(inherited=anew).pieces == first.pieces


def test_weights_without_their_tokenizer_need_the_same_text_or_its_model(make, tmp_path):
    first = make()
    save(tmp_path / "run", first, has_files=False)
    save(tmp_path / "of-records", first, has_files=False, has_digest=False)
    inherited = inherited_by(tmp_path, "run")
    assert make(inherited=inherited).pieces == first.pieces
    with pytest.raises(JobError, match="is not stored there"):
        make(inherited=inherited_by(tmp_path, "of-records"))
    (tmp_path / "a.txt").write_text("\n".join(TEXTS[:5] * 200))
    with pytest.raises(JobError, match="is not that of this data"):
        make(inherited=inherited)
    assert make(tokenizer=first.folder / "spiece.model", inherited=inherited).pieces == first.pieces
