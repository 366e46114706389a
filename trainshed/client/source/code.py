"""Gathers a script's code, from a folder, git or S3. `run` and `submit` get the same files."""

import contextlib
import dataclasses
import os
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ...supervise.code.fetch import fetch
from ..jobfile.job_file import JobFile, entry_in
from ..jobfile.schema import GitSource
from ..terminal import say
from .files import IGNORE_FILES, OWN_IGNORE_FILE, Files, os_errors, source_files

_GIT_TIMEOUT = 900
_URL_USER = re.compile(r"(?<=://)[^/\s]+@")


@contextlib.contextmanager
def gathered_code(
    file: JobFile, download: Callable[[str, Path], None] | None = None
) -> Iterator[tuple[JobFile, Files]]:
    """The job with its entry point known, and its source's files, which a built-in model lacks.

    Without `download`, a source in S3 stays there, and has no files either.
    """
    if not (file.script and file.source) or (isinstance(file.source, str) and not download):
        yield file, {}
        return
    with tempfile.TemporaryDirectory(prefix="trainshed-") as temporary:
        folder = Path(temporary, "source")
        # What is committed or packed is meant to be there, whatever a .gitignore says.
        ignore_files = IGNORE_FILES if isinstance(file.source, Path) else (OWN_IGNORE_FILE,)
        if isinstance(file.source, Path):
            folder = file.source
        elif isinstance(file.source, GitSource):
            _check_out(file.source, folder, file)
        elif download:
            download(file.source, Path(temporary, "download"))
            fetch(str(Path(temporary, "download")), folder, file.script)
        entry = file.entry or entry_in(folder, file.script, file.places)
        channels = [channel.local for channel in file.channels.values() if channel.local]
        files = source_files(folder, ignore_files, channels)
        is_in_source = entry.kind != "module" and not os.path.isabs(entry.name)
        if is_in_source and entry.name not in files:
            problem = (
                f"{entry.name} would be left out of the source: it is ignored, or in a channel. "
                f"Move it out of the channel, or add the line !{entry.name} to .trainshedignore."
            )
            raise file.places.error(("script",), problem)
        yield dataclasses.replace(file, entry=entry), files


def pack(files: Files, archive: Path) -> None:
    def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with (
        os_errors("The source cannot be packed"),
        tarfile.open(archive, "w:gz", compresslevel=6, dereference=True) as tar,
    ):
        for name, path in files.items():
            tar.add(path, name, filter=without_owner)


def _check_out(source: GitSource, folder: Path, file: JobFile) -> None:
    # GIT_DIR and its like would point these commands at the user's own repository.
    repository_variables = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {k: v for k, v in os.environ.items() if k not in repository_variables}

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", "-c", "protocol.ext.allow=never", *arguments],
            cwd=folder,
            env=environment | {"GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_GIT_TIMEOUT,
            check=True,
        ).stdout.strip()

    folder.mkdir()
    try:
        git("init")
        git("remote", "add", "--", "origin", source.git)
        try:
            git("fetch", "--depth=1", "--", "origin", source.ref)
            commit = git("rev-parse", "FETCH_HEAD^{commit}")
        except subprocess.CalledProcessError:
            if not re.fullmatch("[0-9a-f]{4,64}", source.ref):
                raise
            git("fetch", "origin")  # A server does not know a commit by its short name.
            commit = git("rev-parse", "--verify", f"{source.ref}^{{commit}}")
        git("checkout", "--detach", commit)
        git("submodule", "update", "--init", "--recursive")
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().partition("\n")[0].removeprefix("fatal: ")
    except subprocess.TimeoutExpired:
        cause = f"it took more than {_GIT_TIMEOUT} s"
    except FileNotFoundError:
        cause = "git is not installed"
    else:
        say(_URL_USER.sub("", f"The source is commit {commit[:12]} of {source.git}"))
        return
    problem = f"{source.ref} of {source.git} cannot be fetched: {cause}"
    raise file.places.error(("source",), _URL_USER.sub("", problem))
