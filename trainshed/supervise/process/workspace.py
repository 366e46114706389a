"""The workspace's folder. Importing tempfile and shutil would add a tenth to an empty job."""

import contextlib
import os
from pathlib import Path

from ...contract.errors import JobError


def make_temporary_folder() -> Path:
    name = f"trainshed-{os.urandom(8).hex()}"
    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm")):
        with contextlib.suppress(OSError):
            Path(parent, name).mkdir(mode=0o700)
            return Path(parent, name).absolute()
    raise JobError("There is no temporary folder to write to. Set TMPDIR to one.")


def remove_folder(folder: Path) -> None:
    """A script's workspace has only files."""
    try:
        for name in os.listdir(folder):
            os.unlink(folder / name)
        folder.rmdir()
    except OSError:
        import shutil

        shutil.rmtree(folder, ignore_errors=True)
