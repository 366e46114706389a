"""Finds a model's files in a channel, also in a subfolder or an archive."""

import math
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainshed.contract.archives import extract, is_archive
from trainshed.contract.errors import JobError

from .run import Run

MAX_DEPTH = 3


@dataclass(frozen=True)
class Search:
    channel: str
    wanted: Callable[[Path], bool]
    """Whether a file is one of those that mark the right folder."""
    expected: str

    def locate(self, run: Run) -> Path:
        """The folder with the wanted files or, failing that, the one archive. Reads no file."""
        root = run.channels[self.channel]
        if not root.is_dir():
            raise JobError(f"Channel {self.channel!r} has no folder at {root}.")
        return self._search(root, str(root), archives_too=True)

    def open(self, run: Run) -> Path:
        """The folder with the wanted files, extracted to scratch space if need be."""
        found = self.locate(run)
        if found.is_dir():
            return found
        return self._search(_extracted(run, self.channel, found), str(found), archives_too=False)

    def _search(self, root: Path, where: str, archives_too: bool) -> Path:
        level, files = [root], []
        for _ in range(MAX_DEPTH + 1):
            entries = [entry for folder in level for entry in visible_entries(folder)]
            here = [entry for entry in entries if not entry.is_dir()]
            hits = {file.parent for file in here if self.wanted(file) and not is_archive(file)}
            if hits:
                return only_one(sorted(hits), root, "folders with such files")
            files += here
            level = [entry for entry in entries if entry.is_dir()]
        if archives_too and (archives := list(filter(is_archive, files))):
            return only_one(archives, root, "archives")
        state = f"has only {list_names(files, root)}" if files else "is empty"
        raise JobError(f"Channel {self.channel!r} ({where}) {state}.\nExpected {self.expected}.")


def only_one(paths: list[Path], root: Path, kind: str) -> Path:
    if len(paths) > 1:
        raise JobError(f"{root} has several {kind}: {list_names(paths, root)}. Give the job one.")
    return paths[0]


def unpack(run: Run, name: str, archives: list[Path], root: Path) -> Path:
    """The content of the one archive that `root` has. `name` is its channel's, or its option's."""
    return _extracted(run, name, only_one(archives, root, "archives"))


def unpack_if_packed(run: Run, name: str, path: Path) -> Path:
    """The content of an archive, or of a folder that has only that. Anything else is kept."""
    entries = visible_entries(path) if path.is_dir() else [path]
    return unpack(run, name, entries, path) if entries and all(map(is_archive, entries)) else path


def wrappers(folder: Path) -> list[Path]:
    """It, and then the folders that only wrap its content, as an archive's often does."""
    folders = [folder]
    while len(folders) <= MAX_DEPTH:
        inside = visible_entries(folders[-1])
        if len(inside) != 1 or not inside[0].is_dir():
            break
        folders += inside
    return folders


def visible_entries(folder: Path) -> list[Path]:
    return [path for path, _ in _scan(folder)]


def walk(folder: Path, depth: float = math.inf, skipped: Collection[str] = ()) -> Iterator[Path]:
    """The files, in order. Links are followed, unless they lead back up."""
    for path, is_folder in _scan(folder):
        if not is_folder:
            yield path
        elif depth and path.name not in skipped and not leads_back(path):
            yield from walk(path, depth - 1, skipped)


def leads_back(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def list_names(paths: list[Path], root: Path, most: int = 8) -> str:
    names = ", ".join(str(path.relative_to(root)) for path in paths[:most])
    return names + (f" and {len(paths) - most} more" if len(paths) > most else "")


def _extracted(run: Run, name: str, archive: Path) -> Path:
    return run.once_per_host(f"{name}-extracted", lambda into: extract(archive, into))


def _scan(folder: Path) -> list[tuple[Path, bool]]:
    """Each entry, and whether it is a folder, without what editors and macOS leave behind.

    scandir need not ask about each of a hundred thousand images.
    """
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        shown = (entry for entry in entries if not entry.name.startswith((".", "__MACOSX")))
        return [(Path(entry), entry.is_dir()) for entry in shown]
    except OSError as error:
        raise JobError(f"{error.filename} cannot be read: {error.strerror}.") from None
