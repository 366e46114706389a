"""From a page to what the model is shown, and from its answers to the scores."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support.documents import invoices, page_of, tokenizer_for
from trainshed.contract.errors import JobError
from trainshed_models.layoutlm.corruption import page_to_show
from trainshed_models.layoutlm.folders import Folder
from trainshed_models.layoutlm.images import pack_thumbnail, unpack_thumbnail
from trainshed_models.layoutlm.manifests import Annotation, Entry, read_entries
from trainshed_models.layoutlm.preprocessing import PageReader, read_in_order, write_pages
from trainshed_models.layoutlm.settings import worker_counts
from trainshed_models.layoutlm.textract import Word
from trainshed_models.layoutlm.windows import TOKEN, Windows, label_words, split

SIDE = 100


def reader_of(pages, longest=512):
    windows = Windows(tokenizer_for("layoutlm"), longest)
    folders = {name: Folder(name, pages[name], name) for name in ("textract", "images")}
    return PageReader(folders["textract"], windows, 3, folders["images"], SIDE)


@pytest.mark.parametrize(
    ("box", "label"),
    [
        ((0.1, 0.2, 0.3, 0.3), 1),  # Exactly half.
        ((0.09, 0.2, 0.29, 0.3), 9),
        ((0.14, 0.14, 0.24, 0.24), 9),
        ((0.45, 0.3, 0.5, 0.4), 0),  # In both.
        ((0.25, 0.25, 0.25, 0.25), 1),  # No area.
        ((0.9, 0.9, 0.9, 0.9), 9),
        ((0.9, 0.2, 0.9, 0.3), 9),
    ],
)
def test_a_word_takes_the_lowest_class_that_holds_half_of_it(box, label):
    boxes = [Annotation(1, (0.2, 0.2, 0.6, 0.6)), Annotation(0, (0.4, 0.2, 0.6, 0.6))]
    for order in (boxes, boxes[::-1]):
        assert label_words([Word("w", box, 0)], order, 9).tolist() == [label]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=60), st.integers(2, 30))
def test_windows_hold_every_token_once_and_divide_only_a_word_that_cannot_fit(sizes, room):
    *starts, total = edges = np.cumsum([0, *sizes]).tolist()
    windows = list(split(np.array(starts), total, room))
    assert [n for _, start, end in windows for n in range(start, end)] == list(range(total))
    assert all(0 <= context <= start < end <= context + room for context, start, end in windows)
    if max(sizes) <= room:
        assert {place for window in windows for place in window} <= set(edges)
    if max(sizes) <= room // 2:
        assert all(end - context >= min(total, room // 2) for context, _, end in windows)


@pytest.mark.parametrize("family", ["layoutlmv2", "layoutlmv3", "layoutxlm"])
def test_a_window_is_what_the_versions_own_tokenizer_makes(family):
    tokenizer, texts = tokenizer_for(family), ["north", "tools", "3/4/24"]
    words = [Word(text, (n / 8, 0.0629, 0.5, 1.0), 0) for n, text in enumerate(texts)]
    boxes = [[0, 62, 500, 1000], [125, 62, 500, 1000], [250, 62, 500, 1000]]
    tokenizer.only_label_first_subword = False
    theirs = tokenizer(texts, boxes=boxes, word_labels=[2, 0, 1])
    (ours,) = Windows(tokenizer, 512).of_page(words, np.array([2, 0, 1]))
    assert ours["id"].tolist() == theirs["input_ids"]
    assert ours["box"].tolist() == theirs["bbox"]
    assert np.where(ours["counts"], ours["label"], -100).tolist() == theirs["labels"]


def test_no_word_is_lost_from_a_long_page_even_one_that_has_no_tokens():
    tokenizer = tokenizer_for("layoutlm")
    texts = ["\u200b", "north", "1" * 20, "[SEP]", "", "maple", "tools", "\x00"] * 3
    words = [Word(text, (0, 0, 1, 1), 0) for text in texts]
    windows = Windows(tokenizer, 10).of_page(words, np.arange(len(words)))
    tokens = np.concatenate(windows)
    assert max(map(len, windows)) == 10
    assert tokens["label"][tokens["counts"] & tokens["starts_word"]].tolist() == list(range(24))
    assert (tokens["id"] == tokenizer.sep_token_id).sum() == len(windows)


def test_workers_write_what_one_process_writes_and_report_a_bad_line(pages, tmp_path):
    entries = list(read_entries(pages["train"].iterdir(), "", None))
    reader, written = reader_of(pages, 16), []
    for workers in (1, 2):
        (folder := tmp_path / str(workers)).mkdir()
        write_pages(read_in_order(reader, iter(entries), workers, 2), None, folder, print)
        written.append({file.name: file.read_bytes() for file in folder.iterdir()})
    assert written[0] == written[1]
    assert all(written[0].values())
    entries[20] = entries[20]._replace(page_number=2)
    with pytest.raises(JobError, match=r"line 21: 'page-num' is 2, but .* has pages 1 to 1"):
        list(read_in_order(reader, iter(entries), 2, 2))


def test_pages_are_chosen_by_number_and_empty_ones_are_counted(tmp_path):
    document = invoices.response([page_of("north", "ink"), [], page_of("maple", "ink", "rope")])
    invoices.write_json(tmp_path / "a.json", document)
    reader = PageReader(Folder("textract", tmp_path, None), Windows(tokenizer_for("bert"), 99), 1)
    (third,) = reader.read(Entry("here", "a.json", 3))
    assert third.windows[0]["line"][1:-1].tolist() == [0, 1, 1, 1, 2, 2, 2, 2]
    counts = write_pages(iter(reader.read(Entry("here", "a.json"))), None, tmp_path, print)
    assert counts == {"examples": 2, "pages": 2, "empty": 1, "words": 5}
    with pytest.raises(JobError, match=r"here: .* has 3 pages. Add the 'page-num'"):
        reader.read(Entry("here", "a.json", annotations=(Annotation(0, (0, 0, 1, 1)),)))


def test_images_are_upright_on_white_and_of_the_right_page(tmp_path):
    def thumbnail(name, page=1):
        return unpack_thumbnail(pack_thumbnail(tmp_path / name, page, 2), 2)[..., 0].tolist()

    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.uint8([[0, 9], [9, 9]])).save(tmp_path / "turned.png", exif=turned)
    assert thumbnail("turned.png") == [[9, 0], [9, 9]]
    Image.new("RGBA", (2, 2)).save(tmp_path / "clear.png")
    assert thumbnail("clear.png") == [[255, 255]] * 2
    first, second = (Image.fromarray(np.full((2, 2), n << 8, np.uint16)) for n in (7, 70))
    first.save(tmp_path / "two.tif", save_all=True, append_images=[second])
    assert thumbnail("two.tif", 2) == [[70, 70]] * 2
    (tmp_path / "cut.png").write_bytes((tmp_path / "clear.png").read_bytes()[:45])
    with pytest.raises(JobError, match=r"cut\.png is not a readable image"):
        thumbnail("cut.png")


@pytest.fixture
def spoilt(pages, tmp_path):
    """Forty steps' batches of all the invoices, and the invoices themselves."""
    from trainshed_models.layoutlm.pages import Pages
    from trainshed_models.layoutlm.pretraining import spoilt_batch

    entries = read_entries(pages["train"].iterdir(), "", None)
    write_pages(read_in_order(reader_of(pages), entries, 1, 1), None, tmp_path, print)
    family = SimpleNamespace(tokenizer=tokenizer_for("layoutlm"), longest=512, image_side=SIDE)
    family.image_input = lambda thumbnails: {"image": thumbnails}
    args = SimpleNamespace(mlm_probability=0.15, tiam_probability=0.3, tim_probability=0.2)
    stored = Pages(tmp_path, family, 8)
    return [spoilt_batch(args, family, stored, np.arange(24), seed) for seed in range(40)], stored


