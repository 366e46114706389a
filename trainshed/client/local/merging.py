"""Puts the hosts' files under one set of names, as SageMaker does, and finds what that loses."""

import filecmp
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..source.files import Files

_MOST_NAMED = 3


class Merged(NamedTuple):
    files: Files
    """Each name has the file of the first host that wrote it."""
    clashes: list[str]


def merge(hosts: Iterable[Files]) -> Merged:
    files: dict[str, Path] = {}
    clashes = set()
    for own in hosts:
        for name, path in own.items():
            if not _are_alike(files.setdefault(name, path), path):
                clashes.add(name)
    # One host's file may have the name of another's folder.
    for name in files.keys() & {str(parent) for each in files for parent in Path(each).parents}:
        clashes.add(name)
        del files[name]
    return Merged(files, sorted(clashes))


def clash_warning(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return (
        f"hosts wrote different content to {len(names):,} name{'s' * (len(names) > 1)}, and "
        f"SageMaker keeps any one host's: {', '.join(map(repr, names[:_MOST_NAMED]))}{more}."
    )


def files_in(folder: Path) -> Files:
    """Links count as files, and are never followed."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for name in sorted(folders + files):
            path = Path(parent, name)
            if path.is_symlink() or path.is_file():
                found[path.relative_to(folder).as_posix()] = path
    return found


def _are_alike(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        return first.is_symlink() == second.is_symlink() and first.readlink() == second.readlink()
    return first == second or filecmp.cmp(first, second, shallow=False)
