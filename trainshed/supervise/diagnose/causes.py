"""Finds what made a worker fail, through whatever launchers lie between it and the trainer.

The probe's evidence comes before the log's, which may hold errors that were survived.
"""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from .failure import signal_name
from .remains import STALE_AFTER, ExitReport, Remains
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
_RECENT_LINES = 8
_TOGETHER = 2.0
"""Of a stream that fell silent this much earlier than the other, the last words are not news."""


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
    """`outer` is what the worker itself has reported, and `inner` what a process under it has."""
    outer = inner = Cause()
    own = [report for report in remains.reports if report.pid == remains.pid]
    if own and remains.status > 0:
        outer = cause_in(own[0])
    if _explains(outer) and not _only_passes_on(outer):
        return outer

    below = _first_failure([each for each in remains.reports if each not in own], remains.time)
    if below:
        inner = cause_in(below)._replace(status=below.exit_code)
    if number := _own_signal(remains.status):
        # Lightning's first rank kills itself when another has failed, as `kill 0` does a shell.
        is_reaction = below and remains.time - below.time < _REACTION_TIME
        if is_reaction and number in (signal.SIGKILL, signal.SIGTERM) and _explains(inner):
            return inner
        return _crash(remains)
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


def failure_under_way(reports: Sequence[ExitReport], now: float) -> int:
    """The exit code of a trainer whose launcher has yet to pass its failure on, or else zero."""
    first = _first_failure(reports, now)
    return first.exit_code if first and first.text and not is_echo(first.text) else 0


def recent_output(remains: Remains) -> list[str]:
    """Standard error comes last, since it is the likelier to hold the cause."""
    # If a process has exited without a word, the log's echoes are its neighbours'.
    first = _first_failure(remains.reports, remains.time)
    has_echoes = any(is_echo(report.text) for report in remains.reports)
    drops_echoes = bool(first and not first.text and has_echoes)
    latest = max((output.last_heard for output in remains.outputs), default=0)
    lines = []
    for output in reversed(remains.outputs):
        if output.last_heard > latest - _TOGETHER:
            lines += _without_launchers(plain_lines(output.tail), drops_echoes)[-_RECENT_LINES:]
    return lines


def cause_in(report: ExitReport) -> Cause:
    lines = plain_lines(report.text)
    raised = last_exception(lines)
    if not raised:
        return Cause(lines, (), report.text, report.rank)
    headline, *rest = raised.message
    wrapper = [f"It caused {raised.wrapper}"] if raised.wrapper else []
    return Cause([headline, *wrapper, *rest], raised.frames, report.text, report.rank)


def _first_failure(reports: Sequence[ExitReport], now: float) -> ExitReport | None:
    """Of the processes that were launched last, the one whose failure began it all."""
    recent: list[ExitReport] = []
    for report in reversed(reports):  # Each launcher may take a while to pass a failure up.
        if now - report.time > STALE_AFTER:
            break
        recent.insert(0, report)
        now = report.time
    parents = {report.parent for report in recent}
    innermost = []
    for report in recent:
        is_relayed = report.pid in parents and _only_passes_on(cause_in(report))
        if not is_relayed and not is_launchers(report):
            innermost.append(report)
    if not innermost:
        return None
    last = innermost[-1]
    siblings = [each for each in innermost if each.parent == last.parent]
    together = [each for each in siblings if each.time >= last.started]
    telling = [each for each in together if each.text and not is_echo(each.text)]
    mute = [each for each in together if not each.text]
    return (telling or mute or together or [last])[0]


def is_launchers(report: ExitReport) -> bool:
    lines = cause_in(report).lines
    return bool(lines and _LAUNCHER_ERROR.search(lines[0]))


def crash_in(texts: Sequence[str]) -> Cause:
    """The last dump of faulthandler's in the first text that has one."""
    for text in texts:
        if _CRASH_START in text:
            dump = text[text.rindex(_CRASH_START) :]
            # With several threads, only the one that crashed counts.
            heading = "Current thread" if "Current thread" in dump else "Stack ("
            stack = dump.rpartition(heading)[2].partition("\n\n")[0]
            return Cause(frames=frames_in(stack)[::-1], detail=dump)
    return Cause()


def _without_launchers(lines: list[str], and_echoes: bool = False) -> list[str]:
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
    texts = [each.text for each in remains.reports if remains.time - each.time < STALE_AFTER]
    texts += [output.tail[-2000:] for output in remains.outputs]
    for text in texts:
        for name, *numbers in _CHILDS_SIGNAL.findall(text):
            number = getattr(signal, name, 0) if name else int("".join(numbers))
            if number and number != signal.SIGTERM:
                return int(number)
    # As from sys.exit(process.returncode).
    if any(each.exit_code == remains.status and not each.text for each in remains.reports):
        number = 256 - remains.status
        if number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
            return number
    return 0


def _rank_blamed(remains: Remains) -> int | None:
    for report in reversed(remains.reports):
        if found := _TORCHRUNS_RANK.search(report.text):
            return int(found[1])
    return None


def _crash(remains: Remains) -> Cause:
    crash = crash_in([remains.crash, *(output.tail for output in remains.outputs)])
    return crash._replace(detail="\n".join([*recent_output(remains), crash.detail]).strip())


def _in_log(remains: Remains) -> Cause | None:
    """An exception counts only if it is among the last things that were printed."""
    recent = recent_output(remains)
    for tail, _ in remains.outputs:
        raised = last_exception(_without_launchers(plain_lines(tail)))
        if raised and any((raised.wrapper or raised.message[0]) in line for line in recent):
            wrapper = [f"It caused {raised.wrapper}"] if raised.wrapper else []
            return Cause([raised.message[0], *wrapper], raised.frames, tail[-_KEPT_CHARACTERS:])
    return None
