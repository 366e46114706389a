"""What can be seen of this host's workers: their steps, their output, their stacks and reasons."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..contract.builtin_protocol import Workspace
from ..contract.layout import Layout
from ..contract.verdict import read_own_failure
from .events import Inbox
from .link.sockets import in_background
from .process.child import Children, Process, Role
from .process.rank_files import Evidence, read_text

if TYPE_CHECKING:
    from .monitor.stacks import Sampler


class Observer:
    def __init__(
        self, layout: Layout, workspace: Workspace, children: Children, is_built_in: bool
    ) -> None:
        self.setup_failure_file = workspace.folder / "setup.failure"
        self._layout = layout
        self._workspace = workspace
        self._children = children
        self._is_built_in = is_built_in
        self._sampler: Sampler | None = None

    def evidence(self, rank: int) -> Evidence:
        return Evidence(self._workspace.folder / f"rank-{rank}")

    def announced_exit_code(self, process: Process) -> int:
        """Zero, unless the worker has said that it is failing."""
        ending = process.rank is not None and self.evidence(process.rank).ending(process.pid)
        return ending.exit_code if ending else 0

    def own_account(self, process: Process) -> tuple[str, bool]:
        """The reason that the process itself gave, and whether that is a refusal of the job."""
        if process.role is Role.SETUP:
            return read_text(self.setup_failure_file), True
        if process.rank is None:
            return "", False
        if not self._is_built_in:
            return read_own_failure(self._layout), False
        refusal = read_text(self._workspace.refusal_file(process.rank))
        return refusal or read_text(self._workspace.failure_file(process.rank)), bool(refusal)

    def warnings(self, process: Process) -> list[str]:
        """A built-in model's, which it has logged itself."""
        if process.rank is None:
            return []
        return read_text(self._workspace.warnings_file(process.rank)).splitlines()

    def departures(self, process: Process) -> list[int]:
        """The ranks in or under a worker that had joined the others, and have lately ended well."""
        if process.rank is None:
            return []
        ranks = self.evidence(process.rank).departures()
        return [process.rank if rank is None else rank for rank in ranks]

    def last_step(self, process: Process) -> int | None:
        text = "" if process.rank is None else read_text(self._workspace.step_file(process.rank))
        return int(text) if text.isdecimal() else None

    def progress(self) -> object:
        """Changes with every step and every output."""
        return [
            (self.last_step(process), [relay.progress for relay in process.relays])
            for process in self._children.running(Role.WORKER)
        ]

    def sample(self, code: Path, trains: bool, inbox: Inbox) -> None:
        """Posts Sampled, in a while."""
        from .monitor.stacks import Sampler

        sampler = self._sampler = self._sampler or Sampler(code, self._workspace.folder)
        running = self._children.running(Role.WORKER) if trains else []
        ranks = {p.rank: (p.roots, self.evidence(p.rank)) for p in running if p.rank is not None}
        in_background(lambda: inbox.put(sampler.take(ranks)))
