"""One checkpoint: a folder NUMBER-step-STEP, and the manifest that says what is in it.

Each host writes its own files to its own disk, so a checkpoint is what all hosts have between them.
SageMaker's sync agent copies files in any order, so a manifest holds checksums and not just names.
The agent also puts marker files beside ours, which come and go at any moment.
"""

import enum
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..contract.checksums import checksum
from ..contract.errors import JobError
from .team import ALONE, Team

T = TypeVar("T")

FORMAT = 2
MANIFEST = "manifest.json"
FIRST_RUN = 1
UPLOADING, UPLOADED = MARKERS = (".sagemaker-uploading", ".sagemaker-uploaded")
READ_PAUSES: tuple[float, ...] = (0.5, 1, 2, 4, 8)
"""Seconds before each further try. A network disk's errors often pass."""
_FOLDER_NAME = re.compile(r"(\d+)-step-(\d+)")
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


@dataclass(frozen=True)
class Manifest:
    step: int
    run: int
    """The number of the checkpoint with which this training began. Resuming keeps it."""
    had_fallback: bool
    """Whether an earlier checkpoint of the run had been stored when this one was written."""
    identity: dict[str, Any]
    choices: dict[str, Any] | None
    examples_per_replica: int | None
    examples_per_step: int | None
    files: dict[str, str]
    """The SHA-256 of every host's files, by their paths in the folder."""

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n")


class Fault(enum.Enum):
    INCOMPLETE = "incomplete"
    UNREADABLE = "unreadable"
    """It may well be whole, so it is never deleted."""
    TOO_NEW = "newer"


class Flaw(NamedTuple):
    fault: Fault
    detail: str


class Checkpoint:
    """All ranks of the team use it together, and get the same answers."""

    def __init__(self, folder: Path, team: Team = ALONE, manifest: Manifest | None = None) -> None:
        self.folder = folder
        self.number, self.step = map(int, folder.name.split("-step-"))
        self._team = team
        self._manifest: Manifest | Flaw | None = manifest
        self._flaws: dict[int, dict[str, Flaw]] = {}
        """Of each host's copies of the files."""

    @property
    def manifest(self) -> Manifest | Flaw:
        if self._manifest is None:
            copies = self._team.on_each_host(self._read_manifest).values()
            whole = [copy for copy in copies if isinstance(copy, Manifest)]
            flaws = [copy for copy in copies if isinstance(copy, Flaw)]
            self._manifest = whole[0] if whole else _most_telling(flaws)
        return self._manifest

    @property
    def files(self) -> dict[str, str]:
        """Only for one that has a manifest."""
        assert isinstance(self.manifest, Manifest)
        return self.manifest.files

    @property
    def flaw(self) -> Flaw | None:
        """There is none if some host has each file whole. The first time, this reads them all."""
        if isinstance(self.manifest, Flaw):
            return self.manifest
        for name in self.files:
            if not self._holders(name):
                return _most_telling(flaws[name] for flaws in self._flaws.values())
        return None

    @property
    def is_empty(self) -> bool:
        """A marker that came while the folder was being deleted has kept it there."""
        if isinstance(self.manifest, Manifest) or self.manifest.fault is not Fault.INCOMPLETE:
            return False
        listings = self._team.on_each_host(lambda: names_in(self.folder)).values()
        return all(name.endswith(MARKERS) for names in listings for name in names)

    def read(self, name: str) -> bytes:
        """A small file of a whole checkpoint."""
        holder = self._holders(name)[0]
        content = (self.folder / name).read_bytes() if self._team.rank == holder else b""
        return self._team.from_rank(holder, content)

    def fetch(self, names: Iterable[str], scratch: Path) -> Path:
        """A folder of this host that has those files. Each rank names the ones that it will read.

        That is the checkpoint's own or, if this host lacks some, `scratch`. A copy in the
        checkpoint's folder would be uploaded over the original.
        """
        assert not self.flaw
        team = self._team
        lacking = [name for name in names if team.host not in self._holders(name)]
        takers: dict[str, set[int]] = {}
        for host, its_lacking in team.gather((team.host, lacking)):
            for name in its_lacking:
                takers.setdefault(name, set()).add(host)
        if not takers:
            return self.folder
        is_taker = any(team.host in hosts for hosts in takers.values())
        if is_taker and team.leads_host:
            self._link_own_files(scratch)
        for name, hosts in takers.items():
            target = scratch / name if team.rank in hosts else None
            team.copy_file(self._holders(name)[0], self.folder / name, target)
        team.wait_for_all()
        return scratch if is_taker else self.folder

    def _link_own_files(self, scratch: Path) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        for name in self.files:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            if self._team.host in self._holders(name):
                (scratch / name).symlink_to((self.folder / name).absolute())

    def _holders(self, name: str) -> list[int]:
        if not self._flaws:
            self._flaws = self._team.on_each_host(self._check_files)
        return [host for host, flaws in self._flaws.items() if name not in flaws]

    def _check_files(self) -> dict[str, Flaw]:
        def check(name: str) -> Flaw | None:
            try:
                if _patiently(checksum, self.folder / name) != self.files[name]:
                    return Flaw(Fault.INCOMPLETE, f"{name} does not match its checksum")
            except OSError as error:
                return _flaw_of(error, name)
            return None

        return {name: flaw for name, flaw in in_threads(check, self.files).items() if flaw}

    def _read_manifest(self) -> Manifest | Flaw:
        try:
            content = json.loads(_patiently((self.folder / MANIFEST).read_bytes))
            if (version := content.pop("format")) > FORMAT:
                return Flaw(
                    Fault.TOO_NEW,
                    f"it has checkpoint format {version}, from a newer trainshed, and this one "
                    f"reads up to format {FORMAT}",
                )
            return Manifest(**(self._from_format_1(content) if version == 1 else content))
        except OSError as error:
            return _flaw_of(error, MANIFEST)
        except (ValueError, KeyError, TypeError, AttributeError):
            return Flaw(Fault.INCOMPLETE, f"{MANIFEST} is damaged")

    def _from_format_1(self, content: dict[str, Any]) -> dict[str, Any]:
        identity = dict(content["identity"])
        images = identity.pop("number of images in a step", None)
        return {
            "step": content["step"],
            "run": FIRST_RUN,
            "had_fallback": self.number > FIRST_RUN,
            "choices": None,
            "examples_per_replica": None,
            "examples_per_step": identity.pop("number of examples in a step", images),
            "identity": identity,
            "files": {n: sha for n, sha in content["files"].items() if not n.endswith(MARKERS)},
        }


