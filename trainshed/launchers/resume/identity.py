"""Which of a script's fits this is, and what it is made from.

Nothing here calls a data set's own code, which might draw random numbers or use up a stream.
"""

import ast
import enum
import functools
import hashlib
import inspect
import itertools
import json
import linecache
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from ...checkpoints.manifests import in_threads
from ...checkpoints.recipes import digest
from .side_files import files_in
from .worker import orders, own_file

_SOURCES = (".py", ".sh", ".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin", ".txt")
_SHARED_FILE_SYSTEMS = ("lustre", "nfs", "nfs4")
_WHOLE_BYTES = 2**28
"""Files and arrays are read whole up to this size, and sampled beyond it."""
_SAMPLES = 500
_DEEPEST = 6
_CHOSEN_SEEDS = 2**20
"""A larger seed probably comes from the clock, and differs in each run."""
_NO_BEARING = re.compile(
    r"^(log|logging|save|hub|push|report|do|resume|disable|ddp)_|workers|num_proc|rank$|verbose"
)


def name_of_fit() -> str:
    """The same in every attempt, even if the script then skips the folds that it has finished."""
    parts = [os.path.basename(sys.argv[0]), *_own_arguments()]
    code = os.path.realpath(os.environ["SM_SOURCE_DIR"]) + os.sep
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        file = frame.f_code.co_filename
        if file.endswith(".py") and os.path.realpath(file).startswith(code):
            parts += [linecache.getline(file, frame.f_lineno).strip(), *_loop_values(frame)]
    return digest(parts)[:8]


def _own_arguments() -> Iterator[str]:
    """Those that a shell script has added. Hyperparameters are compared, one by one."""
    keys = {key.replace("-", "_") for key in orders().hyperparameters} | {"local_rank"}
    is_hyperparameter = False
    for word in sys.argv[1:]:
        name = word.lstrip("+-").partition("=")[0].replace("-", "_")
        if name in keys or word.startswith("--"):
            is_hyperparameter = name in keys
        if not is_hyperparameter:
            yield word


def _loop_values(frame: FrameType) -> Iterator[str]:
    for loop in _loops_in(frame.f_code.co_filename):
        if loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0):
            names = (node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name))
            values = map(frame.f_locals.get, names)
            yield from (repr(each) for each in values if isinstance(each, int | float | str))


@functools.cache
def _loops_in(file: str) -> list[ast.For]:
    tree = ast.parse("".join(linecache.getlines(file)))
    return [node for node in ast.walk(tree) if isinstance(node, ast.For)]


@functools.cache
def job_choices() -> dict[str, Any]:
    """What shapes every fit of the job: its hyperparameters, its code and its channels."""
    given = orders().hyperparameters
    compared = {f"hyperparameter {key}": text for key, text in given.items() if text is not None}
    # Kept for restarts in place, by when the script may have written into these folders.
    kept = own_file("choices").with_name("files.json")
    if not kept.exists():
        new = own_file(f"{os.getpid()}.choices")
        new.write_text(json.dumps(_digests_of_folders()))
        new.replace(kept)
    names = digest(sorted(compared))
    return {**compared, "list of hyperparameters": names, **json.loads(kept.read_text())}


def _digests_of_folders() -> dict[str, str]:
    code = Path(os.environ["SM_SOURCE_DIR"])
    digests = {"code": _digest_of_folder(code, _SOURCES)}
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    shared = {place for _, place, kind, *_ in mounts if kind in _SHARED_FILE_SYSTEMS}
    for name in json.loads(os.environ["SM_CHANNELS"]):
        folder = Path(os.environ["SM_INPUT_DIR"], "data", name)
        # Jobs write to a shared file system. SDK v3's own channels are compared as the code.
        if str(folder) not in shared and name not in ("sm_drivers", "code"):
            digests[f"channel {name}"] = _digest_of_folder(folder, ("",))
    return digests


