"""Which of a run's checkpoints stay on the hosts' disks.

SageMaker's sync agent uploads in its own time, but passes every deletion on to S3. So the one that
S3 is known to have must stay until a later one is there, and yet the disk must not fill.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .manifests import (
    FIRST_RUN,
    MANIFEST,
    MARKERS,
    UPLOADED,
    UPLOADING,
    Checkpoint,
    Fault,
    Manifest,
    names_in,
)
from .team import Team

MOST_KEPT = 5
_UPLOAD_SECONDS = 600
_UPLOAD_BYTES_A_SECOND = 10e6
"""Where no markers tell, an upload is given both that time and this speed."""


@dataclass
class _Upload:
    """What the hosts' disks show of a checkpoint's way to S3."""

    sizes: dict[str, int] = field(default_factory=dict)
    """Of its files and their markers, by name."""
    age: float = 0
    """Of its manifest, in seconds."""

    @property
    def has_markers(self) -> bool:
        return any(name.endswith(MARKERS) for name in self.sizes)

    @property
    def is_under_way(self) -> bool:
        return any(name.endswith(UPLOADING) for name in self.sizes)

    @property
    def is_overdue(self) -> bool:
        """Whether it has had all the time that it could need."""
        return self.age > _UPLOAD_SECONDS + sum(self.sizes.values()) / _UPLOAD_BYTES_A_SECOND

    def has_sent(self, names: Iterable[str]) -> bool:
        return not self.is_under_way and all(name + UPLOADED in self.sizes for name in names)


class Retention:
    """All ranks decide alike, since one host's deletion takes a file from every host."""

    def __init__(
        self, found: Iterable[Checkpoint], team: Team, warn: Callable[[str], None]
    ) -> None:
        """`found` are the run's at the start, the newest first."""
        self._team, self._warn = team, warn
        self._own: list[Checkpoint] = []
        """All that may ever be deleted."""
        self._whole: list[Checkpoint] = []
        """Those of them that can be resumed, the oldest first."""
        for checkpoint in found:
            # There are more only where deletions never reached S3. Those need not be read.
            if len(self._whole) > MOST_KEPT:
                self._own.append(checkpoint)
            elif not checkpoint.flaw:
                self._own.append(checkpoint)
                self._whole.insert(0, checkpoint)
            elif checkpoint.flaw.fault is Fault.INCOMPLETE:
                self._own.append(checkpoint)
        self._resumed = self.newest
        self._stored: Checkpoint | None = None
        """The newest that has been seen to be in S3."""
        self._uploads: dict[Checkpoint, _Upload] = {}
        self._has_markers = self._is_behind = False

    @property
    def newest(self) -> Checkpoint | None:
        return self._whole[-1] if self._whole else None

    @property
    def has_fallback(self) -> bool:
        """Whether a job would find a checkpoint, if the next were cut off."""
        if not self._has_markers:  # There may be no agent, and then the disk itself is the store.
            return bool(self._whole)
        return self._stored is not None or any(_manifest(c).had_fallback for c in self._whole)

    def add(self, checkpoint: Checkpoint) -> None:
        self._own.append(checkpoint)
        self._whole.append(checkpoint)

    def prune(self) -> None:
        if not (newest := self.newest):
            return
        self._follow_uploads()
        self._warn_if_behind()
        # Since the oldest goes only once a later one is stored, S3 has it if it has any.
        needed = {newest, self._stored or self._whole[0]}
        spares = [each for each in self._spares() if each not in needed]
        del spares[MOST_KEPT - len(needed) :]
        self._delete_all_but({*needed, *spares})
        while spares and not all(self._team.on_each_host(lambda: _has_room_for(newest)).values()):
            spares.pop()
            self._delete_all_but({*needed, *spares})

    def _after(self, earlier: Checkpoint | None) -> list[Checkpoint]:
        return [each for each in self._whole if not earlier or each.number > earlier.number]

    def _follow_uploads(self) -> None:
        self._uploads = {checkpoint: _Upload() for checkpoint in self._own}
        for seen in self._team.on_each_host(lambda: list(map(_look_at, self._own))).values():
            for upload, on_host in zip(self._uploads.values(), seen, strict=True):
                upload.sizes |= on_host.sizes
                upload.age = max(upload.age, on_host.age)
        self._has_markers |= any(upload.has_markers for upload in self._uploads.values())
        for checkpoint in self._after(self._stored):
            upload = self._uploads[checkpoint]
            names = (*checkpoint.files, MANIFEST)
            if upload.has_sent(names) if self._has_markers else upload.is_overdue:
                self._stored = checkpoint

    def _warn_if_behind(self) -> None:
        stored = self._stored or self._resumed
        waiting = (self._uploads[each] for each in self._after(stored))
        is_behind = self._has_markers and any(upload.is_overdue for upload in waiting)
        if is_behind and not self._is_behind:
            self._warn(
                "The upload of checkpoints is far behind. An interruption would go back to "
                f"{stored.folder.name if stored else 'the beginning'}."
            )
        self._is_behind = is_behind

    def _spares(self) -> list[Checkpoint]:
        """What is worth keeping besides the newest and one in S3, the most valuable first."""
        waiting = self._after(self._stored)
        # It was probably restored from S3, which leaves no markers.
        resumed = [each for each in waiting if each is self._resumed]
        # If each made way for the next, a slow agent would never finish any.
        next_up = [each for each in self._after(self._resumed) if each in waiting][:1]
        under_way = [each for each in self._whole if self._uploads[each].is_under_way]
        return list(dict.fromkeys([*resumed, *next_up, *self._whole[-2:], *under_way]))

    def _delete_all_but(self, kept: set[Checkpoint]) -> None:
        def delete() -> set[int]:
            """Returns the numbers of those that are still there."""
            for checkpoint in self._own:
                # What is left of the very first save shows that no later one was relied on yet.
                is_evidence = checkpoint.number == FIRST_RUN and not self._stored
                if checkpoint not in kept and not is_evidence:
                    shutil.rmtree(checkpoint.folder, ignore_errors=True)
            return {each.number for each in self._own if os.path.lexists(each.folder)}

        left = set().union(*self._team.on_each_host(delete).values())
        self._whole = [each for each in self._whole if each in kept]
        self._own = [each for each in self._own if each in kept or each.number in left]


def _manifest(whole: Checkpoint) -> Manifest:
    assert isinstance(whole.manifest, Manifest)
    return whole.manifest


def _look_at(checkpoint: Checkpoint) -> _Upload:
    """On this host's disk."""
    upload = _Upload()
    for name in names_in(checkpoint.folder):
        with contextlib.suppress(OSError):  # Markers vanish.
            status = (checkpoint.folder / name).stat()
            upload.sizes[name] = status.st_size
            if name == MANIFEST:
                upload.age = time.time() - status.st_mtime
    return upload


def _has_room_for(checkpoint: Checkpoint) -> bool:
    """For another like it, on this host. That is room for the finished model too."""
    sizes = _look_at(checkpoint).sizes
    size = sum(sizes.get(name, 0) for name in checkpoint.files)
    try:
        return shutil.disk_usage(checkpoint.folder).free > 1.1 * size
    except OSError:
        return True
