"""Gives each host its channels: as FIFOs in Pipe mode, or else as folders that it may change.

A folder holds the files that `submit` would upload. A small channel is copied. A large one is lent
by the engine: whole if it can be, and otherwise as a link for each of its larger files.
"""

import contextlib
import errno
import gzip
import itertools
import os
import shutil
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from ..jobfile.rehearsal import Rehearsal
from ..jobfile.schema import ChannelSource
from ..source.files import Files, os_errors, total_bytes
from ..terminal import say
from .folder import RunFolder
from .lenders import Lender

MOST_BYTES_COPIED = 500 * 10**6
MOST_FILES_COPIED = 10_000
"""Both are for all hosts together."""
_RECORDIO_MAGIC = 0xCED7230A


@contextlib.contextmanager
def channel_folders(
    rehearsal: Rehearsal, folder: RunFolder, listings: Mapping[str, Files], lender: Lender
) -> Iterator[None]:
    """As on SageMaker, what a job writes in a channel ends with its host."""
    try:
        with os_errors("The hosts' channels cannot be set up"):
            _make(rehearsal, folder, listings, lender)
        yield
    finally:
        for host in rehearsal.hosts:
            remove_folder(folder.layout(host).data)
        remove_folder(folder.channel_changes)


@contextlib.contextmanager
def feeding(
    rehearsal: Rehearsal, folder: RunFolder, listings: Mapping[str, Files], problems: list[str]
) -> Iterator[None]:
    """Until the block ends. A pipe that could not be given all of its data adds to `problems`."""
    ended = threading.Event()
    for host in rehearsal.hosts:
        for name, channel in rehearsal.channels_of(host).items():
            if channel.mode == "Pipe":
                base = folder.layout(host).data / name
                os.mkfifo(f"{base}_0")
                files = rehearsal.share_of(host, name, listings[name])
                arguments = (base, files, channel, ended, problems)
                threading.Thread(target=_feed, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def make_read_only(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o555 if path.is_dir() else 0o444)


def _make(
    rehearsal: Rehearsal, folder: RunFolder, listings: Mapping[str, Files], lender: Lender
) -> None:
    writable: dict[Path, Path] = {}
    read_only: dict[Path, Path] = {}
    remove_folder(folder.channel_changes)  # A command that was killed has left it.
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


def remove_folder(top: Path) -> None:
    """Also where its folders have been made read-only."""
    if top.is_symlink():
        return
    for parent, folders, _ in os.walk(top):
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


def _feed(
    base: Path, files: Files, channel: ChannelSource, ended: threading.Event, problems: list[str]
) -> None:
    for epoch in itertools.count():
        descriptor = _await_reader(f"{base}_{epoch}", ended)
        if descriptor is None:
            return
        # A reader may close an epoch early.
        with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
            path = Path(f"{base}_{epoch + 1}")
            try:
                os.mkfifo(path)
                for path in files.values():
                    _send(path, pipe, channel)
            except BrokenPipeError:
                raise
            except (OSError, EOFError, zlib.error) as error:
                # Before the pipe closes, which the job takes for the end of its data.
                problems.append(f"The pipe of channel {base.name} ended early, at {path}: {error}")
                say(problems[-1])


def _await_reader(pipe: str, ended: threading.Event) -> int | None:
    while not ended.is_set():
        try:
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                return None  # The job has removed it.
            ended.wait(0.05)
        else:
            os.set_blocking(descriptor, True)
            return descriptor
    return None


def _send(path: Path, pipe: BinaryIO, channel: ChannelSource) -> None:
    with gzip.open(path) if channel.compression == "Gzip" else path.open("rb") as content:
        if channel.record_wrapper == "RecordIO":
            record = content.read()
            pipe.write(struct.pack("<II", _RECORDIO_MAGIC, len(record)))
            pipe.write(record + bytes(-len(record) % 4))
        else:
            shutil.copyfileobj(content, pipe)
