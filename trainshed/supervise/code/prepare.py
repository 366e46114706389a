"""Fetches and installs a script's code: prepare.py TASK, where TASK is a CodeTask as JSON."""

import json
import sys
from pathlib import Path

from ...contract.code import find_entry, read_source
from ...contract.errors import JobError
from ...contract.imports import implied_frameworks, only_framework
from ...contract.verdict import FAILED
from .helpers import CodeTask
from .install import install


def prepare(task: CodeTask) -> None:
    folder = Path(task.folder)
    if task.source:
        from .fetch import fetch  # Code that is already in place needs no archive library.

        print(f"trainshed: Fetching the code from {task.source}.", flush=True)
        fetch(task.source, folder, task.script)
    # Before the install, which may take minutes.
    entry = find_entry(folder, task.script)
    is_python = entry.kind in ("file", "module")
    if arguments := task.pip_arguments(is_python):
        python = task.python
        if task.python_by_framework and (name := only_framework(implied_frameworks(folder, entry))):
            python = task.python_by_framework[name]
        try:
            install(python, folder, arguments)
        except JobError as error:
            # A shell script that names the file installs it in its own way, as under the toolkit.
            if is_python or Path(arguments[-1]).name not in read_source(folder / entry.name):
                raise
            print(f"trainshed: Warning: going on, although {error}")


if __name__ == "__main__":
    task = CodeTask(**json.loads(sys.argv[1]))
    try:
        prepare(task)
    except JobError as error:
        Path(task.failure_file).write_text(str(error), "utf-8", "replace")
        sys.exit(FAILED)