def _digest_of_folder(folder: Path, suffixes: tuple[str, ...]) -> str:
    started, now = sys.modules["_trainshed_adapters"].STARTED, time.time()
    files = {
        path: status.st_size
        for path, status in files_in(folder)
        if path.name.endswith(suffixes) and not started < status.st_mtime <= now
    }
    parts: list[object] = [(path.relative_to(folder), size) for path, size in files.items()]
    share = _WHOLE_BYTES // max(1, min(len(files), _SAMPLES))

    def digest_of_middle(name: str) -> str:
        with open(name, "rb") as file:
            file.seek(max(0, files[Path(name)] - share) // 2)
            return hashlib.sha256(file.read(share)).hexdigest()

    # In threads, since each read of a FastFile channel waits for S3.
    contents = in_threads(digest_of_middle, map(str, _sample(list(files))))
    return digest([*parts, *contents.values()])


def numbers_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Text is left out: it holds secrets, and names and paths that differ in each run."""
    return {
        str(key): value.name if isinstance(value, enum.Enum) else repr(value)
        for key, value in options.items()
        if isinstance(value, int | float | enum.Enum) and not _NO_BEARING.search(str(key))
    }


def chosen_seed(seed: int | None) -> int | None:
    return seed if seed is not None and seed < _CHOSEN_SEEDS else None


def digest_of_data(data: Any, depth: int = 0) -> str:
    """Tells one split of the examples from another. Where it can, it ignores their order."""
    return digest(_describe(data, depth + 1) if depth < _DEEPEST else ())


def _describe(data: Any, depth: int) -> Sequence[object]:
    library = type(data).__module__.partition(".")[0]
    if isinstance(data, str | os.PathLike):
        return [os.path.basename(data) if os.path.isabs(data) else data]
    if isinstance(data, int | float | bytes):
        return [data]
    if isinstance(data, Mapping):
        pairs = itertools.islice(data.items(), _SAMPLES)
        return sorted(digest_of_data(key, depth) + digest_of_data(v, depth) for key, v in pairs)
    if isinstance(data, list | tuple):
        is_flat = len(data) <= 10**6 and all(type(item) in (str, int, float) for item in data)
        items = [_describe(item, depth)[0] for item in data] if is_flat else None
        items = items or [digest_of_data(item, depth) for item in _sample(data)]
        return [len(data), *sorted(map(str, items))]
    if library == "datasets" and hasattr(data, "num_rows"):
        rows = data.with_format("arrow")[_sample(range(len(data)))[::5]]
        return [len(data), digest_of_data(rows.to_pylist())]
    if library == "tensorflow" and hasattr(data, "_inputs"):
        tensors = digest_of_data(getattr(data, "_tensors", None))
        return [tensors, *map(digest_of_data, data._inputs())]
    if library in ("numpy", "torch", "tensorflow", "pandas") and hasattr(data, "shape"):
        return _describe_array(data, depth)
    if hasattr(data, "__getitem__") or hasattr(data, "__iter__"):
        # A data set or a loader. Its single values are paths, counters and settings.
        parts = {
            name: value
            for name, value in getattr(data, "__dict__", {}).items()
            if not isinstance(value, str | os.PathLike | int | float)
        }
        if hasattr(data, "batch_sampler"):
            parts = {"dataset": data.dataset}
        return [digest_of_data(parts, depth - 1)]
    return []


def _describe_array(data: Any, depth: int) -> Sequence[object]:
    import numpy

    shape = tuple(data.shape)
    if not (shape and all(shape)) or getattr(data, "is_sparse", False):
        return [shape]
    stride = 1 + 8 * int(numpy.prod(shape)) // _WHOLE_BYTES
    rows = data[::stride]
    if hasattr(rows, "detach"):  # numpy has no bfloat16.
        rows = rows.detach().cpu()
        rows = rows.float() if rows.is_floating_point() else rows
    array = numpy.ascontiguousarray(rows)
    if array.dtype.kind in "OUS":
        return [shape, digest_of_data(array.tolist(), depth)]
    sums = array.reshape(len(array), -1).view(numpy.uint8).sum(axis=0, dtype=numpy.uint64)
    return [shape, hashlib.sha256(sums.tobytes()).hexdigest()]


def _sample(items: Sequence[Any]) -> list[Any]:
    return list(items[:: 1 + len(items) // _SAMPLES])
