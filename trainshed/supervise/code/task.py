"""What has to be done to a script's code before it can run."""

from pathlib import Path
from typing import NamedTuple


class CodeTask(NamedTuple):
    source: str | None
    """Where the code is, unless it is already in its folder."""
    folder: str
    script: str
    python: str
    named_requirements: str | None
    failure_file: str = ""
    python_by_framework: dict[str, str] | None = None
    """Where the code's imports decide which environment gets its requirements."""

    def pip_arguments(self, is_python: bool = True) -> list[str]:
        folder = Path(self.folder)
        arguments = ["."] if is_python and (folder / "setup.py").is_file() else []
        if self.named_requirements or (folder / "requirements.txt").is_file():
            arguments += ["-r", self.named_requirements or "requirements.txt"]
        return arguments
