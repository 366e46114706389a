"""Leaves evidence for `train` in files, wherever the program sends its own output.

It costs a running program little: no tracing, and only built-in modules at the start.
supervise/process/rank_files.py reads these files, whose names all begin with $PYTHON_PROBE_PREFIX.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import faulthandler
import os
import sys
import time

import _trainshed_stacks as stacks  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_PREFIX = os.environ.get("PYTHON_PROBE_PREFIX", "")
_HOLD = 61
_JOIN_BY_THEMSELVES = ("mpi4py.MPI", "horovod", "jax", "ray", "xgboost", "lightgbm")
"""To import one of these is to join the other ranks, or else there is no telling."""
_STARTED = time.time()
_MOST_CHARACTERS = 64 * 1024
_exit_code = 0
_watcher: "stacks.Watcher | None" = None
_exit_requests: "list[tuple[SystemExit, list[tuple[FrameType, int]]]]" = []


def install() -> None:
    if not _PREFIX:
        return
    if getattr(sys.stdout, "write_through", False):
        # `train` passes on whole lines anyway, and this halves the system calls of each print.
        sys.stdout.reconfigure(write_through=False, line_buffering=True)  # type: ignore[union-attr]
    # Programs may close descriptors they do not know, and reuse the low numbers for their files.
    crash, stack = (_open_high(f"{_PREFIX}.{name}") for name in ("crash", "stack"))
    if not faulthandler.is_enabled():
        faulthandler.enable(crash, all_threads=False)
    _signal.signal(_HOLD, _hold)
    _signal.signal(stacks.DUMP, _signal.SIG_IGN)
    faulthandler.register(stacks.DUMP, stack, all_threads=True)
    _start_watching()
    os.register_at_fork(after_in_child=_start_watching)
    atexit.register(_at_exit)
    show, leave = sys.excepthook, sys.exit

    def on_uncaught(kind: type, error: BaseException, trace: object) -> None:
        if _was_uncaught(error):
            report_ending(error)
        show(kind, error, trace)  # type: ignore[arg-type]

    def exit(*status: object) -> None:
        """Python has no hook for an exit code, and a shell script starts it without our runner."""
        try:
            leave(*status)  # type: ignore[arg-type]
        except SystemExit as request:
            frames = stacks.stack_from(sys._getframe().f_back)
            stack = [(frame, frame.f_lasti) for frame in frames]
            _exit_requests[:] = [(request, stack)] if request.code and _is_program(stack) else []
            raise

    sys.excepthook, sys.exit = on_uncaught, exit  # type: ignore[assignment]


def _start_watching() -> None:
    global _watcher
    _watcher = stacks.Watcher(_write, _has_joined, is_sampled=not _PREFIX.endswith("/service"))


def report_ending(error: BaseException) -> None:
    """The file's first line says who ends with what code. What is known of the cause follows."""
    global _exit_code
    if _exit_code:
        return
    code, message = 1, ""
    cause: BaseException | None = error
    if isinstance(error, SystemExit):
        is_number = error.code is None or isinstance(error.code, int)
        code = int(error.code or 0) % 256 if is_number else 1
        message = "" if is_number else str(error.code)
        cause = None if message else error.__cause__ or error.__context__
        while isinstance(cause, SystemExit):
            cause = cause.__context__
    _exit_code = code
    if not code:
        _report_leaving()
        return
    if _watcher:
        _watcher.is_sampled = False  # `train` would take our writing for the program's saving.
    try:
        if cause:
            import traceback

            report = traceback.TracebackException(type(cause), cause, cause.__traceback__)
            if not cause.args:  # Keras raises everything again `from None`, which drops the cause.
                report.__suppress_context__ = False
            message = "".join(report.format())
        program = os.path.basename(sys.argv[0]) or "python"
        heading = "\t".join(map(str, (code, os.getppid(), _STARTED, stacks.rank(), program)))
        _write("ending", f"{heading}\n{message[-_MOST_CHARACTERS:]}")
        os.kill(os.getppid(), _signal.SIGCHLD)  # Wakes `train`, and harms nobody else.
    except Exception:  # On a full disk, `train` still has the log.
        pass


def _report_leaving() -> None:
    """For a rank that ends well: whether it ever joined the others."""
    if os.environ.get("WORLD_SIZE", "1") == "1" and "TF_CONFIG" not in os.environ:
        return
    has_framework = "torch" in sys.modules or "tensorflow" in sys.modules
    kind = "joined" if _has_joined() else "alone" if has_framework else "plain"
    try:  # noqa: SIM105 - contextlib is not built in.
        _write(kind, os.environ.get("RANK", ""))
    except OSError:
        pass


def _has_joined() -> bool:
    # destroy_process_group leaves this one set.
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d and getattr(c10d, "_default_pg_init_method", True):
        return True
    if getattr(sys.modules.get("torch.distributed.rpc"), "_init_counter", 0):
        return True
    eager = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    if eager and getattr(eager, "_collective_ops_server_def", True):
        return True
    return any(name in sys.modules for name in _JOIN_BY_THEMSELVES)


def _hold(_number: int, _frame: "FrameType | None") -> None:
    """During a stop, keeps a launcher from going on, while its other threads serve its workers."""
    while os.path.exists(f"{_PREFIX}.{os.getpid()}.hold"):
        time.sleep(0.02)


def _at_exit() -> None:
    """This was the first hook to be registered, so it is the last to run."""
    faulthandler.unregister(stacks.DUMP)
    if _watcher:
        _watcher.leave()
    _signal.signal(stacks.ASK, _signal.SIG_IGN)  # This shows `train` that Python is shutting down.
    _signal.signal(_HOLD, _signal.SIG_IGN)  # Python would put back the default action, which kills.
    for request, stack in _exit_requests:
        if all(_was_left_by_exception(frame, instruction) for frame, instruction in stack):
            report_ending(request)
    uncaught = getattr(sys, "last_value", None)
    if uncaught is not None and _was_uncaught(uncaught):  # The program has its own excepthook.
        report_ending(uncaught)
    if not _exit_code:
        _report_leaving()
    if _exit_code and "mpi4py.MPI" in sys.modules:
        # MPI_Finalize comes next. It would wait for peers that are waiting for this rank.
        try:
            sys.stdout.flush()
        finally:
            os._exit(_exit_code)


def _was_uncaught(error: BaseException) -> bool:
    """Programs call sys.excepthook, and pytest sets sys.last_value, for errors they survive."""
    trace = error.__traceback__
    has_left_program = trace is None or _is_program([(trace.tb_frame, 0)])
    return has_left_program and error is getattr(sys, "last_value", None)


def _is_program(stack: "list[tuple[FrameType, int]]") -> bool:
    """In another thread or in an exit hook, sys.exit does not decide the exit code."""
    return bool(stack) and stack[-1][0].f_code.co_name in ("<module>", "_run_module_as_main")


def _was_left_by_exception(frame: "FrameType", instruction: int) -> bool:
    """A frame that caught the exception has gone on from there, and not only to raise it again."""
    import opcode

    last = opcode.opname[frame.f_code.co_code[frame.f_lasti]]
    return frame.f_lasti == instruction or last == "RERAISE"


def _write(kind: str, text: str) -> None:
    path = f"{_PREFIX}.{os.getpid()}.{kind}"
    with open(f"{path}.new", "w", encoding="utf-8", errors="replace") as file:
        file.write(text)
    os.replace(f"{path}.new", path)


def _open_high(path: str) -> int:
    low = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        high = next(number for number in range(1000, 900, -1) if not _is_open(number))
        os.dup2(low, high, inheritable=False)
    finally:
        os.close(low)
    return high


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True
