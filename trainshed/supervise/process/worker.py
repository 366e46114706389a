"""A rank's process and, for a script, all that it starts, which may well outlive it."""

import math
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ...dispatch.program import Program
from ..log import STDOUT
from .child import DRAIN_TIMEOUT, Process, Role
from .rank_files import PREFIX_VARIABLE, RankFiles
from .relay import Relay
from .tree import ProcessTree, bytes_moved, is_alive, link, send, status_fields, was_started_with

if TYPE_CHECKING:
    from .background import Background
    from .wrappers import WrappedStop


class WorkerProcess(Process):
    def __init__(
        self, program: Program, environment: Mapping[str, str], tag: str, files: RankFiles
    ) -> None:
        command, folder = program.command, program.folder
        super().__init__(Role.WORKER, program.name, command, environment, folder, tag)
        self.rank = files.rank
        self.title = f"rank {files.rank}"
        self.files = files
        self.orphans: list[int] = []
        """Its descendants that are now children of `train`. Only a script's are left alive."""

    @property
    def roots(self) -> list[int]:
        """The topmost of its processes."""
        return [self.pid, *self.orphans] if self.status is None else self.orphans

    @property
    def has_leftovers(self) -> bool:
        """Even such as nobody waits for."""
        return bool(self.orphans) and not self.was_killed

    @property
    def announced_exit_code(self) -> int:
        """Zero, unless it has said that it is failing."""
        report = self.files.exit_report(self.pid)
        return report.exit_code if report else 0

    @property
    def progress(self) -> object:
        """Changes with every step and every output."""
        return self.files.last_step(), [relay.progress for relay in self.relays]

    def stuck_after_failing(self, grace: float) -> list[int]:
        """Descendants that have failed, but have neither exited nor written for that long."""
        return []


class ScriptWorker(WorkerProcess):
    def __init__(
        self,
        program: Program,
        environment: Mapping[str, str],
        tag: str,
        files: RankFiles,
        kept: Sequence[Path],
    ) -> None:
        """`kept` are the folders of the model and the checkpoints."""
        super().__init__(program, environment, tag, files)
        self.background: Background | None = None
        """Set when it has ended well and left orphans."""
        self.stop: WrappedStop | None = None
        self._kept = kept
        self._seen: set[int] = set()
        """All its processes, as of the last look."""
        self._last_write: dict[int, tuple[int, float]] = {}

    def look(self, tree: ProcessTree) -> None:
        """Finds its descendants, and moves a stop or a wait along."""
        adopted = tree.children(os.getpid())
        self.orphans = [pid for pid in adopted if pid != self.pid and self._is_own(pid)]
        self._seen = set(tree.members(self.roots))
        if self.status is not None and self.kill_at < math.inf:
            self.begin_stop(is_abort=True)  # A failing worker was spared only while it lived.
        if self.stop:
            self.stop.advance(tree, self.roots)
        elif self.status == 0 and (self.orphans or self.background):
            from .background import Background  # Few jobs need it.

            self.background = self.background or Background(self._kept)
            self.background.review(tree, self.orphans)
        if self.was_killed:
            self.kill()

    def begin_stop(self, is_abort: bool) -> None:
        from .wrappers import WrappedStop

        self.stop = self.stop or WrappedStop(self.files, self._relay, is_abort)

    def stuck_after_failing(self, grace: float) -> list[int]:
        stuck, now = [], time.monotonic()
        for report in self.files.exit_reports():
            pid = report.pid
            is_same_process = status_fields(pid)[1:2] == [str(report.parent)]
            if pid == self.pid or not is_same_process or not is_alive(pid):
                continue
            _, written = bytes_moved(pid)
            written_before, since = self._last_write.get(pid, (None, now))
            if written != written_before:
                self._last_write[pid] = written, now
            elif now - since >= grace:
                stuck.append(pid)
        return stuck

    def kill(self) -> None:
        super().kill()
        for pid in self._seen:
            send(pid, signal.SIGKILL)

    def await_last_words(self) -> None:
        # The cause of a failure may still be on its way through a tee.
        if self.status and any(link(pid, "fd/0").startswith("pipe:") for pid in self.orphans):
            deadline = time.monotonic() + DRAIN_TIMEOUT
            for relay in self.relays:
                relay.join(max(0, deadline - time.monotonic()))
        super().await_last_words()

    def _end_strays(self) -> None:
        """They are followed instead."""

    def _has_awaited_strays(self) -> bool:
        if self.background and not self.stop:
            return bool(self.background.awaited)
        return bool(self.orphans)

    def _is_own(self, pid: int) -> bool:
        is_in_session = status_fields(pid)[3:4] == [str(self.pid)]
        if is_in_session or pid in self._seen:
            return True
        return was_started_with(pid, f"{PREFIX_VARIABLE}={self.files.prefix}")

    def _relay(self, pipe: IO[bytes]) -> None:
        self.relays.append(Relay(pipe, STDOUT, self._tag))
