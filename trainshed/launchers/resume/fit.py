"""One fit on one rank, in any framework: when it saves, how it stops, and what it resumes.

Every rank makes the same calls, in the same order.
"""

import contextlib
import errno
import fcntl
import importlib
import itertools
import math
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from ...checkpoints.recipes import Recipe
from ...checkpoints.store import Checkpoints
from ...contract.errors import JobError
from . import worker
from .identity import job_choices, name_of_fit
from .side_files import SideFiles
from .teams import Ranks
from .voting import Ballot, Sigterm

State = dict[str, Any]

LIMIT = "number of steps or epochs"
STOPPED = 128 + signal.SIGTERM
MOST_FITS = 100
_SEARCHES = ("optuna", "keras_tuner", "ray.tune", "hyperopt")
_STEPS_FOR_OWN_HANDLER = 2

_names_taken: set[str] = set()
_running: list["Fit"] = []


def is_watched() -> bool:
    """Signals reach only the main thread, and a fit inside another is a part of its step."""
    return worker.is_on() and threading.current_thread() is threading.main_thread() and not _running


def is_first() -> bool:
    return not _names_taken


def has_loaded_own_weights() -> bool:
    """Before a later fit, they are only the result of an earlier one."""
    files = sys.modules["_trainshed_adapters.resume"].loaded_files
    return is_first() and any(map(worker.is_kept, files))


def is_resume_point(path: object) -> bool:
    """One among the job's inputs is only where the script starts from, in every attempt."""
    if not isinstance(path, str | os.PathLike):
        return bool(path)
    inputs = Path(os.environ["SM_INPUT_DIR"])
    return bool(path) and inputs not in Path(os.path.abspath(path)).parents


