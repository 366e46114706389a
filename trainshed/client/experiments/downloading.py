"""`trainshed download`: a part of a job's results arrives whole, and replaces nothing."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

from ...contract.errors import JobError
from ..handle import JobHandle, Part
from ..source.files import OWN_IGNORE_FILE, os_errors
from ..terminal import say

DOWNLOADS = Path("trainshed-downloads")


def download(job: JobHandle, part: Part, folder: Path | None) -> Path:
    if folder and os.path.lexists(folder) and not (folder.is_dir() and not os.listdir(folder)):
        raise JobError(f"{folder} is not an empty folder. Give another --output.")
    if part == "checkpoints" and job.status().exit_code is None:
        say("Warning: it has not ended, so its newest checkpoint may be incomplete.")
    with os_errors(f"{folder or DOWNLOADS} cannot be written"):
        folder = folder or _new_place(job, part)
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=".trainshed-", dir=folder) as draft:
                job.fetch(part, Path(draft))
                for path in list(Path(draft).iterdir()):
                    path.rename(folder / path.name)
        except BaseException:
            if is_new and not os.listdir(folder):
                folder.rmdir()
            raise
    return folder


def keep_out_of_sources(folder: Path) -> None:
    """The working directory is often a job's source, which is copied or uploaded at each start."""
    with os_errors(f"{folder} cannot be written"), contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / OWN_IGNORE_FILE).open("x") as rules:
            rules.write("*\n")


def _new_place(job: JobHandle, part: Part) -> Path:
    keep_out_of_sources(DOWNLOADS)
    parent = DOWNLOADS / job.reference.strip("/").replace("/", "-")
    names = itertools.chain([part], (f"{part}-{number}" for number in itertools.count(2)))
    return next(parent / name for name in names if not os.path.lexists(parent / name))
