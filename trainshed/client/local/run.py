"""The handle of a run on this machine."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path

from ...contract.archives import extract
from ...contract.cluster import in_rank_order
from ...contract.config_files import read_object
from ...contract.errors import JobError
from ...contract.verdict import STOPPED
from ..handle import Details, FileReader, JobHandle, LogLine, Status, read_folder
from .folder import RunFolder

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
            reason=reason,
            model=str(model) if model.exists() else None,
            metrics=self._results(),
        )
        advice = []
        if exit_code is None and not has_command:
            advice.append("The command that ran it has gone, though its hosts may not have.")
        if exit_code != 0 and not has_command:
            advice.append(self._folder.how_to_resume)
        return Details(status, facts, facts["metrics"], advice)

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
            yield self.details()
            for host in self.hosts:
                # When a fault brings new hosts, the logs that were being read are moved aside.
                moved = self.path.glob(f"earlier/*/logs/{host}.log")
                logs = [path for path in moved if path.stat().st_ino in positions]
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

    def extract_model(self, folder: str | PathLike[str]) -> Path:
        if not self._folder.model_archive.exists():
            raise JobError(f"{self.path} has no model.")
        extract(self._folder.model_archive, Path(folder))
        return Path(folder)

    def report(self, path: str | PathLike[str]) -> Path:
        from ..report.page import report_on  # Its libraries are slow to load.

        return report_on(self, Path(path))

    def _results(self) -> dict[str, float]:
        path = self._folder.output / "results.json"
        try:
            values = {} if path.is_symlink() else read_object(path)
        except JobError:  # Only the built-in models are sure to write one.
            return {}
        return {name: value for name, value in values.items() if type(value) in (int, float)}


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
