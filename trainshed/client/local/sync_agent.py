"""A stand-in for the agent with which SageMaker copies each host's checkpoint folder to S3.

As a program it takes the store and the hosts' folders, and works until its input closes. It runs
beside the hosts, as their user and with the image's Python, so it imports nothing of trainshed.
"""

from __future__ import annotations

import contextlib
import os
import random
import select
import shutil
import stat
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

UPLOADING, UPLOADED = ".sagemaker-uploading", ".sagemaker-uploaded"
FIRST_CHECKPOINT = "The first checkpoint is in the store."
_PASSED_OVER = (UPLOADING, UPLOADED, ".sagemaker-ignore")
_NOT_CHECKPOINTS = (".log", ".lock", ".csv", ".yaml", ".yml")
_PAUSE = 0.1
_LONGEST_WAIT_FOR_CALM = 4.0
# The job goes on writing, moving and deleting while the agent looks.
_CHANGED_MEANWHILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class Version(NamedTuple):
    size: int
    written: int


def versions_in(folder: Path) -> dict[str, Version]:
    """The files and links that the agent would copy, by their names below `folder`."""
    found = {}
    with contextlib.suppress(*_CHANGED_MEANWHILE), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(_PASSED_OVER):
                continue
            with contextlib.suppress(*_CHANGED_MEANWHILE):
                facts = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(facts.st_mode):
                    below = versions_in(Path(entry))
                    found.update({f"{entry.name}/{name}": below[name] for name in below})
                elif stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode):
                    found[entry.name] = Version(facts.st_size, facts.st_mtime_ns)
    return found


class Store:
    """What the hosts' one S3 prefix is to a real job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._draft = folder.with_name(f".{folder.name}.upload")

    def restore(self, disk: Path) -> None:
        disk.mkdir(exist_ok=True)
        for name in versions_in(self.folder):
            (disk / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.folder / name, disk / name, follow_symlinks=False)

    def put(self, disk: Path, name: str) -> None:
        """As in S3, the name has its old content until all of the new one has arrived."""
        self._draft.unlink(missing_ok=True)
        shutil.copy2(disk / name, self._draft, follow_symlinks=False)
        target = self.folder
        for part in Path(name).parts:
            if target.is_symlink() or target.is_file():
                target.unlink()
            target.mkdir(exist_ok=True)
            target /= part
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        self._draft.replace(target)

    def delete(self, name: str) -> None:
        folders = [self.folder / parent for parent in Path(name).parents][:-1]
        if any(folder.is_symlink() for folder in folders):
            return  # Another host has replaced the folder, and what the link names is not ours.
        with contextlib.suppress(*_CHANGED_MEANWHILE):
            (self.folder / name).unlink()
        for folder in folders:
            with contextlib.suppress(OSError):  # S3 has no empty folders.
                folder.rmdir()


class _Upload(NamedTuple):
    version: Version
    due: float
    is_settled: bool = False


_UNKNOWN = Version(-1, -1)
"""For a file that was being written: one more write in that tick of the clock would not show."""


class Agent:
    """One host's. Its disk began as a copy of the store, and no other agent has worked yet."""

    def __init__(self, disk: Path, store: Store, upload_seconds: Callable[[], float]) -> None:
        self._disk, self._store, self._upload_seconds = disk, store, upload_seconds
        self._stored = versions_in(store.folder)
        self.uploads: dict[str, _Upload] = {}
        """Those that are under way."""
        self.growing: set[str] = set()

    def look(self) -> None:
        """Passes deletions on at once, and begins an upload for each file that has changed."""
        found = versions_in(self._disk)
        for name in (self._stored.keys() | self.uploads.keys()) - found.keys():
            self.uploads.pop(name, None)
            if self._stored.pop(name, None):
                self._store.delete(name)
            self.mark(name, remove=(UPLOADING, UPLOADED))
        self.growing = set()
        for name, version in found.items():
            if upload := self.uploads.get(name):
                self.uploads[name] = _Upload(version, upload.due, version == upload.version)
                if version.size > upload.version.size:
                    self.growing.add(name)
            elif version != self._stored.get(name):
                self.uploads[name] = _Upload(version, time.monotonic() + self._upload_seconds())
                self.begin_upload(name)

    def begin_upload(self, name: str) -> None:
        # An earlier version's UPLOADED stays, since a job may meet both markers at once.
        self.mark(name, add=UPLOADING)

    def end_upload(self, name: str) -> None:
        self._store.put(self._disk, name)
        upload = self.uploads.pop(name)
        self._stored[name] = upload.version if upload.is_settled else _UNKNOWN
        self.mark(name, add=UPLOADED, remove=(UPLOADING,))

    def upload(self, everything: bool = False) -> None:
        """Ends the uploads that have taken their time."""
        now = time.monotonic()
        for name, upload in list(self.uploads.items()):
            if everything or (upload.due <= now and name not in self.growing):
                try:
                    self.end_upload(name)
                except OSError:
                    if versions_in(self._disk).get(name) == upload.version:
                        raise
                    return  # The job has moved or changed it, which the next look will show.

    def mark(self, name: str, add: str = "", remove: Sequence[str] = ()) -> None:
        if add:
            with contextlib.suppress(OSError):
                (self._disk / f"{name}{add}").touch(exist_ok=False)
        for marker in remove:
            with contextlib.suppress(OSError):
                (self._disk / f"{name}{marker}").unlink()


def sync(agents: Sequence[Agent], everything: bool = False) -> None:
    """All deletions come first, so that none undoes another host's upload of the same round."""
    for agent in agents:
        agent.look()
    for agent in agents:
        agent.upload(everything)


def _is_part_of_checkpoint(name: str) -> bool:
    """Trainers also keep their logs and options in the folder, and begin those at once."""
    return not name.endswith(_NOT_CHECKPOINTS) and ".tfevents." not in name


class _FirstCheckpoint:
    """Nothing says where a save ends, so this waits until the writing and uploading do."""

    def __init__(self) -> None:
        self._began: float | None = None

    def is_stored(self, agents: Sequence[Agent]) -> bool:
        is_uploading = any(_is_part_of_checkpoint(n) for each in agents for n in each.uploads)
        is_growing = any(_is_part_of_checkpoint(n) for each in agents for n in each.growing)
        if self._began is None:
            self._began = time.monotonic() if is_uploading else None
            return False
        # A job that saves all the time is never calm.
        is_overdue = time.monotonic() > self._began + _LONGEST_WAIT_FOR_CALM
        return not is_uploading or (is_overdue and not is_growing)


def main(store: Path, *disks: Path) -> None:
    # SageMaker promises no order, so a file that was written later may arrive sooner.
    agents = [Agent(disk, Store(store), lambda: random.uniform(0.5, 1.5)) for disk in disks]
    first: _FirstCheckpoint | None = _FirstCheckpoint()
    pause = _PAUSE
    while not select.select([sys.stdin], [], [], pause)[0]:
        began = time.process_time()
        sync(agents)
        # A folder of many files must not take a core from the training.
        pause = max(_PAUSE, 4 * (time.process_time() - began))
        if first and first.is_stored(agents):
            first = None
            with contextlib.suppress(BrokenPipeError):
                os.write(sys.stdout.fileno(), f"{FIRST_CHECKPOINT}\n".encode())
    sync(agents, everything=True)


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except OSError as error:
        sys.exit(str(error))
