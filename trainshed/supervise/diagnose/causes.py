"""Finds what made a worker fail, through whatever launchers lie between it and the trainer.

The probe's evidence comes before the log's, which may hold errors that were survived.
"""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from ..process.rank_files import STALE_AFTER, Ending
from .failure import signal_name
from .tracebacks import Frame, frames_in, last_exception, last_start, plain_lines

# What the engines say on the ranks that outlive the one that failed.
_ECHO = re.compile(
    r"DistNetworkError(?!.*failed to listen)|ncclRemoteError|remote process exited"
    r"|Horovod has been shut down|Rendezvous(Connection|Closed)Error|SignalException: Process"
    r"|(gloo|TCPStore|c10d|btl_tcp).*(Connection (closed|reset|refused)|Broken pipe)"
    r"|MPI_ERR_(INTERN|PROC_FAILED)|Open MPI.*peer process has unexpectedly|Collective ops is abort"
)
# What launchers raise when a process of theirs has failed.
_LAUNCHER_ERROR = re.compile(r"ChildFailedError|CalledProcessError|ProcessExitedException")
_OWN_LAUNCHER_ERROR = re.compile(
    r"(?i)(return|exit|error) ?(code|status)|exited|non-?zero|\bfailed\b|^AssertionError(: -?\d+)?$"
)
_LAUNCHER_LOG = re.compile(
    r"elastic/|torch\.distributed\.elastic|\[launch\.py:\d+:|multiprocessing/spawn\.py:\d+\]"
)
_CHILDS_SIGNAL = re.compile(
    r"(?:died with <Signals\.|terminated with signal )(SIG\w+)"
    r"|(?:failed \(exitcode: |exits with return code = )-(\d+)"
    r"|Root Cause.*?exitcode +: -(\d+)",
    re.DOTALL,
)
_TORCHRUNS_RANK = re.compile(r"Root Cause.*?rank +: (\d+)", re.DOTALL)
_CRASH_START = "Fatal Python error"
_REACTION_TIME = 20.0
_KEPT_CHARACTERS = 16 * 1024


class Remains(NamedTuple):
    """What a failed worker has left. Its secrets are masked."""

    name: str
    pid: int
    status: int
    time: float
    endings: Sequence[Ending] = ()
    """Of its Python processes, oldest first."""
    crash: str = ""
    tails: Sequence[str] = ()
    """The ends of its standard error and output."""
    recent: Sequence[str] = ()
    """The last lines of those."""


class Cause(NamedTuple):
    lines: Sequence[str] = ()
    frames: Sequence[Frame] = ()
    detail: str = ""
    """The whole of it, for the job record."""
    rank: int | None = None
    """Where a launcher gave the process a rank of its own."""
    status: int | None = None
    """How that process ended, where it is not the worker itself."""


def is_echo(text: str) -> bool:
    return bool(_ECHO.search(text))


def find_cause(remains: Remains) -> Cause:
    own = next((ending for ending in remains.endings if ending.pid == remains.pid), None)
    outer = cause_in(own) if own and remains.status > 0 else Cause()
    if _explains(outer) and not _only_passes_on(outer):
        return outer
    below = first_failure([each for each in remains.endings if each is not own], remains.time)
    inner = cause_in(below)._replace(status=below.exit_code) if below else Cause()
    if number := _own_signal(remains.status):
        # Lightning's first rank kills itself when another has failed, as `kill 0` does a shell.
        is_reaction = below and remains.time - below.time < _REACTION_TIME
        is_sent = number in (signal.SIGKILL, signal.SIGTERM)
        return inner if is_sent and is_reaction and _explains(inner) else _crash(remains)
    if _explains(inner):
        return _followed_by(inner, outer)
    if number := _childs_signal(remains):
        line = f"A process under {remains.name} was killed by {signal_name(number)}"
        return _crash(remains)._replace(lines=[line], rank=_rank_blamed(remains), status=-number)
    if remains.crash:
        line = f"A process under {remains.name} crashed: {remains.crash.splitlines()[0]}"
        return _crash(remains)._replace(lines=[line])
    if inner.lines:
        return inner
    if outer.lines and not _LAUNCHER_ERROR.search(outer.lines[0]):
        return outer
    status = inner.status if inner.status != remains.status else None
    return _in_log(remains) or Cause(detail=outer.detail, rank=inner.rank, status=status)


def cause_in(ending: Ending) -> Cause:
    lines = plain_lines(ending.text)
    raised = last_exception(lines)
    if not raised:
        return Cause(lines, (), ending.text, ending.rank)
    headline, *rest = raised.message
    wrapper = [f"It caused {raised.wrapper}"] if raised.wrapper else []
    return Cause([headline, *wrapper, *rest], raised.frames, ending.text, ending.rank)


