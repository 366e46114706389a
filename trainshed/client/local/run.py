"""The handle of a run on this machine."""

import contextlib
import math
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from ...contract.archives import extract
from ...contract.cluster import in_rank_order
from ...contract.config_files import read_object
from ...contract.errors import JobError
from ...contract.hyperparameters import Hyperparameters, read_hyperparameters
from ...contract.secrets import find_secrets
from ...contract.verdict import STOPPED
from ..handle import Details, FileReader, JobHandle, LogLine, Part, Status, read_folder
from ..jobfile.saved import shown_hyperparameters
from ..source.files import os_errors
from ..terminal import working
from .folder import RunFolder, short_name

NO_MODEL = "To leave a model, a script must save it in the folder SM_MODEL_DIR, /opt/ml/model."
_POLL_SECONDS = 0.25


class LocalRun(JobHandle):
    is_billed = False

    def __init__(self, path: str | PathLike[str]) -> None:
        self._folder = RunFolder(Path(path))
        self.path = self._folder.path
        self.name = str(self._folder.facts().get("name"))

    def __repr__(self) -> str:
        return f"<LocalRun {self.path}>"

    @property
    def hosts(self) -> tuple[str, ...]:
        return in_rank_order(path.name for path in self._folder.trees.glob("*"))

    @property
    def reference(self) -> str:
        return short_name(self.path)

    @property
    def started(self) -> float:
        """Version 0.1.0 noted no time, but wrote each host's configuration at the start."""
        if started := self._folder.facts().get("started"):
            return float(started)
        configurations = [self._folder.layout(host).resource_config for host in self.hosts]
        files = [*configurations, self.path / "run.json"]
        return next(path.stat().st_mtime for path in files if path.exists())

    def sent_hyperparameters(self) -> Hyperparameters:
        """As the hosts got them. Their secrets may or may not have been masked since."""
        for host in self.hosts:
            with contextlib.suppress(JobError):
                return read_hyperparameters(self._folder.layout(host).hyperparameters)
        return Hyperparameters({})

    def command(self, verb: str) -> str:
        return f"trainshed {verb} {shlex.quote(str(self.path))}"

    def details(self) -> Details:
        has_command = self._folder.has_command()  # First, since the command may end meanwhile.
        facts, model = self._folder.facts(), self._folder.model_archive
        exit_code, reason = facts.get("exit_code"), facts.get("reason", "")
        if exit_code is None:
            state = "Stopping" if has_command and self._folder.is_asked_to_stop() else "InProgress"
        elif exit_code == 0:
            state = "Completed"
        else:
            state = "Stopped" if exit_code == STOPPED and not reason else "Failed"
        status = Status(
            name=self.name,
            state=state,
            exit_code=exit_code,
            hosts=len(self.hosts),
            phase="Abandoned" if exit_code is None and not has_command else "",
            reason=reason,
            model=str(model) if model.exists() else None,
            metrics=self._results() or facts.get("final_metrics", {}),
        )
        advice = []
        if exit_code is None and not has_command:
            advice.append("The command that ran it has gone, though its hosts may not have.")
        if exit_code != 0 and not has_command:
            advice.append(self._folder.how_to_resume)
        return Details(
            status=status,
            description=facts,
            metric_regexes=facts["metrics"],
            advice=advice,
            hardware={"Instances": self._instances(facts)},
            hyperparameters=self._hyperparameters(facts),
            started=self.started,
        )

    def cost(self, details: Details) -> float | None:
        return 0.0

    def wait(self) -> Status:
        while self._folder.has_command():
            time.sleep(_POLL_SECONDS)
        return self.status()

    def stop(self) -> bool:
        can_stop = self.status().state == "InProgress" and self._folder.has_command()
        if can_stop:
            self._folder.ask_to_stop()
        return can_stop

    def watch(self, follow: bool) -> Iterator[LogLine | Details]:
        """Each round has one host's lines after another's."""
        positions: dict[int, int] = {}
        while True:
            is_followed = follow and self._folder.has_command()
            details = self.details()
            yield details
            # A fault that brings new hosts moves the logs aside, also while they are being read.
            interrupted_in = details.description.get("interrupted_in")
            for host in self.hosts:
                logs = [
                    path
                    for path in self._folder.earlier.glob(f"*/logs/{host}.log")
                    if path.parents[1].name == interrupted_in or path.stat().st_ino in positions
                ]
                for path in (*logs, self._folder.log(host)):
                    for line in _new_lines(path, positions, is_growing=is_followed):
                        yield LogLine(host, line)
            if not is_followed:
                return
            time.sleep(_POLL_SECONDS)

    def read_output(self, is_wanted: Callable[[str], bool], read: FileReader) -> None:
        """From the hosts' own folders, since only a run that has ended has them merged."""
        for host in reversed(self.hosts):
            read_folder(self._folder.layout(host).output_data, is_wanted, read)

    def fetch(self, part: Part, folder: Path) -> None:
        own = self._folder
        places = {"model": own.model_archive, "output": own.output, "checkpoints": own.checkpoints}
        source = places[part]
        if not (source.is_file() or any(source.glob("*"))):
            advice = f" {NO_MODEL}" if part == "model" and self.status().exit_code == 0 else ""
            raise JobError(f"{self.path} has no {part}.{advice}")
        if folder.resolve().is_relative_to(source):
            raise JobError(f"{source} cannot be copied into itself.")
        with working(f"Copying the {part}"), os_errors(f"The {part} cannot be copied"):
            if part == "model":
                extract(source, folder)
            else:
                shutil.copytree(source, folder, symlinks=True, dirs_exist_ok=True)

    def report(self, path: str | PathLike[str]) -> Path:
        from ..report.page import report_on  # Its libraries are slow to load.

        return report_on(self, Path(path))

    def _instances(self, facts: dict[str, Any]) -> str:
        gpus = facts.get("gpus", 0)
        kind = {"docker": "container", "processes": "process"}.get(facts.get("engine", ""), "local")
        each = f" with {gpus} GPU{'s' * (gpus > 1)}" if gpus else ""
        return f"{len(self.hosts)} x {kind}{each}"

    def _hyperparameters(self, facts: dict[str, Any]) -> dict[str, str]:
        if "hyperparameters" in facts:
            return dict(facts["hyperparameters"])
        sent = self.sent_hyperparameters()  # Version 0.1.0 kept them only there.
        return shown_hyperparameters(sent.sent, find_secrets(sent, {}))

    def _results(self) -> dict[str, float]:
        path = self._folder.output / "results.json"
        try:
            values = {} if path.is_symlink() else read_object(path)
        except JobError:  # Only the built-in models are sure to write one.
            return {}
        numbers = {name: value for name, value in values.items() if type(value) in (int, float)}
        return {name: value for name, value in numbers.items() if abs(value) < math.inf}


def _new_lines(path: Path, positions: dict[int, int], is_growing: bool) -> Iterator[str]:
    """`positions` has how far each file has been read, by its inode."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        inode = os.fstat(file.fileno()).st_ino
        file.seek(positions.setdefault(inode, 0))
        for line in file:
            if is_growing and not line.endswith(b"\n"):
                return
            positions[inode] += len(line)
            yield line.removesuffix(b"\n").decode(errors="replace")
