"""A run on this machine, with the same calls as a job on SageMaker has."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from ...contract.archives import extract
from ...contract.cluster import in_rank_order
from ...contract.config_files import read_object
from ...contract.errors import JobError
from ...contract.verdict import STOPPED
from ..handle import LogLine, Status
from .folder import RunFolder


class LocalRun:
    def __init__(self, path: str | PathLike[str]) -> None:
        self._folder = RunFolder(Path(path))
        self.path = self._folder.path
        self.name = str(self._folder.facts().get("name"))

    def __repr__(self) -> str:
        return f"<LocalRun {self.path}>"

    def status(self) -> Status:
        facts, model = self._folder.facts(), self._folder.model_archive
        exit_code, reason = facts.get("exit_code"), facts.get("reason", "")
        state = "Stopped" if exit_code == STOPPED and not reason else "Failed"
        results = self._folder.output / "results.json"
        try:
            values = {} if results.is_symlink() else read_object(results)
        except JobError:  # Only the built-in models are sure to write one.
            values = {}
        return Status(
            name=self.name,
            state="InProgress" if exit_code is None else state if exit_code else "Completed",
            exit_code=exit_code,
            hosts=len(self.hosts),
            reason=reason,
            model=str(model) if model.exists() else None,
            metrics={name: value for name, value in values.items() if type(value) in (int, float)},
        )

    @property
    def hosts(self) -> tuple[str, ...]:
        return in_rank_order(path.name for path in self._folder.trees.glob("*"))

    def logs(self) -> Iterator[LogLine]:
        """Host after host."""
        for host in self.hosts:
            if (path := self._folder.logs / f"{host}.log").exists():
                with path.open("rb") as file:
                    for line in file:
                        yield LogLine(host, line.removesuffix(b"\n").decode(errors="replace"))

    def extract_model(self, folder: str | PathLike[str]) -> Path:
        if not self._folder.model_archive.exists():
            raise JobError(f"{self.path} has no model.")
        extract(self._folder.model_archive, Path(folder))
        return Path(folder)

    def report(self, path: str | PathLike[str]) -> Path:
        from ..report.page import write_report
        from ..report.sources import of_local_run

        return write_report(of_local_run(self), Path(path))