def first_failure(endings: Sequence[Ending], now: float) -> Ending | None:
    """Of the processes that were launched last, the one whose failure began it all."""
    recent: list[Ending] = []
    for ending in reversed(endings):  # Each launcher may take a while to pass a failure up.
        if now - ending.time > STALE_AFTER:
            break
        recent.insert(0, ending)
        now = ending.time
    parents = {ending.parent for ending in recent}
    innermost = [e for e in recent if e.pid not in parents or not _only_passes_on(cause_in(e))]
    innermost = [ending for ending in innermost if not is_launchers(ending)]
    if not innermost:
        return None
    last = innermost[-1]
    together = [e for e in innermost if e.parent == last.parent and e.time >= last.started]
    telling = [ending for ending in together if ending.text and not is_echo(ending.text)]
    mute = [ending for ending in together if not ending.text]
    return (telling or mute or together or [last])[0]


def is_launchers(ending: Ending) -> bool:
    lines = cause_in(ending).lines
    return bool(lines and _LAUNCHER_ERROR.search(lines[0]))


def has_silent_cause(endings: Sequence[Ending], now: float) -> bool:
    """Whether a process has exited without a word, and the log's echoes are its neighbours'."""
    first = first_failure(endings, now)
    return bool(first and not first.text and any(is_echo(each.text) for each in endings))


def without_launchers(lines: list[str], and_echoes: bool = False) -> list[str]:
    """The log as it stood when the trainer ended."""
    while (start := last_start(lines)) is not None:
        raised = last_exception(lines[start:])
        message = raised.message[0] if raised else ""
        if not _LAUNCHER_ERROR.search(message) and not (and_echoes and is_echo(message)):
            break
        lines = lines[:start]
    return [line for line in lines if line.startswith(" ") or not _LAUNCHER_LOG.search(line)]


def _explains(cause: Cause) -> bool:
    return bool(cause.lines) and not is_echo("\n".join(cause.lines))


def _own_signal(status: int) -> int:
    """Zero, unless the worker was killed, or is a shell that says so of its last command."""
    if 128 < status < 128 + signal.SIGRTMIN:
        return status - 128
    return max(0, -status)


def _only_passes_on(cause: Cause) -> bool:
    """Whether this may say no more than that another process has failed."""
    if not cause.lines:
        return True
    headline = cause.lines[0]
    return bool(_LAUNCHER_ERROR.search(headline) or _OWN_LAUNCHER_ERROR.search(headline))


def _followed_by(inner: Cause, outer: Cause) -> Cause:
    """The launcher's own words are kept, in case it had survived the other failure."""
    if not _explains(outer) or _LAUNCHER_ERROR.search(outer.lines[0]):
        return inner
    lines = [inner.lines[0], f"Then: {outer.lines[0]}", *inner.lines[1:]]
    return inner._replace(lines=lines, detail=f"{inner.detail}\n{outer.detail}")


def _childs_signal(remains: Remains) -> int:
    """Only the launcher learns of it. It ends the other workers itself, with SIGTERM."""
    reports = [e.text for e in remains.endings if remains.time - e.time < STALE_AFTER]
    for text in [*reports, *(tail[-2000:] for tail in remains.tails)]:
        for name, *numbers in _CHILDS_SIGNAL.findall(text):
            number = getattr(signal, name, 0) if name else int("".join(numbers))
            if number and number != signal.SIGTERM:
                return int(number)
    # As from sys.exit(process.returncode).
    codes = [e.exit_code for e in remains.endings if not e.text and e.exit_code == remains.status]
    for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
        if 256 - number in codes:
            return number
    return 0


def _rank_blamed(remains: Remains) -> int | None:
    for ending in reversed(remains.endings):
        if found := _TORCHRUNS_RANK.search(ending.text):
            return int(found[1])
    return None


def _crash(remains: Remains) -> Cause:
    text = next((each for each in (remains.crash, *remains.tails) if _CRASH_START in each), "")
    dump = _CRASH_START + text.rpartition(_CRASH_START)[2] if text else ""
    if "Current thread" in dump:  # With several threads, only the one that crashed counts.
        stack = dump.rpartition("Current thread")[2].partition("\n\n")[0]
    else:
        stack = dump.rpartition("Stack (")[2].partition("\n\n")[0]
    return Cause((), frames_in(stack)[::-1], "\n".join([*remains.recent, dump]).strip())


def _in_log(remains: Remains) -> Cause | None:
    for tail in remains.tails:
        raised = last_exception(without_launchers(plain_lines(tail)))
        if raised and any((raised.wrapper or raised.message[0]) in line for line in remains.recent):
            wrapper = [f"It caused {raised.wrapper}"] if raised.wrapper else []
            return Cause([raised.message[0], *wrapper], raised.frames, tail[-_KEPT_CHARACTERS:])
    return None
