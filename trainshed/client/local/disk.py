"""A run's use of the disk: its equal files share their room, and `clean` removes what is asked."""

import contextlib
import filecmp
import hashlib
import os
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

from ...contract.errors import JobError
from ...contract.layout import Layout
from ..source.files import os_errors
from .channels import remove_folder
from .containers import Containers
from .folder import RunFolder, files_in

Extent = Literal["copies", "checkpoints", "everything"]
_SMALLEST_SHARED = 2**20
_MOST_COMPARED = 8
"""Of the files of one size. Shards are often equally long, and mostly differ from the start."""


def share_equal_files(folder: RunFolder) -> None:
    """Makes hard links of large copies, so that every path stays. The store's files keep their
    own times, by which a script may find its newest checkpoint."""
    originals: dict[int, list[Path]] = defaultdict(list)
    for path in _large_files([folder.checkpoints]):
        originals[path.stat().st_size].append(path)
    hosts = _hosts(folder.path)
    places = [place for host in hosts for place in (host.checkpoints, host.model, host.output_data)]
    draft = folder.path / ".link"
    for path in _large_files([*places, folder.output]):
        peers = originals[path.stat().st_size]
        likeliest = sorted(peers, key=lambda peer: _likeness(peer, path), reverse=True)
        same = next((peer for peer in likeliest[:_MOST_COMPARED] if _are_equal(peer, path)), None)
        if not same:
            peers.append(path)
        elif not same.samefile(path):
            with contextlib.suppress(OSError):  # Some disks have no hard links.
                draft.unlink(missing_ok=True)
                os.link(same, draft)
                draft.replace(path)


def clean_run(folder: RunFolder, extent: Extent, dry_run: bool) -> int:
    """Returns the bytes freed. It raises JobError if the run may still be going."""
    folder.facts()
    if folder.has_command():
        raise JobError("It is still running.")
    with contextlib.ExitStack() as stack, os_errors("It cannot be cleaned"):
        stack.enter_context(folder.claimed())
        _check_has_ended(folder)
        doomed = _doomed(folder, extent)
        freed = _bytes_freed(doomed)
        for path in () if dry_run else doomed:
            _remove(path)
        if extent == "everything" and not dry_run:
            for path in folder.own_files:
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # What is left in it is the user's.
                folder.path.rmdir()
    return freed


def checkpoint_bytes(folder: RunFolder) -> int:
    return _bytes_freed(_checkpoints(folder))


def _check_has_ended(folder: RunFolder) -> None:
    """A killed command leaves its hosts running. Local processes would have kept the lock."""
    facts = folder.facts()
    if "exit_code" in facts or facts.get("engine") == "processes":
        return
    if "engine" not in facts:  # Version 0.1.0 took no lock.
        raise JobError("It has no exit code, so it may still be running.")
    if Containers().running_in(folder):
        raise JobError("Its command has gone, but its containers are still running.")


def _doomed(folder: RunFolder, extent: Extent) -> list[Path]:
    """No link is among them, and none leads to any of them."""
    paths = [folder.downloads, folder.channel_changes]
    if extent == "everything":
        paths += [*folder.results, folder.checkpoints, folder.earlier]
    else:
        paths += _checkpoints(folder) if extent == "checkpoints" else _stored_already(folder)
        for attempt in _attempts(folder):
            paths += _packed_already(attempt)
            for host in _hosts(attempt):
                paths += host.data.glob("*")
                paths += [marker.parent for marker in host.root.glob("python/pyvenv.cfg")]
    return [path for path in paths if path.exists() and path.resolve() == path]


def _attempts(folder: RunFolder) -> list[Path]:
    earlier = sorted(folder.earlier.glob("*"))
    return [folder.path, *(path for path in earlier if path.resolve() == path)]


def _hosts(attempt: Path) -> list[Layout]:
    return [Layout(tree) for tree in sorted(RunFolder(attempt).trees.glob("*"))]


def _checkpoints(folder: RunFolder) -> list[Path]:
    disks = [host.checkpoints for attempt in _attempts(folder) for host in _hosts(attempt)]
    return [path for path in (folder.checkpoints, *disks) if path.resolve() == path]


def _stored_already(folder: RunFolder) -> Iterator[Path]:
    """The hosts' checkpoint files that the store has too."""
    for disk in _checkpoints(folder):
        for name, path in files_in(disk).items() if disk != folder.checkpoints else ():
            stored = folder.checkpoints / name
            if stored.is_file() and stored.resolve() == stored and _are_equal(stored, path):
                yield path


def _packed_already(attempt: Path) -> list[Path]:
    """The hosts' model files that model.tar.gz has too, if it can be read to its end."""
    files = [item for host in _hosts(attempt) for item in files_in(host.model).items()]
    if not files:
        return []
    packed = {}
    try:
        with tarfile.open(RunFolder(attempt).model_archive) as archive:
            for member in archive:
                if (member.isfile() or member.islnk()) and (file := archive.extractfile(member)):
                    packed[member.name] = _digest(file)
    except (tarfile.TarError, EOFError, zlib.error, OSError):
        return []
    copies = []
    for name, path in files:
        if name in packed and not path.is_symlink():
            with path.open("rb") as file:
                copies += [path] if _digest(file) == packed[name] else []
    return copies


def _digest(file: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.digest()


def _are_equal(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def _likeness(first: Path, second: Path) -> tuple[bool, bool]:
    return first.name == second.name, first.parent.name == second.parent.name


def _large_files(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        for path in files_in(folder).values():
            if path.resolve() == path and path.stat().st_size >= _SMALLEST_SHARED:
                yield path


def _bytes_freed(paths: Iterable[Path]) -> int:
    """A file's room is freed only when its last hard link goes."""
    files = {file for path in paths for file in (path, *files_in(path).values())}
    facts = [file.lstat() for file in files if file.is_file() and not file.is_symlink()]
    links = Counter(each.st_ino for each in facts)
    sizes = {each.st_ino: each.st_size for each in facts if links[each.st_ino] == each.st_nlink}
    return sum(sizes.values())


def _remove(path: Path) -> None:
    if path.is_dir():
        remove_folder(path)
    else:
        path.unlink(missing_ok=True)
    if path.exists():
        raise JobError(f"{path} cannot be removed. Its files may belong to root.")
