"""Pairs, masks and their order. None of this needs TensorFlow."""

import bz2
import gzip
import json
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainshed.contract.errors import JobError
from trainshed_models.albert.config import SIZES, read_config
from trainshed_models.albert.corpus import shuffled
from trainshed_models.albert.declaration import MODEL
from trainshed_models.albert.documents import read_documents
from trainshed_models.albert.places import find_files
from trainshed_models.albert.text_examples import TextExamples
from trainshed_models.albert.vocabulary import Vocabulary

MASK = 4
TEXT = " = Title = \n\nOne. Two!\nThree\n\n\nFour?\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        gzip.compress(TEXT.encode("utf-16")),
    ],
    ids=["plain", "windows", "gzipped"],
)
def test_blank_lines_end_documents_but_a_heading_stays_with_its_text(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert list(read_documents(tmp_path / "a.txt")) == [
        ["= Title =", "One.", "Two!", "Three"],
        ["Four?"],
    ]


ARTICLES = [("Tea", "A drink &amp; a plant.\n\nIt is hot."), ("Chai", ""), ("Rice", "A grain.")]
TAGGED = "".join(f'<doc id="1" url="?" title="{t}">\n{t}\n\n{x}\n\n</doc>\n' for t, x in ARTICLES)
AS_JSON = "".join(json.dumps({"id": "1", "title": t, "text": x}) + "\n" for t, x in ARTICLES)
SORTED_JSON = "".join(json.dumps({"text": x, "title": t, "id": 1}) + "\n" for t, x in ARTICLES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("wiki_00", TAGGED.encode()),
        ("wiki_00", AS_JSON.encode()),
        ("wiki_00", SORTED_JSON.encode()),
        ("wiki_00.bz2", bz2.compress(TAGGED.encode())),
        ("renamed.txt", TAGGED.replace("\n", "\r\n").encode("utf-8-sig")),
    ],
    ids=["tagged", "json", "other-order", "compressed", "renamed"],
)
def test_wikiextractors_articles_are_the_documents(tmp_path, name, content):
    (tmp_path / "AA").mkdir()
    (tmp_path / "AA" / name).write_bytes(content)
    run = SimpleNamespace(options=MODEL.parse_options([]), say=print)
    (file,) = find_files(run, tmp_path).train
    assert list(read_documents(file)) == [
        ["Tea", "A drink & a plant.", "It is hot."],
        ["Rice", "A grain."],
    ]


@pytest.mark.parametrize(
    "content",
    [f"```json\n{AS_JSON}```", f"// exported\n{AS_JSON}", json.dumps([{"text": "A."}], indent=1)],
    ids=["fenced", "commented", "array"],
)
def test_json_in_another_form_is_not_taken_for_prose(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(JobError, match="line 1: expected a JSON object"):
        list(read_documents(tmp_path / "a.txt"))


def test_an_example_is_its_passage_cut_between_sentences_with_whole_words_masked(tmp_path):
    # Thirty words of two pieces each, in three sentences.
    pieces = [
        "<pad>",
        "<unk>",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *(p for n in range(30) for p in (f"▁{n}", f"x{n}")),
    ]
    passage = np.arange(5, 65, dtype=np.int32)
    np.where(np.arange(60) % 20 == 0, ~passage, passage).tofile(tmp_path / "tokens")
    np.array([60]).tofile(tmp_path / "ends")
    examples = TextExamples(tmp_path, Vocabulary(tmp_path, pieces), 70, 20)
    shown, swapped = [], []
    for number in range(300):
        each = examples.read(0, np.random.default_rng(number))
        count = int(each["masked_lm_weights"].sum())
        positions, originals = each["masked_lm_positions"][:count], each["masked_lm_ids"][:count]
        assert count == 8  # 15% of 63 is 9, which whole words of two pieces cannot fill.
        assert (originals[1::2] == originals[::2] + 1).all()
        assert (originals[::2] % 2 == 1).all()
        shown += list(each["input_ids"][positions] == MASK)
        ids = each["input_ids"].copy()
        ids[positions] = originals
        first, second = (ids[(each["segment_ids"] == n) & (ids > MASK)] for n in (0, 1))
        swapped.append(each["next_sentence_labels"][0])
        assert list(np.concatenate([second, first] if swapped[-1] else [first, second])) == list(
            passage
        )
        assert len(first) in (20, 40)
        assert list(ids[each["input_mask"] == 0]) == [0] * 7
    assert 0.76 < np.mean(shown) < 0.84
    assert 0.4 < np.mean(swapped) < 0.6


@given(st.integers(1, 300), st.integers(0, 2**32), st.integers(0, 999))
def test_an_epoch_has_every_example_once(count, seed, epoch):
    assert sorted(shuffled(place, count, (seed, epoch)) for place in range(count)) == list(
        range(count)
    )


def test_the_order_is_unrelated_to_the_files_and_to_the_last_epochs():
    orders = [[shuffled(place, 2000, (0, epoch)) for place in range(2000)] for epoch in (0, 1)]
    assert np.abs(np.corrcoef([range(2000), *orders]) - np.eye(3)).max() < 0.1


def test_skipping_both_losses_is_refused_before_any_worker_starts(tree):
    sent = {"trainshed_model": "albert", "skip_sop": "true", "skip_mlm": '"true"'}
    with pytest.raises(JobError, match="leave no loss"):
        tree.write(sent, channels={"training": None}).plan()


@pytest.mark.parametrize("size", [128, 128.0, "128", None, "n/a", 0.5])
def test_a_configurations_sizes_are_whole_numbers(tmp_path, size):
    (tmp_path / "config.json").write_text(json.dumps(asdict(SIZES["tiny"]) | {"hidden_size": size}))
    if size in (128, "128"):
        assert repr(read_config(tmp_path)) == repr(SIZES["tiny"])
    else:
        with pytest.raises(JobError, match=r"its hidden_size is .*, not a whole number"):
            read_config(tmp_path)
