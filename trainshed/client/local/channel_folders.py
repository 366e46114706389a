"""Makes each host's channel folders, which it may change while the user's own stay as they are.

A folder holds the files that `submit` would upload. A small channel is copied. A large one is lent
by the engine: whole if it can be, and otherwise as a link for each of its larger files.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from ...contract.errors import JobError
from ...contract.layout import Layout
from ..jobfile.rehearsal import Rehearsal
from ..source.files import Files, total_bytes
from .folder import RunFolder

MOST_BYTES_COPIED = 500 * 10**6
MOST_FILES_COPIED = 10_000
"""Both are for all hosts together."""


class Lender(Protocol):
    """No write of a host's ever reaches what is lent."""

    def lend_folder(self, folder: Path, channel: str, is_writable: bool) -> bool:
        """Makes the folder the channel of every host that has it, if the engine can."""

    def lend_files(self, files: Collection[Path], is_writable: bool) -> Mapping[Path, Path]:
        """For each file, the path at which the hosts find it."""


@contextlib.contextmanager
def channel_folders(
    rehearsal: Rehearsal, folder: RunFolder, listings: Mapping[str, Files], lender: Lender
) -> Iterator[None]:
    """As on SageMaker, what a job writes in a channel ends with its host."""
    try:
        _make(rehearsal, folder, listings, lender)
        yield
    finally:
        for host in rehearsal.hosts:
            _remove(folder.layout(host).data)
        _remove(folder.channel_changes)


def read_only_folders(rehearsal: Rehearsal, host: str, layout: Layout) -> list[Path]:
    channels = rehearsal.channels_of(host).items()
    return [layout.data / name for name, channel in channels if channel.is_read_only]


def make_read_only(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        os.chmod(parent, 0o555)
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o444)


def _make(
    rehearsal: Rehearsal, folder: RunFolder, listings: Mapping[str, Files], lender: Lender
) -> None:
    writable: dict[Path, Path] = {}
    read_only: dict[Path, Path] = {}
    try:
        _remove(folder.channel_changes)  # A command that was killed has left it.
        for name, channel in rehearsal.file.channels.items():
            if channel.mode == "Pipe":
                continue
            readers = [host for host in rehearsal.hosts if name in rehearsal.channels_of(host)]
            files, top = listings[name], (channel.local or folder.downloads / name).resolve()
            is_lent = (
                not (rehearsal.copies_channels or channel.sharded)
                and _is_large(files, copies=len(readers))
                and top.is_dir()
                and _is_all_of(top, files)
                and lender.lend_folder(top, name, not channel.is_read_only)
            )
            sources = read_only if channel.is_read_only else writable
            for host in readers:
                (place := folder.layout(host).data / name).mkdir()
                share = {} if is_lent else rehearsal.share_of(host, name, files)
                sources.update({place / file: path for file, path in share.items()})
        sources = writable | read_only
        for parent in {target.parent for target in sources}:
            parent.mkdir(parents=True, exist_ok=True)
        copied = set(sources if rehearsal.copies_channels else _smallest(sources))
        for target in copied:
            shutil.copyfile(sources[target], target)
        for part, is_writable in ((writable, True), (read_only, False)):
            linked = {target: path for target, path in part.items() if target not in copied}
            real = {path: path.resolve() for path in set(linked.values())}
            lent = lender.lend_files(set(real.values()), is_writable)
            for target, path in linked.items():
                target.symlink_to(lent[real[path]])
    except OSError as error:
        raise JobError(f"The hosts' channels cannot be set up: {error}.") from None


def _is_large(files: Files, copies: int) -> bool:
    is_many = len(files) * copies > MOST_FILES_COPIED
    return is_many or total_bytes(files) * copies > MOST_BYTES_COPIED


def _is_all_of(top: Path, files: Files) -> bool:
    """Whether the folder is right as it stands: no link, nothing left out, and all on one disk."""
    count, folders, disk = 0, [top], top.stat().st_dev
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_symlink() or (entry.is_dir() and entry.stat().st_dev != disk):
                    return False
                if entry.is_dir():
                    folders.append(Path(entry))
                else:
                    count += 1
    return count == len(files)


def _remove(top: Path) -> None:
    """Also where its folders have been made read-only."""
    for parent, folders, _ in () if top.is_symlink() else os.walk(top):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                with contextlib.suppress(OSError):
                    folder.chmod(0o755)
    shutil.rmtree(top, ignore_errors=True)


def _smallest(sources: Mapping[Path, Path]) -> list[Path]:
    """Indexes, labels and settings are what a job may write again, and those are small."""
    sizes = {path: path.stat().st_size for path in set(sources.values())}
    chosen, total = [], 0
    for target in sorted(sources, key=lambda each: sizes[sources[each]])[:MOST_FILES_COPIED]:
        total += sizes[sources[target]]
        if total > MOST_BYTES_COPIED:
            break
        chosen.append(target)
    return chosen
