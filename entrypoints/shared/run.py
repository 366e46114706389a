"""One rank of a built-in model: what `train` told it, and how it answers."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from trainshed.contract import builtin_protocol
from trainshed.contract.channels import Channel
from trainshed.contract.errors import JobError
from trainshed.contract.verdict import FAILED, STOPPED
from trainshed.dispatch.declaration import Model, Options

from .training.pacing import Clock


class Stopped(Exception):
    """All ranks have agreed to end early, because the job was told to stop."""


class Run:
    def __init__(self, model: Model, options: Options) -> None:
        environment = os.environ
        self.model = model
        self.options = options
        self.rank = int(environment["RANK"])
        self.local_rank = int(environment["LOCAL_RANK"])
        self.world_size = int(environment["WORLD_SIZE"])
        self.cpus = int(environment["SM_NUM_CPUS"])
        self.start_timeout = float(environment[builtin_protocol.START_TIMEOUT_VARIABLE])
        self.model_folder = Path(environment["SM_MODEL_DIR"])
        self.output_folder = Path(environment["SM_OUTPUT_DATA_DIR"])
        self.checkpoint_folder = Path(environment[builtin_protocol.CHECKPOINTS_VARIABLE])
        self.on_mismatch = environment[builtin_protocol.MISMATCH_VARIABLE]
        self.inputs: dict[str, str] = {}
        """Digests of the data and the starting weights, for checkpoints. Rank 0's count."""
        synced = Path(environment[builtin_protocol.TENSORBOARD_VARIABLE])
        self.tensorboard_folder = synced if synced.is_dir() else self.output_folder / "tensorboard"
        self.channels = {
            use.name: Path(path)
            for use in model.channels
            if (path := environment.get(f"SM_CHANNEL_{use.name.upper()}"))
        }
        modes = json.loads(environment["SM_INPUT_DATA_CONFIG"])
        self.sharded_channels = {
            name
            for name in self.channels
            if Channel(Path(), modes[name]).is_sharded and self.world_size > 1
        }
        self.stop_requested = False
        self.clock = Clock(_workspace().times_file(self.rank))
        self._speaks = self.is_main
        self.scratch = _workspace().scratch
        self.scratch.mkdir(exist_ok=True)
        self._step_file = os.open(
            _workspace().step_file(self.rank), os.O_WRONLY | os.O_CREAT, 0o644
        )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def say(self, text: str) -> None:
        """Logs once for the whole job."""
        if self._speaks:
            print(text, flush=True)

    def warn(self, text: str) -> None:
        """Like `say`, for what the job record must have too."""
        if not self._speaks:
            return
        line = " ".join(text.splitlines())
        print(f"Warning: {line}", flush=True)
        file = _workspace().warnings_file(self.rank)
        # The warning may be that the disk is full.
        with contextlib.suppress(OSError), file.open("ab") as warnings:
            warnings.write(f"{line}\n".encode(errors="replace"))

    def say_not_needed(self, options: Iterable[str], reason: str) -> None:
        """Of those that the job has set."""
        for key in filter(None, map(self.options.spelling.get, options)):
            self.say(f"Hyperparameter {key!r} is not needed: {reason}.")

    def check_gpus(self, usable: int, is_cuda_build: bool) -> None:
        """A framework that cannot start CUDA falls back to the CPU, at the price of the GPUs."""
        if is_cuda_build and not usable and int(os.environ["SM_NUM_GPUS"]):
            raise JobError(
                f"This host has GPUs, but {self.model.framework} cannot use them.\n"
                "The log may say why. To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
            )

    def check_own_gpu(self, usable: int) -> None:
        if self.local_rank >= usable:
            raise JobError(
                f"There are more processes on this host than its {usable} GPUs. "
                "Lower trainshed_processes_per_host."
            )

    def report_step(self, step: int) -> None:
        os.pwrite(self._step_file, b"%20d" % step, 0)

    @contextlib.contextmanager
    def noting_stop(self) -> Iterator[None]:
        """Inside, SIGTERM sets `stop_requested`. Outside there is nothing to save, so it kills."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stop_requested", True))
        try:
            yield
        finally:
            # A second SIGTERM must not cut short a rank that is already on its way out.
            if not self.stop_requested:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.stop_requested:
            raise Stopped

    @contextlib.contextmanager
    def one_at_a_time(self, name: str) -> Iterator[None]:
        """Among the ranks of this host."""
        with (self.scratch / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def once_per_host(self, name: str, fill: Callable[[Path], None]) -> Path:
        """A scratch folder that the first rank to ask fills, while its neighbours wait."""
        folder, done = self.scratch / name, self.scratch / f"{name}.done"
        with self.one_at_a_time(name):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                self._speaks = self.rank == self.local_rank  # Any rank of the first host.
                fill(folder)
                self._speaks = self.is_main
                done.touch()
        return folder


def run_model(model: Model, train: Callable[[Run], None]) -> NoReturn:
    """The whole of a model's main: every way out leaves an exit code and, if needed, a reason."""
    if builtin_protocol.WORKSPACE_VARIABLE not in os.environ:
        sys.exit(f"The {model.name} model is started by `train` or `trainshed run`.")
    arguments = [argument.removeprefix("--").partition("=")[::2] for argument in sys.argv[1:]]
    del sys.argv[1:]  # Frameworks look there unasked.
    exit_code = 0
    try:
        run = Run(model, model.parse_options(arguments))
        with contextlib.closing(run.clock):
            train(run)
    except Stopped:
        exit_code = STOPPED
    except BaseException as error:  # A library's sys.exit(0) does not mean that a model is trained.
        exit_code = FAILED
        if not isinstance(error, JobError):
            traceback.print_exc()
        try:
            workspace, rank = _workspace(), int(os.environ["RANK"])
            file = workspace.refusal_file if isinstance(error, JobError) else workspace.failure_file
            file(rank).write_text(_account(error), "utf-8", "replace")
        except OSError:  # The disk is full, so `train` must find the reason in the log.
            print(_account(error).splitlines()[0], file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    # Exit hooks would wait for data loaders and for peers that may be gone.
    os._exit(exit_code)


def _account(error: BaseException) -> str:
    if isinstance(error, JobError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error}\nIn {frame.name}, {frame.filename}:{frame.lineno}"


def _workspace() -> builtin_protocol.Workspace:
    return builtin_protocol.Workspace(Path(os.environ[builtin_protocol.WORKSPACE_VARIABLE]))
