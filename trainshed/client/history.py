"""What this user has started from the working directory, so that a command needs no name."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from .terminal import say


class Started(NamedTuple):
    name: str
    """A job's name, or a run's folder."""
    region: str | None
    """A run has none."""
    time: float


def remember(name: str, region: str | None = None) -> None:
    try:
        path = _file()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(json.dumps(Started(name, region, time.time())._asdict()) + "\n")
    except OSError as error:
        say(f"Warning: commands will not find {name} unless you name it: {error}.")


def remembered() -> list[Started]:
    """The newest first."""
    entries = []
    with contextlib.suppress(OSError), _file().open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # A full disk has cut it short.
                entries.append(Started(**json.loads(line)))
    return entries[::-1]


def _file() -> Path:
    """Not in the working directory, which is often a job's source and a git repository."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "trainshed", hashlib.sha256(os.getcwdb()).hexdigest()[:24] + ".jsonl")