def checkpoints_in(root: Path, team: Team = ALONE) -> list[Checkpoint]:
    """Those that any host has, the newest first. Nothing in them is read yet."""

    def list_root() -> list[str] | OSError:
        try:
            return _patiently(os.listdir, root)
        except _ABSENT:
            return []
        except OSError as error:
            return error

    names: set[str] = set()
    for listing in team.on_each_host(list_root).values():
        if isinstance(listing, OSError):
            raise JobError(f"The checkpoint folder {root} cannot be read: {listing.strerror}.")
        names.update(filter(_FOLDER_NAME.fullmatch, listing))
    found = [Checkpoint(root / name, team) for name in sorted(names)]
    return sorted(found, key=lambda each: (each.number, each.step), reverse=True)


def names_in(folder: Path) -> set[str]:
    """Of the files below it on this host's disk at this moment, markers too."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)) for path in paths}


def in_threads(work: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    """A host may have a file of many gigabytes for each GPU, and hashing releases the GIL."""
    ordered = sorted(names)
    with ThreadPoolExecutor() as threads:
        return dict(zip(ordered, threads.map(work, ordered), strict=True))


def _most_telling(flaws: Iterable[Flaw]) -> Flaw:
    """A copy that cannot be read may be whole, whatever the other hosts lack."""
    return min(flaws, key=lambda flaw: flaw.fault is Fault.INCOMPLETE)


def _flaw_of(error: OSError, name: str) -> Flaw:
    if isinstance(error, _ABSENT):
        return Flaw(Fault.INCOMPLETE, f"{name} is missing")
    return Flaw(Fault.UNREADABLE, f"{name} cannot be read: {error.strerror}")


def _patiently(read: Callable[..., T], *arguments: Path) -> T:
    for pause in READ_PAUSES:
        try:
            return read(*arguments)
        except _ABSENT:
            raise
        except OSError:
            time.sleep(pause)
    return read(*arguments)
