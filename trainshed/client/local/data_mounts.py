"""Shows containers the large files of their channels, without a copy and without a way back."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from docker.types import DriverConfig, Mount

from ...contract.layout import Layout

_INSIDE = Path("/opt/trainshed-data")
_MOST_MOUNTS = 64
_OPTION_SYNTAX = set(',:"\\')


class _Lent(NamedTuple):
    source: Path
    target: Path
    is_overlay: bool


class DataMounts:
    def __init__(self, changes: Path, can_mount: Callable[[list[Mount]], bool]) -> None:
        """The kernel copies a file to `changes` when a host opens it for writing."""
        self._changes, self._can_mount = changes, can_mount
        self.channels: dict[str, _Lent] = {}
        """Those that are lent whole."""
        self._link_targets: list[_Lent] = []

    def lend_folder(self, folder: Path, channel: str, is_writable: bool) -> bool:
        if is_writable and not self._can_overlay([folder]):
            return False
        self.channels[channel] = _Lent(folder, Layout().data / channel, is_writable)
        return True

    def lend_files(self, files: Collection[Path], is_writable: bool) -> dict[Path, Path]:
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
