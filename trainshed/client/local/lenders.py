"""Lends hosts the large files of their channels. No write of a host's reaches the originals."""

import hashlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from docker.types import DriverConfig, Mount

from ...contract.errors import JobError
from ...contract.layout import Layout
from ..source.files import amount
from ..terminal import say

_INSIDE = Path("/opt/trainshed-data")
_MOST_MOUNTS = 64
_OPTION_SYNTAX = set(',:"\\')


class _Lent(NamedTuple):
    source: Path
    target: Path
    is_overlay: bool


class DataMounts:
    """For containers, which need no copy."""

    def __init__(self, changes: Path, can_mount: Callable[[list[Mount]], bool]) -> None:
        """The kernel copies a file to `changes` when a host opens it for writing."""
        self._changes, self._can_mount = changes, can_mount
        self.channels: dict[str, _Lent] = {}
        """Those that are lent whole."""
        self._link_targets: list[_Lent] = []

    def lend_folder(self, folder: Path, channel: str, is_writable: bool) -> bool:
        """Makes the folder the channel of every host that has it, if the engine can."""
        if is_writable and not self._can_overlay([folder]):
            return False
        self.channels[channel] = _Lent(folder, Layout().data / channel, is_writable)
        return True

    def lend_files(self, files: Collection[Path], is_writable: bool) -> dict[Path, Path]:
        """For each file, the path at which the hosts find it."""
        parents = {file.parent for file in files}
        sources = covering_folders(parents)
        has_overlays = is_writable and bool(sources) and self._can_overlay(sources)
        inside: dict[Path, Path] = {}
        for source in sources:
            target = _INSIDE / str(len(self._link_targets))
            below = [parent for parent in parents if parent.is_relative_to(source)]
            inside |= {parent: target / parent.relative_to(source) for parent in below}
            # An overlay does not show the disks that are mounted below its folder.
            is_one_disk = len({folder.stat().st_dev for folder in (source, *below)}) == 1
            self._link_targets.append(_Lent(source, target, has_overlays and is_one_disk))
        return {file: inside[file.parent] / file.name for file in files}

    def for_host_with(self, channels: Collection[str]) -> list[Mount]:
        whole = [lent for name, lent in self.channels.items() if name in channels]
        return [self._mount(lent) for lent in whole + self._link_targets]

    def _can_overlay(self, sources: list[Path]) -> bool:
        """An engine in a virtual machine, such as Docker Desktop, does not find the folders."""
        if _OPTION_SYNTAX.intersection("".join(map(str, (self._changes, *sources)))):
            return False
        trials = (_Lent(source, _INSIDE / str(n), True) for n, source in enumerate(sources))
        return self._can_mount([self._mount(lent) for lent in trials])

    def _mount(self, lent: _Lent) -> Mount:
        if not lent.is_overlay:
            return bind(lent.source, lent.target, read_only=True)
        self._changes.mkdir(exist_ok=True)
        upper, work = (tempfile.mkdtemp(dir=self._changes) for _ in range(2))
        os.chmod(upper, 0o755)  # It gives the overlay's top folder its mode.
        folders = f"lowerdir={lent.source},upperdir={upper},workdir={work}"
        driver = DriverConfig("local", {"type": "overlay", "device": "overlay", "o": folders})
        return Mount(str(lent.target), None, driver_config=driver, no_copy=True)


def bind(source: Path, target: Path, read_only: bool = False) -> Mount:
    return Mount(str(target), str(source), type="bind", read_only=read_only)


def covering_folders(folders: set[Path]) -> list[Path]:
    """Few enough to mount, which hold all of `folders`. A channel's links may lead anywhere."""
    tops = {folder for folder in folders if folders.isdisjoint(folder.parents)}
    while len(tops) > _MOST_MOUNTS:
        below = Counter(parent for folder in tops for parent in folder.parents)
        shared = [parent for parent, count in below.items() if count > 1]
        depth = max(len(parent.parts) for parent in shared)
        joined = {parent for parent in shared if len(parent.parts) == depth}
        tops = joined | {folder for folder in tops if joined.isdisjoint(folder.parents)}
    return sorted(tops)


class KeptCopies:
    """For local processes, which have no read-only mounts: one lasting copy for all runs."""

    def lend_folder(self, folder: Path, channel: str, is_writable: bool) -> bool:
        return False

    def lend_files(self, files: Collection[Path], is_writable: bool) -> dict[Path, Path]:
        """A file that this user cannot write to stands for itself."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        folder = cache / "trainshed" / "channels"
        copies = {file: _place(file, folder) for file in files if os.access(file, os.W_OK)}
        if stale := [file for file, copy in copies.items() if not _is_current(copy, file)]:
            size = sum(file.stat().st_size for file in stale)
            needed = amount(len(stale), size)
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if size > shutil.disk_usage(folder).free:
                raise JobError(
                    f"{folder} has no room for a copy of the channels ({needed}). Set "
                    "XDG_CACHE_HOME to a larger disk, or make the files read-only: then they "
                    "need no copy."
                )
            say(f"Copying {needed} of data to {folder}, for later runs too.")
            for file in stale:
                _copy(file, copies[file])
        return {file: copies.get(file, file) for file in files}


Lender = DataMounts | KeptCopies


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
