"""A local run's folder: an /opt/ml tree for each host, and the results gathered from them."""

import contextlib
import fcntl
import filecmp
import json
import os
import shlex
import shutil
import tarfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...contract.config_files import read_object
from ...contract.errors import JobError
from ...contract.layout import Layout
from ..jobfile.rehearsal import Rehearsal
from ..source.files import Files, os_errors
from ..terminal import say
from .sync_agent import Store, Version, versions_in

FORMAT = 1
RUNS = Path("trainshed-runs")
_MOST_NAMED = 3
_LOCK = ".lock"
_COMMAND = ".command"
"""The command alone locks it, where its hosts share the other. To write to it asks for a stop."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.model_archive = self.path / "model.tar.gz"
        self.output = self.path / "output"
        self.logs = self.path / "logs"
        self.trees = self.path / "hosts"
        self.checkpoints = self.path / "checkpoints"
        """The store, which stands for the hosts' one S3 prefix."""
        self.channel_changes = self.path / ".channel-changes"
        self.downloads = self.path / "downloads"
        self.report = self.path / "report.html"
        self.earlier = self.path / "earlier"
        self.results = (self.model_archive, self.output, self.logs, self.trees, self.report)
        """What each start of the run makes anew."""
        self.lock: int | None = None
        """While a run has the folder, a descriptor. Whoever inherits it keeps other runs out."""
        self._marker = self.path / "run.json"
        self._command = self.path / _COMMAND
        self.own_files = (self._marker, self._command, self.path / _LOCK)
        self._restored: dict[str, Version] = {}

    @property
    def how_to_resume(self) -> str:
        return f"To resume: trainshed resume {shlex.quote(str(self.path))}"

    def log(self, host: str) -> Path:
        return self.logs / f"{host}.log"

    def layout(self, host: str) -> Layout:
        return Layout(self.trees / host)

    def synced(self, hosts: Sequence[str]) -> list[Path]:
        """The store, and then each host's own checkpoint folder."""
        return [self.checkpoints, *(self.layout(host).checkpoints for host in hosts)]

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuses, and leaves as it is, a folder that is another tool's or another live run's."""
        with contextlib.ExitStack() as stack:
            with os_errors(f"The run's folder {self.path} cannot be set up"):
                self._check_is_ours()
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.path / _LOCK).open("a"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise self.in_use("wait for its end.") from None
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
                fcntl.flock(stack.enter_context(self._command.open("w")), fcntl.LOCK_EX)
                stack.callback(self._command.unlink, missing_ok=True)
            self.lock = lock.fileno()
            yield

    def has_command(self) -> bool:
        """Whether a `trainshed run` is at work here."""
        try:
            with self._command.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def ask_to_stop(self) -> None:
        with os_errors(f"The run in {self.path} cannot be stopped"):
            self._command.write_text("stop\n")

    def is_asked_to_stop(self) -> bool:
        with contextlib.suppress(OSError):
            return self._command.stat().st_size > 0
        return False

    def in_use(self, remedy: str) -> JobError:
        problem = f"{self.path} belongs to a run that is still going. Give another --output"
        return JobError(f"{problem}, or {remedy}")

    def prepare(self, rehearsal: Rehearsal, code: Files, about: Mapping[str, Any]) -> None:
        """An earlier run's checkpoints stay to be resumed. The rest of it moves to earlier/N."""
        with os_errors(f"The run's folder {self.path} cannot be set up"):
            self._set_earlier_run_aside()
            file = rehearsal.file
            facts = {"name": file.name, "image": file.image, "metrics": file.sagemaker.metrics}
            self._write_facts({"format": FORMAT, **facts, "synced": True, **about})
            for folder in (self.logs, self.checkpoints):
                folder.mkdir(exist_ok=True)
            self._restored = versions_in(self.checkpoints)
            for host in rehearsal.hosts:
                self._make_tree(rehearsal, host, code)

    def note_interruption(self) -> None:
        """What `prepare` has just set aside was this same job, on its former hosts."""
        self.note(interrupted_in=str(self._last_earlier_number()))

    def facts(self) -> dict[str, Any]:
        """What run.json holds."""
        if not self._marker.is_file():
            raise JobError(f"{self.path} is not the folder of a run: it has no run.json.")
        facts = read_object(self._marker)
        if not {"format", "name", "metrics"} <= facts.keys():
            raise JobError(f"{self.path} is not the folder of a run: its run.json is not ours.")
        if facts["format"] != FORMAT:
            raise JobError(f"{self._marker} is not in format {FORMAT}. Upgrade trainshed.")
        return facts

    def note(self, **facts: object) -> None:
        """`synced` says whether the store has all that it is meant to get from the hosts."""
        self._write_facts(self.facts() | facts)

    def forget_secrets(self, rehearsal: Rehearsal) -> None:
        """The hosts needed them while they ran. The folder may now be shared or committed."""
        secrets, sent = rehearsal.file.secrets, rehearsal.file.hyperparameters
        masked = {key: secrets.text(text) for key, text in sent.items()}
        for host in rehearsal.hosts if masked != sent else ():
            if (path := self.layout(host).hyperparameters).exists():
                path.unlink()  # The job may have made it a link.
                path.write_text(json.dumps(masked, indent=2) + "\n")

    def collect(self, hosts: Sequence[str]) -> None:
        """Merges the hosts' models and outputs as SageMaker does, and warns of what that loses."""
        layouts = [self.layout(host) for host in hosts]
        model = merge(files_in(layout.model) for layout in layouts)
        if model.files:
            with tarfile.open(self.model_archive, "w:gz", compresslevel=1) as archive:
                for name, path in model.files.items():
                    archive.add(path, name)
        output = merge(files_in(layout.output_data) for layout in layouts)
        for name, path in output.files.items():
            (self.output / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, self.output / name, follow_symlinks=False)
        saved = merge(self._written_in(layout.checkpoints) for layout in layouts)
        places = {"model": model, "output/data": output, "checkpoints": saved}
        clashes = [f"{place}/{name}" for place, each in places.items() for name in each.clashes]
        if clashes:
            say(f"Warning: {clash_warning(clashes)}")
        if links := [name for name, path in saved.files.items() if path.is_symlink()]:
            say(
                f"Warning: the checkpoints hold links, such as {min(links)!r}. S3 has none, so do "
                "not count on them when SageMaker resumes the job."
            )

    def _written_in(self, disk: Path) -> Files:
        """What a host was given, and has left as it was, is not its work."""
        found = {} if disk.is_symlink() else versions_in(disk)
        return {name: disk / name for name, now in found.items() if now != self._restored.get(name)}

    def _check_is_ours(self) -> None:
        if self._marker.exists():
            self.facts()
        elif self.path.exists() and set(os.listdir(self.path)) - {_LOCK, _COMMAND}:
            raise JobError(f"{self.path} is not empty, and is not the folder of an earlier run.")

    def _write_facts(self, facts: dict[str, Any]) -> None:
        """Whole or not at all, since a folder with half a run.json could not be resumed."""
        draft = self._marker.with_suffix(".new")
        draft.write_text(json.dumps(facts))
        draft.replace(self._marker)

    def _set_earlier_run_aside(self) -> None:
        if not self._marker.exists():
            return
        self._take_hosts_checkpoints()
        aside = self.earlier / str(self._last_earlier_number() + 1)
        aside.mkdir(parents=True)
        shutil.copy2(self._marker, aside)
        for path in self.results:
            if path.exists():
                path.rename(aside / path.name)

    def _last_earlier_number(self) -> int:
        names = [path.name for path in self.earlier.glob("*")]
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def _take_hosts_checkpoints(self) -> None:
        """Completes the store where the earlier run has not, and frees the room of mere copies."""
        synced = self.facts().get("synced")
        # Without the key, the run had no agent: the store was the first host's own folder.
        replaces_older = synced is False
        for disk in sorted(Layout(tree).checkpoints for tree in self.trees.glob("*")):
            if disk.is_symlink():
                continue
            if synced:
                shutil.rmtree(disk, ignore_errors=True)
            elif self.checkpoints.exists():  # Deleting the store is a way to start over.
                stored = versions_in(self.checkpoints)
                for name, version in versions_in(disk).items():
                    known = stored.get(name)
                    if not known or (replaces_older and version.written > known.written):
                        Store(self.checkpoints).put(disk, name)

    def _make_tree(self, rehearsal: Rehearsal, host: str, code: Files) -> None:
        layout = self.layout(host)
        for folder in (layout.config, layout.data, layout.model, layout.output_data):
            folder.mkdir(parents=True)
        for path, content in (
            (layout.hyperparameters, rehearsal.file.hyperparameters),
            (layout.input_data_config, rehearsal.input_data_config(host)),
            (layout.resource_config, rehearsal.resource_config(host)),
        ):
            path.write_text(json.dumps(content, indent=2) + "\n")
        Store(self.checkpoints).restore(layout.checkpoints)
        # A copy, as on SageMaker, so that a script may write beside itself.
        for name, path in code.items():
            (layout.code / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, layout.code / name)