def test_pretrainings_answers_say_what_was_done_to_the_page(spoilt):
    batches, stored = spoilt
    every = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    is_word, is_masked, is_swapped = every["is_word"], every["is_masked"], every["is_swapped"]
    assert is_masked.sum() / is_word.sum() == pytest.approx(0.15, abs=0.01)
    assert (every["input_ids"][is_masked] == 4).mean() == pytest.approx(0.8, abs=0.03)
    assert (every["input_ids"] == every["ids"])[~is_masked].all()
    assert not is_masked[~is_word].any()
    assert (batches[0]["bbox"].numpy() == stored.tokens(np.arange(24))["box"]).all()
    assert is_swapped.mean() == pytest.approx(0.2, abs=0.04)
    assert every["is_covered"][is_swapped].all()
    is_judged = is_word & ~is_swapped[:, None]
    assert every["is_covered"][is_judged].mean() == pytest.approx(0.3, abs=0.03)
    for row, image in enumerate(batches[0]["image"]):
        is_own = ((image == stored.thumbnail(row)) | (image == 0)).all()
        assert is_own != is_swapped[row]
        for column in np.flatnonzero(is_judged[row]):
            left, top, right, bottom = every["bbox"][row, column] * SIDE // 1000
            is_black = not image[top:bottom, left:right].any()
            assert is_black == every["is_covered"][row, column]


