"""How a worker is told to save and exit, and how it is told that another rank has failed."""

import signal
from typing import NamedTuple

from ...contract.builtin_protocol import ABORT_SIGNAL
from ...contract.verdict import STOPPED
from .tree import send
from .worker import ScriptWorker, WorkerProcess


class ModelStop(NamedTuple):
    """A built-in model's ranks agree on a step, save together, and exit with 143."""

    worker: WorkerProcess
    needs_peers: bool = True
    """So a failure during a stop is one, and ends the other ranks."""

    def ask(self, grace: float) -> None:
        self.worker.allow(grace)
        send(self.worker.pid, signal.SIGTERM)  # Its data loaders must live while it saves.

    def abort(self, grace: float) -> None:
        self.worker.signal_group(ABORT_SIGNAL, grace)

    def means_stop(self, exit_code: int) -> bool:
        return exit_code == STOPPED


class ScriptStop(NamedTuple):
    """A script's trainers get SIGTERM through their wrappers, and each saves as best it can.

    A trainer may say in its rank's files that it agrees on stops, as a built-in model does.
    """

    worker: ScriptWorker
    needs_peers: bool = False

    def ask(self, grace: float) -> None:
        self.worker.allow(grace)
        self.worker.begin_stop(is_abort=False)

    def abort(self, grace: float) -> None:
        self.worker.allow(grace)
        self.worker.begin_stop(is_abort=True)

    def means_stop(self, exit_code: int) -> bool:
        return exit_code == STOPPED and bool(self.worker.files.agreeing())


def stop_style(worker: WorkerProcess) -> ModelStop | ScriptStop:
    return ScriptStop(worker) if isinstance(worker, ScriptWorker) else ModelStop(worker)
