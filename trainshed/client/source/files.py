"""Lists the files of a source or a channel, without those that must stay on this machine."""

import contextlib
import os
import re
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from ...contract.code import is_clutter
from ...contract.errors import JobError
from ..terminal import say

OWN_IGNORE_FILE = ".trainshedignore"
IGNORE_FILES = (".gitignore", OWN_IGNORE_FILE)
_MOST_NAMED = 20
_SECRET_FOLDERS = {".aws", ".ssh", ".gnupg", ".azure", ".kube", ".kaggle"}
_SECRET_NAMES = {
    *(".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".pgpass", ".my.cnf"),
    *(".boto", ".s3cfg", ".databrickscfg", ".vault-token", "kaggle.json", "stored_tokens"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "application_default_credentials.json"),
}
_ENDINGS = ("/.docker/config.json", "huggingface/token", "_accesskeys.csv")
_ENDINGS_IN_CODE = (".env", ".p12", ".pfx", ".ppk", ".jks")
"""Among data, these may mean something else."""
_MAY_HOLD_A_KEY = ("", ".pem", ".key", ".p8", ".asc", ".json", ".txt", ".ini", ".cfg")
_LARGEST_KEY_FILE = 32 * 1024
_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\w+/-]{8}"
    rb"|(?im:^aws_secret_access_key *= *[\w+/]{40}\s*$)"
)

Files = Mapping[str, Path]
"""Each file by its name relative to the folder, with slashes."""


class _Rules(NamedTuple):
    folder: Path
    patterns: GitIgnoreSpec


def channel_files(path: Path, left_out: Collection[Path] = ()) -> Files:
    """A lone file, such as a model.tar.gz, is a channel with only that file."""
    if not path.is_file():
        files = _Listing(path, None, left_out).files([])
        return _without_credentials(path, files, is_code=False)
    is_private = _is_private(path) or _is_private(path.resolve())
    if is_private or not _without_credentials(path.parent, {path.name: path}, is_code=False):
        raise JobError(f"{path} looks like credentials, so it cannot be a channel.")
    return {path.name: path}


def source_files(folder: Path, ignore_files: Sequence[str], channels: Collection[Path]) -> Files:
    above = _rules_above(folder) if ".gitignore" in ignore_files else []
    files = _Listing(folder, ignore_files, channels).files(above)
    return _without_credentials(folder, files, is_code=True)


def total_bytes(files: Files) -> int:
    return sum(path.stat().st_size for path in files.values())


def amount(count: int, size: int) -> str:
    from rich.filesize import decimal

    return f"{count:,} file{'s' * (count != 1)}, {decimal(size)}"


@contextlib.contextmanager
def os_errors(problem: str) -> Iterator[None]:
    """`problem` says what could not be done, and the system's own words follow it."""
    try:
        yield
    except OSError as error:
        raise JobError(f"{problem}: {error}.") from None


class _Listing:
    def __init__(
        self, root: Path, ignore_files: Sequence[str] | None, left_out: Collection[Path]
    ) -> None:
        """Data has no `ignore_files`, and keeps what a source would count as clutter."""
        self._root, self._ignore_files, self._left_out = root, ignore_files, left_out

    def files(self, rules: list[_Rules]) -> Files:
        try:
            paths = self._below(self._root, rules, {self._root.resolve()})
            return {path.relative_to(self._root).as_posix(): path for path in paths}
        except OSError as error:
            raise JobError(f"{error.filename} cannot be read: {error.strerror}.") from None

    def _below(self, folder: Path, rules: list[_Rules], parents: set[Path]) -> Iterator[Path]:
        """Links are followed, since S3 has none and their targets would not travel."""
        rules = rules + _read_rules(folder, self._ignore_files or ())
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = folder / entry.name
            real = Path(os.path.realpath(path)) if entry.is_symlink() else path
            if _is_private(path) or _is_private(real) or _is_ignored(path, rules):
                continue
            if entry.is_file(follow_symlinks=False) or path.is_file():
                if not path.name.encode(errors="replace").decode() == path.name:
                    raise JobError(f"The name of {str(path)!r} is not in UTF-8. Rename it.")
                if path not in self._left_out:
                    yield path
            elif not path.exists():
                raise JobError(f"{path} is a link to {real}, which does not exist.")
            elif path.is_dir() and (real := path.resolve()) not in self._left_out:
                if real in parents:
                    raise JobError(f"{path} is a link to a folder that contains it.")
                if self._ignore_files is None or not is_clutter(path):
                    yield from self._below(path, rules, parents | {real})