class Merged(NamedTuple):
    files: Files
    """Each name has the file of the first host that wrote it."""
    clashes: list[str]


def new_folder(name: str) -> Path:
    """Two runs in one second must not be taken for one that is resumed."""
    while True:
        path = RUNS / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            time.sleep(0.2)
        except OSError as error:
            raise JobError(f"The run's folder {path} cannot be made: {error.strerror}.") from None


def short_name(path: Path) -> str:
    """The least that names a run's or a sweep's folder on a command line."""
    for base in (RUNS.resolve(), Path.cwd()):
        if base in path.parents:
            return str(path.relative_to(base))
    return str(path)


def merge(hosts: Iterable[Files]) -> Merged:
    """Puts the hosts' files under one set of names, and finds what that loses."""
    files: dict[str, Path] = {}
    clashes = set()
    for own in hosts:
        for name, path in own.items():
            if not _are_alike(files.setdefault(name, path), path):
                clashes.add(name)
    # One host's file may have the name of another's folder.
    for name in files.keys() & {str(parent) for each in files for parent in Path(each).parents}:
        clashes.add(name)
        del files[name]
    return Merged(files, sorted(clashes))


def clash_warning(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return (
        f"hosts wrote different content to {len(names):,} name{'s' * (len(names) > 1)}, and "
        f"SageMaker keeps any one host's: {', '.join(map(repr, names[:_MOST_NAMED]))}{more}."
    )


def files_in(folder: Path) -> Files:
    """Links count as files, and are never followed."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_symlink() or path.is_file()]
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _are_alike(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        return first.is_symlink() == second.is_symlink() and first.readlink() == second.readlink()
    return first == second or filecmp.cmp(first, second, shallow=False)
