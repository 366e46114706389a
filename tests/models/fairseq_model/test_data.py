import gzip
import shutil

import pytest
from fairseq.data.indexed_dataset import MMapIndexedDataset

from support.translation import TINY, TINY_FLAGS
from trainshed.contract.errors import JobError
from trainshed_models.fairseq import data_bin
from trainshed_models.fairseq.binarise import binarise
from trainshed_models.fairseq.corpus import check_channels, open_corpus


@pytest.fixture
def prepare(make_run):
    """Takes a training channel as far as the data-bin that fairseq gets."""

    def prepare(channel, hyperparameters=TINY):
        run = make_run(hyperparameters, training=channel)
        check_channels(run)
        corpus = open_corpus(run)
        into = run.scratch / "data-bin"
        into.mkdir()
        if corpus.is_binary:
            data_bin.stage(run, corpus, [corpus.folder], into)
        else:
            binarise(run, corpus, [corpus.folder], True, into)
        return into

    return prepare


@pytest.fixture
def text(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "text")


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def from_windows(folder):
    for file in folder.iterdir():
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n")


def gzipped(folder):
    for file in list(folder.iterdir()):
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()


def renamed(folder):
    for file in list(folder.iterdir()):
        file.rename(folder / f"{file.name.replace('valid', 'dev').replace('.', '_').upper()}.txt")


def nested(folder):
    inner = folder.rename(folder.with_name("inner"))
    (folder / "__MACOSX").mkdir(parents=True)
    (folder / "__MACOSX" / "train.de").touch()
    inner.rename(folder / "inner")


def archived(folder):
    nested(folder)
    archive = shutil.make_archive(folder.with_name("train"), "gztar", folder)
    shutil.rmtree(folder)
    folder.mkdir()
    shutil.move(archive, folder)


@pytest.mark.parametrize("save_as", [from_windows, gzipped, renamed, nested, archived])
def test_text_gives_the_same_data_however_it_was_saved(prepare, corpus, text, save_as):
    save_as(text)
    before = sorted(text.rglob("*"))
    assert content(prepare(text)) == content(prepare(corpus))
    assert sorted(text.rglob("*")) == before


def test_a_channels_own_codes_and_dictionaries_are_used(prepare, corpus, text):
    first = prepare(corpus, TINY | {"bpe-operations": 20})
    shutil.copy(first / "bpecodes", text / "code")
    for name in ("dict.de.txt", "dict.en.txt"):
        (text / name).write_bytes((first / name).read_text().replace("\n", "\r\n").encode("utf-16"))
    assert content(prepare(text)) == content(first)
    assert content(prepare(corpus)) != content(first)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: [file.unlink() for file in folder.iterdir()], "'training' .* is empty"),
        (lambda folder: (folder / "train.en").unlink(), r"train\.en is missing"),
        (lambda folder: (folder / "valid.de").unlink(), r"valid\.de is missing"),
        (lambda folder: (folder / "test.de").unlink(), r"test\.de is missing"),
        (lambda folder: (folder / "train.de").write_text("\n"), r"train\.de is empty"),
        (
            lambda folder: (folder / "valid.en").write_text("one\n"),
            r"41 lines but .*valid\.en has 1",
        ),
        (lambda folder: (folder / "train.de.gz").touch(), r"both claim to be train\.de"),
        (lambda folder: (folder / "bpecodes").write_text("a b\nc\n"), "bpecodes, line 2"),
    ],
)
def test_bad_text_is_named(prepare, text, spoil, message):
    spoil(text)
    with pytest.raises(JobError, match=message):
        prepare(text)


def test_text_needs_its_languages(prepare, corpus):
    with pytest.raises(JobError, match="'source-lang' and 'target-lang' must say"):
        prepare(corpus, TINY_FLAGS)


@pytest.mark.parametrize(
    ("given", "languages"), [({}, ("de", "en")), ({"source_lang": "en"}, ("en", "de"))]
)
def test_a_data_bins_names_give_its_languages(make_run, data_bins, given, languages):
    run = make_run(TINY_FLAGS | given, training=data_bins["mmap"])
    assert open_corpus(run).languages == languages


def test_a_legacy_data_bin_gives_the_sentences_of_the_mmap_one(prepare, data_bins):
    converted = MMapIndexedDataset(str(prepare(data_bins["cached"], TINY_FLAGS) / "train.de-en.en"))
    original = MMapIndexedDataset(str(data_bins["mmap"] / "train.de-en.en"))
    assert len(converted) == len(original) == 400
    assert all(converted[index].equal(original[index]) for index in range(400))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def swap_in_valid(folder):
    for suffix in ("bin", "idx"):
        shutil.copy(folder / f"valid.de-en.en.{suffix}", folder / f"train.de-en.en.{suffix}")


@pytest.mark.parametrize("kind", ["mmap", "cached"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: cut(folder / "train.de-en.de.bin", 100), r"de\.bin has 100 bytes"),
        (lambda folder: cut(folder / "train.de-en.de.idx", 100), r"de\.idx is truncated"),
        (lambda folder: cut(folder / "train.de-en.de.idx", 12), r"de\.idx is truncated"),
        (lambda folder: cut(folder / "train.de-en.de.idx", 0), "is not a fairseq index"),
        (lambda folder: (folder / "valid.de-en.en.bin").unlink(), r"en\.bin is missing"),
        (lambda folder: (folder / "dict.en.txt").unlink(), r"dict\.en\.txt is missing"),
        (lambda folder: (folder / "dict.en.txt").write_text("a 1\n"), "only 5 entries"),
        (lambda folder: (folder / "dict.en.txt").write_text("a 1\nb\n"), r"txt, line 2"),
        (swap_in_valid, "400 sentences but .* has 41"),
    ],
)
def test_a_bad_data_bin_is_named(prepare, data_bins, tmp_path, kind, spoil, message):
    folder = shutil.copytree(data_bins[kind], tmp_path / "data-bin")
    spoil(folder)
    with pytest.raises(JobError, match=message):
        prepare(folder, TINY_FLAGS)