def _without_credentials(folder: Path, files: Files, is_code: bool) -> Files:
    """Only its own whole name brings such a file back, since a wildcard may match by accident."""
    own_rules = folder / OWN_IGNORE_FILE
    lines = _read_lines(own_rules) if own_rules.is_file() else []
    wanted = {line[1:].strip().lstrip("/") for line in lines if line.startswith("!")}
    withheld = set()
    for name, path in files.items():
        target = os.path.realpath(path) if is_code or path.is_symlink() else name
        try:
            is_named = _is_named_as_credentials(name) or _is_named_as_credentials(target)
            if name not in wanted and (is_named or (is_code and _holds_credentials(path))):
                withheld.add(name)
        except OSError as error:
            raise JobError(f"{path} cannot be read: {error.strerror}.") from None
    if withheld:
        names = ", ".join(sorted(withheld)[:_MOST_NAMED])
        more = f" and {len(withheld) - _MOST_NAMED:,} more" if len(withheld) > _MOST_NAMED else ""
        say(
            f"These look like credentials, and are left out: {names}{more}. "
            f"To send one, add the line !{min(withheld)} to {OWN_IGNORE_FILE} in its source or "
            "channel."
        )
    return {name: path for name, path in files.items() if name not in withheld}


def _is_named_as_credentials(name: str) -> bool:
    """`name` is a path with slashes."""
    *folders, last = name.lower().split("/")
    is_in_folder = not _SECRET_FOLDERS.isdisjoint(folders)
    return is_in_folder or last in _SECRET_NAMES or f"/{name.lower()}".endswith(_ENDINGS)


def _holds_credentials(path: Path) -> bool:
    """For a source's files. A channel may have too many to open each."""
    if path.name.lower().endswith(_ENDINGS_IN_CODE):
        return True
    if path.suffix.lower() not in _MAY_HOLD_A_KEY or path.stat().st_size > _LARGEST_KEY_FILE:
        return False
    return _KEY.search(path.read_bytes()) is not None


def _is_private(path: Path) -> bool:
    """No ignore file brings these back."""
    name = path.name.lower()
    return name in (".git", ".env", ".envrc") or name.startswith(".env.")


def _is_ignored(path: Path, rules: list[_Rules]) -> bool:
    """As in git, the nearest file that has a say decides."""
    for folder, patterns in reversed(rules):
        name = path.relative_to(folder).as_posix() + "/" * path.is_dir()
        if (verdict := patterns.check_file(name).include) is not None:
            return verdict
    return False


def _read_rules(folder: Path, names: Sequence[str]) -> list[_Rules]:
    """The rules of these files, as they apply to `folder`."""
    rules = []
    for path in (folder / name for name in names if (folder / name).is_file()):
        try:
            rules.append(_Rules(folder, GitIgnoreSpec.from_lines(_read_lines(path))))
        except ValueError as error:
            raise JobError(f"{path} cannot be read as an ignore file: {error}") from None
    return rules


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").splitlines()
    except (ValueError, OSError) as error:
        raise JobError(f"{path} cannot be read as an ignore file in UTF-8: {error}") from None


def _rules_above(source: Path) -> list[_Rules]:
    """The user's own, and those of the repository that the source belongs to."""
    configuration = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    users = _ask_git(source, "config", "--path", "core.excludesFile")
    users = users or os.path.join(configuration, "git", "ignore")
    folders = [source, *source.parents]
    top = next((n for n, folder in enumerate(folders) if (folder / ".git").exists()), None)
    if top is None:
        return _read_rules(source, [users])
    # In a worktree or a submodule, .git is only a pointer.
    excludes = _ask_git(folders[top], "rev-parse", "--git-path", "info/exclude")
    rules = _read_rules(folders[top], [users, excludes or ".git/info/exclude"])
    for number in range(top, 0, -1):
        rules += _read_rules(folders[number], IGNORE_FILES)
        if _is_ignored(folders[number - 1], rules):
            return _read_rules(source, [users])  # The source is no part of that repository.
    return rules


def _ask_git(folder: Path, *arguments: str) -> str:
    """Nothing, if git has no answer or is not installed."""
    try:
        answer = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=30)
    except FileNotFoundError:
        return ""
    except subprocess.TimeoutExpired:
        raise JobError(f"git did not say within 30 s what it ignores in {folder}.") from None
    return os.fsdecode(answer.stdout).removesuffix("\n")
