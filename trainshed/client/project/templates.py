"""`trainshed init`. A template is a folder of examples/ that has a job.yaml."""

import json
import os
from pathlib import Path

from ...contract.errors import JobError, suggest
from ..jobfile.json_schema import json_schema
from ..source.files import os_errors, source_files
from ..terminal import say
from .bundled import BUNDLED
from .draft import draft_job
from .scripts import find_script

JOB_FILE = "job.yaml"
_SCHEMA_FILE = "job.schema.json"
_DEFAULT_TEMPLATE = "torch"


def templates() -> dict[str, Path]:
    return {job.parent.name: job.parent for job in sorted(BUNDLED.glob(f"examples/*/{JOB_FILE}"))}


def start_project(folder: Path, template: str | None, script: str | None) -> list[Path]:
    """The files that it wrote. The job file is the first."""
    if template and script:
        raise JobError("Give a template or a script, not both.")
    with os_errors(f"No project can be started in {folder}"):
        _refuse_clashes(folder, [JOB_FILE])
        if not template and (script := script or find_script(folder)):
            draft = draft_job(folder, script)
            written = _write(folder, {JOB_FILE: draft.text.encode()})
            for note in draft.notes:
                say(f"Note: {note}")
            return written
        return _write(folder, _template_files(template or _DEFAULT_TEMPLATE))


def _template_files(name: str) -> dict[str, bytes]:
    known = templates()
    if name not in known:
        choices = f"The templates are: {', '.join(known)}."
        raise JobError(f"There is no template {name!r}.{suggest(name, known)} {choices}")
    paths = source_files(known[name].resolve(), ignore_files=(), channels=())
    files = {each: path.read_bytes() for each, path in paths.items()}
    job = f"# yaml-language-server: $schema={_SCHEMA_FILE}\n".encode() + files.pop(JOB_FILE)
    schema = json.dumps(json_schema(), indent=2) + "\n"
    return {JOB_FILE: job, **files, _SCHEMA_FILE: schema.encode()}


def _write(folder: Path, files: dict[str, bytes]) -> list[Path]:
    _refuse_clashes(folder, list(files))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(content)
    return [folder / name for name in files]


def _refuse_clashes(folder: Path, names: list[str]) -> None:
    """A template's data must not be mixed into a folder of the user's either."""
    for top in dict.fromkeys(name.partition("/")[0] for name in names):
        if os.path.lexists(folder / top):
            problem = f"{folder / top} is already there, so nothing was written."
            raise JobError(f"{problem} Move it, or name another folder.")
