"""`trainshed build`. It lays the installed package out as a checkout, and runs its build.sh."""

import hashlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ...contract.errors import JobError
from ...contract.imports import implied_frameworks, only_framework
from ..cloud.target import image_keys, named_image
from ..jobfile.job_file import JobFile
from ..source.code import gathered_code
from ..source.files import os_errors
from ..terminal import say
from .bundled import BUNDLED, PACKAGE

FLAVOURS = ("cpu", "gpu")
_OUR_IMAGE = re.compile(
    r"trainshed:(?P<flavour>cpu|gpu)(-(?P<framework>torch|tensorflow))?(-cuda(?P<cuda>12))?"
    r"(?P<shared_ssh_key>-shared-key)?(-for-(?P<project>.+))?"
)
_CHANGE_THE_NAME = ("framework", "cuda", "shared_ssh_key", "project", "repository")
_INCLUDE = re.compile(r"(-r\s*|--requirement[\s=]+)(?P<file>[^\s:]+)(\s+#.*)?")
_NEEDS_THE_SOURCE = re.compile(r"((-e|--editable)[\s=]*)?([./]|file:)|.*@\s*file:")
_MOST_NESTED = 20

Options = Mapping[str, str | bool | Path | None]
"""build.sh's, with underscores. It is the one that judges them."""


class Built(NamedTuple):
    image: str
    uris: list[str]
    """In ECR, if it was pushed."""


def build_image(flavour: str, options: Options) -> list[Built]:
    """After a dry run the list is empty."""
    with os_errors("The image cannot be built"), _workspace() as temporary:
        checkout = Path(temporary)
        _lay_out(checkout)
        variables = {
            "BUILD_COMMAND": "trainshed build",
            "BUILD_REVISION": _revision(checkout, options.get("requirements")),
            "PYTHON": sys.executable,
        }
        command = ["bash", str(checkout / "build.sh"), flavour, *_flags(options)]
        with subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, errors="replace"
        ) as script:
            lines = []
            for line in script.stdout or ():
                print(line, end="", file=sys.stderr, flush=True)
                lines.append(line.rstrip())
    if script.returncode:
        raise JobError("The build has failed, for the reason above.")
    # Its last lines are the image's name and then the URIs.
    for number, line in enumerate(lines):
        if found := re.fullmatch(r"Built (trainshed:\S+)\.", line):
            return [Built(found[1], lines[number + 1 :])]
    return []


def build_for_job(file: JobFile, options: Options) -> list[Built]:
    """The image that `run` uses or, with `push`, the one that `submit` does.

    Requirements go only into an image with the project's name, since others share the plain one.
    """
    is_pushed = bool(options.get("push"))
    name = named_image(file) if is_pushed else file.image
    keys = image_keys(file) if is_pushed else ("image",)
    flavour, options = _options_for(name, options, file, keys)
    if is_pushed:
        options = {**options, "region": options.get("region") or file.sagemaker.region}
    with gathered_code(file) as (gathered, code), _workspace() as temporary:
        listed = options.get("requirements") or code.get("requirements.txt")
        if not listed:
            return build_image(flavour, options)
        requirements = Path(temporary, "requirements.txt")
        with os_errors("The requirements cannot be read"):
            requirements.write_text("\n".join(_standing_alone(Path(str(listed)))) + "\n", "utf-8")
        if flavour == "gpu" and not options["framework"] and _uses_tensorflow(gathered):
            problem = (
                f"{name} would keep the requirements in torch's environment, and the script uses "
                "TensorFlow's. Name the image trainshed:gpu-tensorflow."
            )
            raise file.places.error(keys, problem)
        own = {**options, "requirements": requirements}
        if options["project"]:
            return build_image(flavour, own)
        built = build_image(flavour, {**options, "requirements": None})
        built += build_image(flavour, {**own, "project": file.name})
    change = f"`{'.'.join(keys)}: {name}-for-{file.name}`"
    say(f"The job installs its requirements at each start until you set {change} in {file.path}.")
    return built


def _options_for(
    name: str, given: Options, file: JobFile, keys: tuple[str, ...]
) -> tuple[str, Options]:
    """The flavour and the options that give an image this name."""
    found = _OUR_IMAGE.fullmatch(name)
    other_way = "`trainshed build cpu` and `trainshed build gpu` need no job file."
    if not found:
        raise file.places.error(keys, f"{name} is not one of trainshed's images. {other_way}")
    if flags := _flags({option: given.get(option) for option in _CHANGE_THE_NAME}):
        raise JobError(f"With {flags[0]}, it would not be {file.path}'s image, {name}. {other_way}")
    named = found.groupdict()
    return named.pop("flavour"), {**given, **named, "shared_ssh_key": bool(found["shared_ssh_key"])}


def _uses_tensorflow(file: JobFile) -> bool:
    if not (file.entry and file.entry.folder):
        return False
    return only_framework(implied_frameworks(file.entry.folder, file.entry)) == "tensorflow"


def _standing_alone(path: Path, depth: int = 0) -> Iterator[str]:
    """The build sees only one file, and none of the project's code."""
    if depth > _MOST_NESTED:
        raise JobError(f"{path} includes itself, or is more than {_MOST_NESTED} files deep.")
    content = path.read_bytes()
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # As PowerShell writes it.
    for line in content.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines():
        if included := _INCLUDE.fullmatch(line.strip()):
            yield from _standing_alone(path.parent / included["file"], depth + 1)
        elif _NEEDS_THE_SOURCE.match(line.strip()):
            say(f"Note: {line.strip()} is local, so the job installs it when it starts.")
        else:
            yield line


def _flags(options: Options) -> list[str]:
    given = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]


def _workspace() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trainshed-")


def _lay_out(checkout: Path) -> None:
    models = Path(importlib.import_module("trainshed_models").__path__[0])
    for source, name, left_out in (
        (BUNDLED, "", ["examples"]),
        (PACKAGE, "trainshed", [BUNDLED.name]),
        (models, "entrypoints", []),
    ):
        ignore = shutil.ignore_patterns("__pycache__", *left_out)
        shutil.copytree(source, checkout / name, ignore=ignore, dirs_exist_ok=True)
    # Installers treat modes differently, and Docker's cache compares them.
    for path in checkout.rglob("*"):
        is_program = path.is_dir() or path.read_bytes().startswith(b"#!")
        path.chmod(0o755 if is_program else 0o644)


def _revision(checkout: Path, requirements: object) -> str:
    """It stands for the commit, which an installed package lacks."""
    digest = hashlib.sha256()
    for path in [*sorted(checkout.rglob("*")), Path(str(requirements))]:
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
