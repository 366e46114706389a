"""Tells `train` where this process is, without the program noticing.

A signal to one of the program's threads would cut its sleeps and system calls short. So a thread
of our own, which `threading` does not list, takes samples and answers questions. Only it is
signalled.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import gc
import os
import sys

import _trainshed_collectives as collectives  # type: ignore[import-not-found]
import _trainshed_samples as samples  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

ASK, DUMP = 60, 62
_THREAD_NAME = b"trainshed-probe"
_HANDSHAKE_TIMEOUT = 5.0
_MOST_UNREAD = 64
"""A process may outlive the reading of its samples."""
_WORD = 8
_INTERPRETER_FRAME, _VARIABLES = 3 * _WORD, 9 * _WORD
"""The offsets of PyFrameObject.f_frame and _PyInterpreterFrame.localsplus, in 3.11 and 3.12."""


class Watcher:
    """The probe's thread. Make it in the main thread."""

    def __init__(
        self,
        write: "Callable[[str, str], None]",
        has_joined: "Callable[[], bool]",
        is_sampled: bool,
    ):
        """`write` takes a file's kind and its text."""
        self._write = write
        self._has_joined = has_joined
        self.is_sampled = is_sampled
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._thread: int | None = None
        self._is_leaving = False
        self._mark = ""
        self._handshake = _thread.allocate_lock()
        self._handshake.acquire()
        # The thread inherits this mask, so none of the program's own signals can go to it.
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())
            # A thread that is still starting when a short program ends can crash the interpreter.
            self._handshake.acquire(timeout=_HANDSHAKE_TIMEOUT)
        except RuntimeError:  # Python is shutting down, or may have no more threads.
            pass
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    def leave(self) -> None:
        """Has the thread write its last samples, and sleep through Python's shutdown."""
        if self._thread is not None and self._pid == os.getpid():  # Native code may have forked.
            self._is_leaving = True
            _signal.pthread_kill(self._thread, ASK)
            self._handshake.acquire(timeout=_HANDSHAKE_TIMEOUT)

    def _run(self) -> None:
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [DUMP])
        # Whatever escaped from here would be printed among the program's output.
        try:
            name = os.open("/proc/thread-self/comm", os.O_WRONLY)
            os.write(name, _THREAD_NAME)
            os.close(name)
            self._thread = _thread.get_ident()
        except OSError:
            return
        finally:
            self._handshake.release()
        recorder = samples.Recorder(self._main)
        self._serve(recorder)
        try:
            if recorder.batches:  # A program that ends at once has nothing to tell.
                self._write_samples(recorder)
        except Exception:
            pass
        self._handshake.release()
        _signal.sigwait([])

    def _serve(self, recorder: "samples.Recorder") -> None:
        """Takes samples and answers questions, until the program ends."""
        owes_answer = False
        while True:
            if self.is_sampled or owes_answer:
                is_asked = _signal.sigtimedwait([ASK], samples.pause()) is not None
            else:
                is_asked = bool(_signal.sigwait([ASK]))
            if self._is_leaving:
                return
            # `train` does not ask twice, and takes silence for a process that stands still. So an
            # answer that fails, as during an import or with no descriptor left, is tried again.
            owes_answer |= is_asked
            try:
                if self.is_sampled and not is_asked:
                    recorder.sample()
                    if recorder.is_due:
                        self._write_samples(recorder)
                if owes_answer:
                    self._answer()
                    owes_answer = False
            except Exception:
                pass

    def _write_samples(self, recorder: "samples.Recorder") -> None:
        batch = recorder.take_batch(f"{rank()}\t{self._has_joined():d}")
        self._write(f"{recorder.batches % _MOST_UNREAD}.samples", batch)

    def _answer(self) -> None:
        """A line that is new each time, the rank, a hash of the threads' places, and a stack."""
        before = self._mark
        self._mark, stack = _position(self._main)
        # The Flight Recorder asks CUDA about its events, so a rank that moves is left alone.
        try:
            calls = samples.without_collecting(collectives.describe) if self._mark == before else ""
        except Exception:  # These are torch's private names.
            calls = ""
        lines = [repr(os.urandom(8)), rank() or "none", self._mark, calls or "[]", *stack]
        self._write("position", "\n".join(lines))


def stack_from(frame: "FrameType | None") -> "list[FrameType]":
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def rank() -> str:
    """Lightning and torch.multiprocessing give a process its rank without the variable."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    group = getattr(getattr(c10d, "GroupMember", None), "WORLD", None)
    return str(group.rank()) if group and group.size() > 1 else os.environ.get("RANK", "")


def _position(main: int) -> "tuple[str, list[str]]":
    """A hash of the threads' places and counters, and the main thread's stack."""
    threads = [main]
    if threading := sys.modules.get("threading"):
        threads += [each.ident for each in threading.enumerate() if not each.daemon]

    def look() -> "dict[int, list[FrameType]]":
        frames = sys._current_frames()
        return {thread: stack_from(frames.get(thread)) for thread in threads}

    stacks = samples.without_collecting(look)
    marks: list[object] = []
    for stack in stacks.values():
        for frame in stack:
            marks += [frame.f_lineno, *_counters(frame)]
    lines = [
        f'File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}'
        for frame in stacks[main]
    ]
    return str(hash(tuple(marks))), lines


def _counters(frame: "FrameType") -> "list[object]":
    """A loop's stack alone may not move.

    Whole numbers only: an idle data loader keeps recomputing its timeouts. Before Python 3.13,
    reading f_locals would rewrite what the program gets from locals(), and keep its tensors alive.
    """
    is_function = frame.f_code.co_flags & 1
    if not is_function:
        values = list(frame.f_globals.values())
    elif sys.version_info >= (3, 13):
        values = list(frame.f_locals.values())
    elif sys.version_info >= (3, 11):
        return _counters_in_memory(frame)
    else:
        from types import CellType

        values = gc.get_referents(frame)
        values += gc.get_referents(*(each for each in values if type(each) is CellType))
    return [value for value in values if type(value) is int]


def _counters_in_memory(frame: "FrameType") -> "list[object]":
    """Read as from outside, so a frame that ends meanwhile gives nonsense and never a crash."""
    from types import CellType

    code, counters = frame.f_code, list[object]()
    with open("/proc/self/mem", "rb", buffering=0) as memory:

        def word(address: int) -> int:
            return int.from_bytes(os.pread(memory.fileno(), _WORD, address), sys.byteorder)

        variables = word(id(frame) + _INTERPRETER_FRAME) + _VARIABLES
        for index in range(len({*code.co_varnames, *code.co_cellvars, *code.co_freevars})):
            try:
                value = word(variables + index * _WORD)
                if value and word(value + _WORD) == id(CellType):
                    value = word(value + 2 * _WORD)
                if value and word(value + _WORD) == id(int):
                    counters.append(word(value + 3 * _WORD) % 2**32)  # Its lowest digit.
            except (OSError, OverflowError):
                break
    return counters
