"""Links the moved caches with the home's, so that a file is found under either name.

An image may have models baked into its home, and scripts copy weights to ~/.cache by hand.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from ...dispatch.caches import CACHES

_SHELVES = {
    *CACHES.values(),
    *(".cache/huggingface", ".cache/huggingface/hub", ".cache/huggingface/datasets"),
    *(".cache/torch", ".cache/torch/hub", ".cache/torch/hub/checkpoints"),
    *(".keras/datasets", ".keras/models"),
}
"""Folders that gain an entry with each download. They are rebuilt, and their entries linked."""
_NEVER_BAKED = (".cache/pip", ".cache/uv", ".cache/huggingface/xet")
"""These only save time, and a job fills them more than an image does."""
_LOGINS = (".cache/huggingface/token", ".cache/huggingface/stored_tokens")


def link_caches(variables: Mapping[str, str], home: Path, may_change_home: bool) -> None:
    """`variables` are those of the caches that have moved."""
    for variable, folder in variables.items():
        _link(CACHES[variable], home, Path(folder).parent, may_change_home)


def _link(name: str, home: Path, root: Path, may_change_home: bool) -> None:
    old, new = home / name, root / name
    # The job's user may have no home, or none that it can write to.
    with contextlib.suppress(OSError):
        is_placed = os.path.ismount(old) or (old.is_symlink() and old.exists())
        if name not in _SHELVES or is_placed:
            new.parent.mkdir(parents=True, exist_ok=True)
            new.symlink_to(old)
            return
        if new.is_symlink():  # The last job in this warm pool had it mounted.
            new.unlink()
        new.mkdir(parents=True, exist_ok=True)
        _forget_last_job(name, home, root)
        baked = {f"{name}/{each}" for each in os.listdir(old)} if old.exists() else set()
        below = {shelf for shelf in _SHELVES if os.path.dirname(shelf) == name}
        for child in (baked | below).difference(_NEVER_BAKED):
            _link(child, home, root, may_change_home and bool(baked))
        if may_change_home and not baked:
            if old.exists():
                old.rmdir()
            old.symlink_to(new)


def _forget_last_job(shelf: str, home: Path, root: Path) -> None:
    """A warm pool may hold its login, and links into an image that this job does not use."""
    for entry in (root / shelf).iterdir():
        name = f"{shelf}/{entry.name}"
        if name in _LOGINS or (entry.is_symlink() and entry.readlink() == home / name):
            entry.unlink()
