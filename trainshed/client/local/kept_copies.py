"""One lasting copy of the large files in channels, for hosts that are local processes.

Those have no read-only mounts, so a link to the user's own file would let a write through.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from ...contract.errors import JobError
from ..source.files import amount
from ..terminal import say


class KeptCopies:
    def lend_folder(self, folder: Path, channel: str, is_writable: bool) -> bool:
        return False

    def lend_files(self, files: Collection[Path], is_writable: bool) -> dict[Path, Path]:
        return kept_copies(files)


def kept_copies(files: Collection[Path]) -> dict[Path, Path]:
    """A file that this user cannot write to stands for itself."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    folder = cache / "trainshed" / "channels"
    copies = {file: _place(file, folder) for file in files if os.access(file, os.W_OK)}
    if stale := [file for file, copy in copies.items() if not _is_current(copy, file)]:
        size = sum(file.stat().st_size for file in stale)
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if size > shutil.disk_usage(folder).free:
            raise JobError(
                f"{folder} has no room for a copy of the channels ({amount(len(stale), size)}). "
                "Set XDG_CACHE_HOME to a larger disk, or make the files read-only: then they "
                "need no copy."
            )
        say(f"Copying {amount(len(stale), size)} of data to {folder}, for later runs too.")
        for file in stale:
            _copy(file, copies[file])
    return {file: copies.get(file, file) for file in files}


def _place(file: Path, folder: Path) -> Path:
    return folder / hashlib.sha256(os.fsencode(file.parent)).hexdigest()[:24] / file.name


def _is_current(copy: Path, file: Path) -> bool:
    """A copy is dated by its file's last change, so a write to either one shows."""
    if not copy.exists():
        return False
    ours, theirs = copy.stat(), file.stat()
    return (ours.st_size, ours.st_mtime_ns) == (theirs.st_size, theirs.st_ctime_ns)


def _copy(file: Path, copy: Path) -> None:
    """Whole or not at all, since another run may be reading it."""
    copy.parent.mkdir(exist_ok=True)
    changed = file.stat().st_ctime_ns
    with tempfile.TemporaryDirectory(dir=copy.parent) as drafts:
        draft = Path(shutil.copyfile(file, Path(drafts, "draft")))
        os.utime(draft, ns=(changed, changed))
        draft.chmod(0o444)
        draft.replace(copy)
