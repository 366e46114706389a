"""This host's monitor, as the host's loop sees it. A thread does the looking, and may stall."""

import contextlib
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...contract.builtin_protocol import Workspace
from ...contract.job import Job
from ...contract.record import Account
from ...dispatch.plan import Plan
from ..journal import Journal
from ..link.messages import LeastBlocked, Message, Saved, Unfit
from ..log import masked
from ..process.child import Process, Role
from .account import RankTime, Stint, make_account, read_model_times

if TYPE_CHECKING:
    from .observer import Observer

_FIRST_LOOK = 2.0
_LAST_LOOK_TIMEOUT = 3.0
_MOST_CHECKPOINT_FILES = 10_000
_LOGS = (".log", ".txt", ".csv", ".jsonl")


class Watch:
    def __init__(self, job: Job, workspace: Workspace, journal: Journal, gpu: str) -> None:
        """`gpu` is the name of the host's GPUs, if it has any."""
        self._job = job
        self._workspace = workspace
        self._journal = journal
        self._gpu = gpu
        self._gpu_file = workspace.folder / "gpus.json"
        self._gpu_errors: set[tuple[int, int, bool]] = set()
        self._created = time.time()
        self._stints: list[Stint] = []
        self._observer: Observer | None = None
        self._news: deque[Message] = deque()
        self._thread: threading.Thread | None = None
        self._is_over = threading.Event()
        self._has_succeeded = False

    def begin(self, plan: Plan) -> Process | None:
        """As the workers start. The first time, it may start a process that reads the GPUs."""
        self._stints.append(stint := Stint(time.time()))
        if not self._thread or not self._thread.is_alive():
            self._is_over.clear()
            self._thread = threading.Thread(target=self._run, args=(plan, stint), daemon=True)
            self._thread.start()
        if not self._gpu or len(self._stints) > 1:
            return None
        command = [sys.executable, "-m", f"{__package__}.nvml", str(self._gpu_file)]
        return Process(Role.COMPANION, "the GPU monitor", command, self._job.environment, Path("/"))

    def end(self, has_succeeded: bool) -> None:
        """Once the workers have gone."""
        if self._thread and self._stints[-1].ended == math.inf:
            self._stints[-1].ended = time.time()
            self._has_succeeded = has_succeeded
            self._is_over.set()
            self._thread.join(_LAST_LOOK_TIMEOUT)

    def news(self) -> Iterator[Message]:
        """For the leader."""
        while self._news:
            yield self._news.popleft()
        if self._gpu:
            yield from self._new_gpu_errors()

    def hear(self, message: LeastBlocked | Saved) -> None:
        if isinstance(message, LeastBlocked) and self._stints:
            self._stints[-1].least_blocked = message.share
        elif isinstance(message, Saved):
            for stint in self._stints:
                if stint.began < message.time <= stint.ended:
                    stint.saved_at = max(stint.saved_at, message.time)

    def account(self) -> Account:
        self.end(has_succeeded=False)
        ready = next((each.time for each in self._journal.timeline if each.kind == "ready"), None)
        return make_account(self._created, ready, self._stints, time.time(), self._gpu)

    def usage(self) -> dict[str, list[float | None]]:
        return self._observer.usage.columns() if self._observer else {}

    def profile(self) -> dict[str, float]:
        is_settled = self._thread and not self._thread.is_alive()
        stacks = self._observer.profile.folded() if self._observer and is_settled else {}
        return {masked(stack): seconds for stack, seconds in stacks.items()}

    def _run(self, plan: Plan, stint: Stint) -> None:
        sampled: dict[int, RankTime] = {}
        # A job that ends at once does not pay for the observer's imports.
        if not self._is_over.wait(_FIRST_LOOK) or any(self._workspace.folder.glob("*.samples")):
            sampled = self._observe(plan, stint.began)
        for worker in plan.workers if plan.program.is_built_in else ():
            if own := read_model_times(self._workspace.times_file(worker.rank), stint.began):
                sampled[worker.rank] = own.with_waits_in(sampled.get(worker.rank))
        stint.ranks = list(sampled.values())
        if self._job.settings.max_restarts and not self._has_succeeded:
            self._news.append(Saved(_last_save([self._job.checkpoints, self._job.layout.model])))

    def _observe(self, plan: Plan, began: float) -> dict[int, RankTime]:
        from .observer import INTERVAL, Observer

        folders = plan.program.folder, self._workspace.folder, self._gpu_file
        tell = self._news.append if plan.trains else lambda _: None
        observer = self._observer or Observer(self._job, *folders, tell)
        self._observer = observer
        observer.begin(began)
        while not self._is_over.wait(INTERVAL):
            observer.look()
        return observer.conclude(self._has_succeeded)

    def _new_gpu_errors(self) -> Iterator[Unfit]:
        from .gpus import IN_USE, read_gpus

        states, errors = read_gpus(self._gpu_file)
        used = {state.gpu for state in states if (state.busy or 0) >= IN_USE}
        used |= self._observer.used_gpus if self._observer else set()
        for error in errors:
            key = error.gpu, error.xid, error.needs_reset
            if key not in self._gpu_errors and not error.is_harmless:
                self._gpu_errors.add(key)
                text = error.describe(self._job.cluster.current_host)
                self._journal.warn(text)
                if error.needs_reset:
                    yield Unfit(text, must_end=error.gpu in used and not self._is_over.is_set())


def _last_save(folders: Sequence[Path]) -> float:
    """When a file there was last written that is not a log."""
    newest, count = 0.0, 0
    for folder, _, names in (entry for top in folders for entry in os.walk(top)):
        for name in names:
            if not name.endswith(_LOGS) and "tfevents" not in name:
                with contextlib.suppress(OSError):
                    newest = max(newest, os.lstat(os.path.join(folder, name)).st_mtime)
        if (count := count + len(names)) > _MOST_CHECKPOINT_FILES:
            break
    return newest
