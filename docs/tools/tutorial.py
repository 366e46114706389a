"""Reads docs/tutorial.md as steps, for its test and for the README's pictures."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
_BLOCK = re.compile(r"^(<!-- .*? -->\n)?```(\w+)\n((?s:.*?))^```", re.M)


@dataclass
class Step:
    commands: str
    shown: str = ""
    """Some of the lines that they print, in order, with ... for what varies."""


def _blocks() -> list[tuple[str, str]]:
    """A comment above a block says why it is not run."""
    page = (PROJECT / "docs" / "tutorial.md").read_text("utf-8")
    return [(kind, text) for excuse, kind, text in _BLOCK.findall(page) if not excuse]


def steps() -> list[Step]:
    found: list[Step] = []
    for kind, text in _blocks():
        if kind == "sh":
            found.append(Step(text))
        elif kind == "python":
            found.append(Step(f"cat >train.py <<'END'\n{text}END\n"))
        else:
            found[-1].shown = text
    return found


def stand_in_for_the_clone(folder: Path) -> None:
    shutil.copytree(PROJECT / "examples" / "glue", folder / "examples" / "glue")