def test_a_swapped_image_is_that_of_another_example():
    dice, page_of_window = np.random.default_rng(0), np.array([0, 0, 0, 1, 1, 2])
    shown = [page_to_show(1, page_of_window, 1, dice) for _ in range(2000)]
    assert np.bincount(shown) / 2000 == pytest.approx([0.75, 0, 0.25], abs=0.03)
    assert page_to_show(0, page_of_window[:3], 1, dice) == 0


def test_alignment_is_scored_on_the_tokens_that_are_not_masked(spoilt):
    import torch

    from trainshed_models.layoutlm.pretraining import measure

    batch = spoilt[0][0]
    is_asked = batch["is_word"] & ~batch["is_masked"]
    right = {"tia": batch["is_covered"] * 40.0 - 20, "tim": batch["is_swapped"] * 40.0 - 20}
    right["mlm"] = 40.0 * torch.nn.functional.one_hot(batch["ids"][batch["is_masked"]])
    for is_wrong, expected in ((~is_asked, 0), (is_asked, 20)):
        logits = right | {"tia": torch.where(is_wrong, -right["tia"], right["tia"])}
        values = measure(logits, batch, ("mlm", "tia", "tim"), 0.0)
        assert values["loss"].tolist() == pytest.approx([expected] * 24, abs=1e-4)
        assert values["acc"].tolist() == [1] * 24


def test_f1_is_of_words_and_the_accuracies_are_means_over_examples():
    from sklearn.metrics import f1_score

    from trainshed_models.layoutlm.tagging import score, tally

    def example(truth, guesses, starts):
        tokens = np.zeros(len(truth) + 1, TOKEN)
        tokens["counts"][1:], tokens["label"][1:], tokens["starts_word"][1:] = True, truth, starts
        return tally(0.0, tokens, np.array([1, *guesses]), 3)

    names = ["Amount Due", "Date", "other"]
    mixed = example([0, 0, 1, 1, 2, 2], [0, 2, 2, 1, 0, 2], [1, 0, 1, 1, 1, 1])
    plain = example([2, 2], [2, 2], [1, 1])
    scores = score([mixed, plain], names)
    words = ([0, 1, 1, 2, 2, 2, 2], [0, 2, 1, 0, 2, 2, 2])
    assert scores["f1"] == pytest.approx(f1_score(*words, labels=[0, 1], average="micro"))
    each = f1_score(*words, labels=[0, 1], average=None)
    assert [scores["f1_amount_due"], scores["f1_date"]] == pytest.approx(each)
    assert (scores["acc"], scores["focus_acc"], scores["n_focus_examples"]) == (0.75, 0.4, 1)
    assert scores["focus_else_acc_minus_one"] == 0.4
    missed = example([0, 2, 2, 2], [2, 2, 2, 2], [1] * 4)
    assert score([missed], names)["focus_else_acc_minus_one"] == -0.25


@pytest.mark.parametrize(
    ("cpus", "ranks", "counts"),
    [(2, 1, (0, 1)), (8, 1, (6, 6)), (48, 8, (4, 46)), (96, 1, (8, 94))],
)
def test_workers_come_from_the_ranks_share_of_the_cores(cpus, ranks, counts):
    assert worker_counts(cpus, ranks) == counts
