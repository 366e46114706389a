"""Hands the frameworks' fits to launchers/resume, if auto_resume is on."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

VARIABLE = "JOB_AUTO_RESUME"
FOLDER = "trainshed-resume"
TESTED = {
    "transformers": ("4.57", "5.27"),
    "lightning": ("2.6",),
    "pytorch_lightning": ("2.6",),
    "keras": ("3.16",),
    "tf_keras": ("2.22",),
}
"""The hooks reach into each framework's loop, so any other release is left alone."""

loaded_files: list[str] = []
"""From which the script has loaded a model, as one does that resumes by itself."""
_listdir, _scandir = os.listdir, os.scandir


def watch_trainer(trainer: Any) -> None:
    _watch(trainer.Trainer, "train", "trainer")


def watch_lightning(trainer: Any) -> None:
    _watch(trainer.Trainer, "fit", "lightning")
    modules = sys.modules.get(trainer.__name__.replace("trainer.trainer", "core.module"))
    _watch_loads(modules, "_load_from_checkpoint")


def watch_keras(models: Any) -> None:
    _watch(models.Model, "fit", "keras")
    _watch_loads(models.saving_api, "load_model")
    _watch_loads(models.saving_api, "load_weights")


def _watch(owner: Any, name: str, hooks: str) -> None:
    if VARIABLE not in os.environ:
        return
    import functools
    import importlib

    original, package = getattr(owner, name), owner.__module__.partition(".")[0]

    @functools.lru_cache(maxsize=None)  # noqa: UP033 - Python 3.8 has no functools.cache.
    def find_hooks() -> Any:
        obstacle = _obstacle(package)
        try:
            if not obstacle:
                return importlib.import_module(f"trainshed.launchers.resume.{hooks}")
        except ImportError as error:
            obstacle = str(error)
        _warn(f"auto_resume cannot keep the work of {owner.__name__}.{name}: {obstacle}.")
        return None

    @functools.wraps(original)
    def watched(*arguments: Any, **options: Any) -> Any:
        if module := find_hooks():
            return module.fit(original, *arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, watched)


def _watch_loads(module: Any, name: str) -> None:
    if VARIABLE not in os.environ:
        return
    import functools

    load = getattr(module, name)

    @functools.wraps(load)
    def watched(*arguments: Any, **options: Any) -> Any:
        result = load(*arguments, **options)
        paths = (v for v in (*arguments, *options.values()) if isinstance(v, (str, os.PathLike)))
        loaded_files.extend(os.path.abspath(path) for path in paths)
        return result

    setattr(module, name, watched)


def _obstacle(package: str) -> str | None:
    version = getattr(sys.modules[package], "__version__", "of an unknown version")
    if sys.version_info < (3, 10):  # noqa: UP036
        return "it needs Python 3.10 or newer"
    if ".".join(version.split(".")[:2]) not in TESTED[package]:
        tested = " and ".join(TESTED[package])
        return f"it was tested with {package} {tested}, and the script has {version}"
    return None


def _warn(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"trainshed: Warning: {text}", file=sys.stderr)
        with open(f"{os.environ['PYTHON_PROBE_PREFIX']}.warnings", "a") as file:
            print(text, file=file)


def hide_checkpoints() -> None:
    """Scripts take a checkpoint folder that is not empty for one that holds their own."""
    os.listdir, os.scandir = _list_others, _scan_others
    os.supports_fd.update([_list_others, _scan_others])


def _list_others(path: Any = ".") -> list[Any]:
    return [name for name in _listdir(path) if name != FOLDER or not _holds_ours(path)]


def _scan_others(path: Any = ".") -> Any:
    if not _holds_ours(path):
        return _scandir(path)
    with _scandir(path) as entries:
        return _Entries(iter([entry for entry in entries if entry.name != FOLDER]))


def _holds_ours(path: Any) -> bool:
    """Never for a descriptor, so that shutil.rmtree still removes everything."""
    is_text = isinstance(path, (str, os.PathLike)) and isinstance(os.fspath(path), str)
    return is_text and os.path.isdir(os.path.join(path, FOLDER))


class _Entries:
    """As os.scandir returns them."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __next__(self) -> Any:
        return next(self._entries)

    def __iter__(self) -> _Entries:
        return self

    def close(self, *_: object) -> None:
        pass

    __enter__, __exit__ = __iter__, close
