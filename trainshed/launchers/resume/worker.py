"""What `train` has told this worker about auto_resume, and how the worker answers."""

import contextlib
import functools
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

VARIABLE = "JOB_AUTO_RESUME"
FOLDER_VARIABLE = "JOB_AUTO_RESUME_FOLDER"
"""dispatch/resume.py sets both, if auto_resume is on."""
HOST = os.environ.get("SM_CURRENT_HOST", "")


class Orders(NamedTuple):
    folder: str
    every: float
    on_mismatch: str
    hyperparameters: dict[str, str | None]
    """With secrets masked. A value is None if it has no bearing on the result."""


@functools.cache
def orders() -> Orders:
    return Orders(os.environ[FOLDER_VARIABLE], **json.loads(os.environ[VARIABLE]))


def is_on() -> bool:
    return VARIABLE in os.environ


def is_kept(path: str | os.PathLike[str]) -> bool:
    """Whether it is in the job's checkpoint folder."""
    return Path(os.path.abspath(path)).is_relative_to(Path(orders().folder).parent)


def own_file(suffix: str) -> Path:
    """One of the files that `train` reads for this worker, and deletes at a restart."""
    return Path(f"{os.environ['PYTHON_PROBE_PREFIX']}.{suffix}")


def say(text: str) -> None:
    # A progress bar may have left its line open.
    print(f"\ntrainshed: {text}", file=sys.stderr, flush=True)


@functools.cache
def warn(text: str) -> None:
    """Once, in the log and in the job record."""
    line = " ".join(text.splitlines())
    say(f"Warning: {line}")
    # The warning may be that the disk is full.
    with contextlib.suppress(OSError), own_file("warnings").open("ab") as file:
        file.write(f"{line}\n".encode(errors="replace"))