def leave_alone(method: str, reason: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        worker.warn(f"auto_resume cannot keep the work of {method}: {reason}.")


class Fit:
    def __init__(
        self,
        method: str,
        ranks: Ranks,
        write: Callable[[Path], State],
        needed_files: Callable[[], Iterable[Path]] = tuple,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """`write` puts what the ranks share in a folder, and returns what is this rank's own."""
        self.ranks = ranks
        self.side_files = SideFiles()
        self.resumed: State | None = None
        self.folder = Path()
        """Of the resumed checkpoint, until the first step."""
        self.was_finished = False
        """Whether an earlier attempt has done all of it."""
        self._method, self._write = method, write
        self._needed_files, self._on_stop = needed_files, on_stop
        self._store: Checkpoints | None = None
        self._claim: IO[str] | None = None
        self._scratch: Path | None = None
        self._resumes_itself = False
        self._saved_at = time.monotonic()
        self._ballot = Ballot(ranks)
        self._sigterm = Sigterm()
        self._steps_left = math.inf
        self._step_file = os.open(worker.own_file("step"), os.O_WRONLY | os.O_CREAT, 0o644)

    def __enter__(self) -> "Fit":
        _running.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._steps_left < math.inf:
            _exit()
        _running.remove(self)
        os.close(self._step_file)
        if self._claim:
            # A fit that failed may be tried again by a shell script, and then resumes.
            self._claim.write("done" if kind in (None, GeneratorExit) else "")
            self._claim.close()
        self._sigterm.hand_back()

    def open(self, describe: Callable[[], Recipe], resumes_itself: bool = False) -> None:
        """Finds the checkpoint to go on from, if any."""
        self._resumes_itself = self.ranks.any(resumes_itself)
        if self._resumes_itself:
            return
        prepared = self.ranks.from_main(self._prepare(describe) if self.ranks.is_main else None)
        if isinstance(prepared, str):
            self._warn(f"auto_resume cannot keep the work of {self._method}: {prepared}.")
            return
        assert prepared
        name, recipe = prepared[0], Recipe(*prepared[1:])
        _names_taken.add(name)
        importlib.import_module("_trainshed_adapters.resume").hide_checkpoints()
        orders = worker.orders()
        root = Path(orders.folder, name)
        self._store = Checkpoints(root, recipe, orders.on_mismatch, worker.warn, self.ranks)
        step = self._resume(self._store, root)
        start = f"resumes at step {step}" if self.resumed else "starts from the beginning"
        timer = f"every {orders.every:g} s and " if orders.every else ""
        if self.was_finished:
            self._say(f"was finished at step {step}, and is restored from {root}.")
        else:
            self._say(f"{start}. It saves {timer}on a stop, in {root}.")

    @property
    def may_save_next(self) -> bool:
        """Whether the next call of `reach` could save."""
        return self._ballot.is_next

    def reach(self, step: int) -> None:
        """Call it between steps, wherever a save could be resumed. On a stop it never returns."""
        with contextlib.suppress(OSError):
            os.pwrite(self._step_file, b"%20d" % step, 0)
        self._steps_left -= 1
        if self._steps_left <= 0:
            _exit()
        if self._steps_left < math.inf or not self._ballot.is_due():
            return
        every = worker.orders().every
        is_late = 0 < every <= time.monotonic() - self._saved_at
        stops, saves = self._ballot.vote(self._sigterm.was_heard, is_late)
        if not self._sigterm.is_taken:
            self._begin(step)
        elif stops or saves:
            self._save(step, is_finished=False)
        # Only now: until the first step, a stop was left to end the process.
        self._sigterm.take()
        if stops:
            self._stop(step)

    def finish(self, step: int, is_early: bool = False) -> None:
        if self._steps_left < math.inf:
            _exit()
        self._sigterm.take()
        # The script's own handler may have heard a stop before the fit began, and cut it short.
        is_doubtful = self.ranks.any(is_early and self._sigterm.has_theirs)
        if not (self.was_finished or is_doubtful):
            self._save(step, is_finished=True)
        self._drop_scratch()
        if self.ranks.any(self._sigterm.was_heard):
            self._stop(step)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """A state that is half loaded must not be trained, so the job fails, and says why."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            _refuse(
                f"auto_resume could not load {self.folder}: {type(error).__name__}: {error}\n"
                "To train from the beginning, delete it, or set trainshed_auto_resume to false."
            )

    def _prepare(self, describe: Callable[[], Recipe]) -> tuple[str, Any, Any] | str:
        """The name of the fit's folder and the two parts of its recipe, or else why it has none."""
        if "_trainshed_adapters" not in sys.modules:
            return "a shell script has replaced PYTHONPATH. Add to that variable instead"
        if search := next(filter(sys.modules.__contains__, _SEARCHES), None):
            return f"the script uses {search}, whose trials cannot be told apart"
        if self.ranks.size == 1 and multiprocessing.parent_process():
            return "it runs in a process of multiprocessing's"
        if len(_names_taken) >= MOST_FITS:
            return f"only a script's first {MOST_FITS} fits are saved"
        try:
            recipe = describe()
            choices = {**job_choices(), **recipe.choices, "number of processes": self.ranks.size}
            return self._claim_name(), recipe.identity, choices
        except Exception as error:  # The script matters more.
            return f"it could not be compared with a checkpoint ({type(error).__name__}: {error})"

    def _claim_name(self) -> str:
        """Fits that look alike are numbered, even in separate processes of one shell script."""
        stem = f"fit-{name_of_fit()}"
        if self.ranks.size == 1 and (worker.HOST, os.environ.get("RANK", "0")) != _first_rank():
            stem += f"-{worker.HOST}-{os.environ.get('RANK', '0')}"
        for number in itertools.count(1):
            name = f"{stem}-{number}"
            claim = worker.own_file(name).open("a")
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if name not in _names_taken and not os.fstat(claim.fileno()).st_size:
                    self._claim = claim
                    break
            claim.close()
        return name

    def _resume(self, store: Checkpoints, root: Path) -> int:
        """Returns the step."""
        try:
            resumed = store.resume()
        except JobError as error:
            _refuse(str(error))
        if not resumed:
            return 0
        checkpoint = resumed.checkpoint
        # A checkpoint of fewer ranks gets here only with on_checkpoint_mismatch: resume.
        states = sum(name.startswith("rank-") for name in checkpoint.files)
        own = f"rank-{self.ranks.rank % states}.pickle"
        side = f"files-of-{worker.HOST}"
        names = [n for n in checkpoint.files if not n.startswith(("rank-", "files-of-"))]
        names += [own, *(name for name in checkpoint.files if name.startswith(f"{side}/"))]
        self._scratch = root.parent / ".sagemaker-ignore" / f"{root.name}-{worker.HOST}"
        self.folder = checkpoint.fetch(names, self._scratch)
        with self.loading():
            self.resumed = pickle.loads((self.folder / own).read_bytes())
            if self.ranks.leads_host:
                self.side_files.restore(self.folder / side)
        self.ranks.wait_for_all()
        assert self.resumed
        self.was_finished = self.resumed["is_finished"] and LIMIT not in resumed.changed
        return checkpoint.step

    def _begin(self, step: int) -> None:
        if self._resumes_itself:
            self._say(f"resumes by itself at step {step}. A stop ends it at an agreed step.")
        self._saved_at = time.monotonic()
        self._drop_scratch()

    def _drop_scratch(self) -> None:
        if self._scratch:
            self.ranks.wait_for_all()
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _save(self, step: int, is_finished: bool) -> None:
        if not self._store:
            return
        if self._store.save(step, lambda folder: self._fill(folder, is_finished)):
            self._say(f"saved step {step}.")
        self._saved_at = time.monotonic()

    def _fill(self, folder: Path, is_finished: bool) -> None:
        try:
            own = {**self._write(folder), "is_finished": is_finished}
            with (folder / f"rank-{self.ranks.rank}.pickle").open("wb") as file:
                pickle.dump(own, file)
            if self.ranks.leads_host:
                side = folder / f"files-of-{worker.HOST}"
                self.side_files.save(side, self._needed_files(), _size_of(folder))
                if shutil.disk_usage(folder).free < _size_of(folder):
                    raise OSError(errno.ENOSPC, "it would leave no room for the script's own files")
        except OSError:
            raise
        except Exception as error:  # The store warns of an OSError, and the script trains on.
            raise OSError(f"{type(error).__name__}: {error}") from error

    def _stop(self, step: int) -> None:
        try:
            self._say(f"stops at step {step}.")
            self._on_stop()
            self.ranks.wait_for_all()
            if self._sigterm.pass_on():
                # It may only have set a flag, on which the script's next step saves.
                self._steps_left = _STEPS_FOR_OWN_HANDLER
                return
        except Exception:
            traceback.print_exc()
        except BaseException:
            pass
        _exit()

    def _say(self, text: str) -> None:
        if self.ranks.is_main:
            worker.say(f"auto_resume: {self._method} {text}")

    def _warn(self, text: str) -> None:
        if self.ranks.is_main:
            worker.warn(text)


def _after_fork() -> None:
    """A pool of loaders ends its processes with SIGTERM, and waits for them."""
    for fit in _running:
        fit._sigterm.restore()


os.register_at_fork(after_in_child=_after_fork)


def _first_rank() -> tuple[str, str]:
    return os.environ["SM_MASTER_ADDR"], "0"


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _refuse(reason: str) -> NoReturn:
    """A restart would not help, and the script must not go on as if it had trained."""
    print(reason, file=sys.stderr)
    worker.own_file("refusal").write_text(reason, "utf-8", "replace")
    _exit(255)


def _exit(code: int = STOPPED) -> NoReturn:
    """Not by an exception: the script's `finally` or `except` could export half a model."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)
