"""What `serve` reads of an export, beside its weights. This imports no framework."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

NOTES = "serving.json"


def write_notes(folder: Path, notes: Mapping[str, Any]) -> None:
    """In a file of their own, since a later job would inherit what config.json says."""
    (folder / NOTES).write_text(json.dumps(notes, indent=2) + "\n")


def read_notes(folder: Path) -> dict[str, Any]:
    """An export of version 0.1.0 has none."""
    return _object_in(folder / NOTES)


def read_config(folder: Path) -> dict[str, Any]:
    return _object_in(folder / "config.json")


def _object_in(file: Path) -> dict[str, Any]:
    """Every model is asked about every folder, so one that is not its own is no error."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
