import os
import tarfile

import pytest

from support.packages import archive
from trainshed.contract.archives import extract
from trainshed.contract.errors import JobError


def test_files_and_inner_links_are_extracted(tmp_path):
    members = [("./a/b", b"text"), ("s", tarfile.SYMTYPE, "a/b"), ("h", tarfile.LNKTYPE, "a/b")]
    extract(archive(tmp_path / "x.tgz", *members), tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in ("a/b", "s", "h")] == ["text"] * 3


@pytest.mark.parametrize(
    "members",
    [
        [("../outside", b"x")],
        [("link", tarfile.SYMTYPE, ".."), ("link/outside", b"x")],
        [("link", tarfile.LNKTYPE, "../x.tgz")],
        [("late", tarfile.SYMTYPE, "here/.."), ("here", tarfile.SYMTYPE, ".")],
    ],
)
def test_nothing_may_leave_the_folder(tmp_path, members):
    with pytest.raises(JobError, match=r"x\.tgz: .* leads outside"):
        extract(archive(tmp_path / "x.tgz", *members), tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "x.tgz"]


@pytest.mark.parametrize("keep", [0, 10, 5000, -4])
def test_a_truncated_archive_is_named(tmp_path, keep):
    path = archive(tmp_path / "x.tgz", ("a", os.urandom(20_000)))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(JobError, match=r"x\.tgz cannot be extracted"):
        extract(path, tmp_path / "out")


def test_an_archive_larger_than_the_disk_is_refused_before_it_is_written(tmp_path):
    header = tarfile.TarInfo("huge")
    header.size = 2**60
    (tmp_path / "x.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(JobError, match="more than the free disk space"):
        extract(tmp_path / "x.tar", tmp_path / "out")
