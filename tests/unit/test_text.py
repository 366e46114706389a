import gzip

import pytest

from trainshed.contract.errors import JobError
from trainshed_models.fairseq.parallel_text import ParallelText
from trainshed_models.shared.text import MAX_LINE_LENGTH, read_lines

TEXT = "Größe\n\nzwei\tWörter\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.rstrip().encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),
    ],
)
def test_lines_are_the_same_however_they_were_saved(tmp_path, saved):
    (tmp_path / "file").write_bytes(saved)
    assert list(read_lines(tmp_path / "file")) == ["Größe", "", "zwei\tWörter"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("eins\nGröße\n".encode("cp1252"), "line 2: not UTF-8"),
        ("eins\n".encode("utf-16-le"), "line 1: not UTF-8"),
        (gzip.compress(b"eins\n" * 100, mtime=0)[:-9], "cannot be read"),
        pytest.param(b"eins\n" + b"x" * (MAX_LINE_LENGTH + 1), "line 2: longer than", id="long"),
    ],
)
def test_unreadable_text_is_named_with_its_line(tmp_path, saved, message):
    (tmp_path / "file").write_bytes(saved)
    with pytest.raises(JobError, match=f"file.* {message}"):
        list(read_lines(tmp_path / "file"))


def pair(folder, source, target):
    (folder / "train.de").write_bytes(source.encode())
    (folder / "train.en").write_bytes(target.encode())
    return ParallelText(folder / "train.de", folder / "train.en")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("a a\nb\n\n\n", "x\ny"),
        ("a a\n\nb\n", "x\n\ny\n"),
        ("\na a\n\nb\n", "x\ny\n"),
        ("a\ra\nb\n", "x\ny\n"),
        ("a\u2028a\nb\n", "x\ny\n"),
    ],
)
def test_blank_lines_and_stray_breaks_never_shift_the_pairs(tmp_path, source, target):
    assert list(pair(tmp_path, source, target)) == [("a a", "x"), ("b", "y")]


def test_a_line_that_is_blank_on_one_side_is_counted(tmp_path):
    text = pair(tmp_path, "a\n\nc\nd\n", "x\ny\nz\n\n")
    assert list(text) == [("a", "x"), ("c", "z")]
    assert (text.one_sided, text.first_one_sided) == (2, 2)


def test_files_of_unequal_length_are_both_named(tmp_path):
    with pytest.raises(JobError, match=r"train\.de has 3 lines but .*train\.en has 2"):
        pair(tmp_path, "a\nb\nc\n", "x\ny\n")
