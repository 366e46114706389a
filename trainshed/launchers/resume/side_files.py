"""The files that a script's callbacks write during a fit, such as its best weights.

New hosts lack them, and the steps that wrote them are not repeated. So a checkpoint carries them.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...checkpoints.manifests import MARKERS
from .worker import is_kept, warn

_MOST_FILES = 10_000
_LEAST_BUDGET = 2**30
_INDEX = "index.json"
_PASSED_OVER = re.compile(r"\..*|__pycache__|.*\.egg-info|checkpoint-\d+|wandb|trainshed")
"""The Trainer's checkpoints are large, and the few that matter are asked for by name."""


class SideFiles:
    def __init__(self) -> None:
        self._since = time.time() - 0.02  # Files are stamped by a coarser clock.
        self._inherited: set[Path] = set()
        self._watched = [Path(os.environ[name]) for name in ("SM_MODEL_DIR", "SM_OUTPUT_DATA_DIR")]
        self._watched.append(Path(os.environ["SM_SOURCE_DIR"]))

    def watch(self, folder: str | os.PathLike[str]) -> None:
        self._watched.append(Path(os.path.abspath(folder)))

    def save(self, folder: Path, needed: Iterable[Path], size_of_state: int) -> None:
        """Takes all that are `needed`, and of the others the newest, up to a limit."""
        paths = [Path(os.path.abspath(path)) for path in needed]
        budget = max(_LEAST_BUDGET, 2 * size_of_state)
        for path, size in self._written():
            if path in paths:
                continue
            if size > budget:
                warn("The script writes more files than a checkpoint can carry to new hosts.")
            else:
                budget -= size
                paths.append(path)
        index = {}
        for number, path in enumerate(paths):
            folder.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(path, folder / str(number))
                index[number] = str(path)
        if index:
            (folder / _INDEX).write_text(json.dumps(index))

    def restore(self, folder: Path) -> None:
        """Only what is missing, so that nothing of the script's own is overwritten."""
        if not (folder / _INDEX).exists():
            return
        for number, name in json.loads((folder / _INDEX).read_text()).items():
            path = Path(name)
            self._inherited.add(path)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(f".{path.name}.{os.getpid()}.sagemaker-ignore")
                shutil.copyfile(folder / number, partial)
                partial.replace(path)

    def _written(self) -> list[tuple[Path, int]]:
        """With their sizes, the newest first. What is in the checkpoint folder is kept anyway."""
        found = {
            path: status
            for folder in self._watched
            for path, status in files_in(folder)
            if (status.st_mtime >= self._since or path in self._inherited) and not is_kept(path)
        }
        newest_first = sorted(found, key=lambda path: found[path].st_mtime, reverse=True)
        return [(path, found[path].st_size) for path in newest_first]


def files_in(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The first so many, in the order of their names."""
    for path in itertools.islice(_walk(folder), _MOST_FILES):
        try:
            status = path.stat()
        except OSError:
            continue
        if stat.S_ISREG(status.st_mode) and not path.name.endswith(MARKERS):
            yield path, status


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _PASSED_OVER.fullmatch(name))
        yield from (Path(parent, name) for name in sorted(names))
