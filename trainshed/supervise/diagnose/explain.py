"""Turns what is known of a failed process into a reason that SageMaker will keep whole."""

import re
import signal

from ...contract.verdict import FAILED, MAX_REASON_LENGTH
from .causes import Cause, cause_in, crash_in, find_cause, is_echo, is_launchers, recent_output
from .failure import MAX_HEADLINE_LENGTH, Failure, clip, failure_at, signal_name
from .remains import Remains
from .remedies import LEFT_EARLY, OUT_OF_MEMORY, remedy_for
from .tracebacks import last_exception, own_frame, plain_lines

_LOOKS_LIKE_ERROR = re.compile(r"(?i)error|fatal|fail|exception|what\(\)|assert|not found")
_BAD_CONFIGURATION = re.compile(r"(ModuleNotFound|Import|Syntax|Indentation|Tab)Error|\S+: error: ")
_FORKS_TRACEBACK = re.compile(r"^Process \S+:\n(Traceback .*\n(?: .*\n)+.*)", re.MULTILINE)
_LEAST_OWN_LENGTH = 200
_MOST_SWALLOWED = 3


def diagnose(remains: Remains) -> tuple[Failure, str]:
    """The failure, and the whole of its traceback or output for the job record."""
    cause = find_cause(remains)
    recent = recent_output(remains)
    lines = _account(remains, cause, recent)
    headline, *rest = lines
    symptom = "\n".join(lines if cause.lines else lines + recent)
    was_sigkilled = _was_sigkilled(remains, cause, symptom)
    only_echoes = is_echo(symptom) and not was_sigkilled

    if was_sigkilled and remains.has_oom_kill:
        headline = f"Out of memory: {headline if cause.lines else _summary(remains)}"
        remedy = OUT_OF_MEMORY
    elif only_echoes:
        remedy = LEFT_EARLY
    elif remains.is_refusal:
        remedy = ""
    else:
        remedy = remedy_for(symptom, remains)

    # What must survive the cut comes first.
    essentials = [clip(headline, MAX_HEADLINE_LENGTH)]
    frame = own_frame(cause.frames, remains.code)
    if frame and not _speaks_for_itself(remains):
        essentials.append(f"In {frame}")
    essentials.append(remedy)
    place = _place(remains, cause)
    detail = cause.detail or "\n".join(recent)
    if remains.kind == "script" and remains.own_account:
        # The script's own text stays in front, but gets only the room that the cause leaves.
        room = MAX_REASON_LENGTH - len(f" [{place}]\n\n...") - len("\n".join(essentials))
        essentials.insert(0, clip(remains.own_account, max(room, _LEAST_OWN_LENGTH)))
        detail = f"{remains.own_account}\n{detail}"

    text = "\n".join(line for line in essentials + rest if line)
    failure = Failure(
        reason=failure_at(place, text).reason,
        exit_code=_exit_code(remains),
        # Once its ranks run, mpirun ends only because one of them has.
        is_echo=not remains.awaits_ranks if remains.kind == "mpirun" else only_echoes,
        can_retry=not _would_recur(remains, cause, symptom),
        source=f"{remains.host} {remains.pid}",
    )
    return failure, detail


def unreported_failures(remains: Remains, since: float = 0) -> list[str]:
    """Those of a script's processes, at or after that Unix time, each in a line with its frame."""
    found: list[tuple[str, Cause]] = []
    for report in remains.reports:
        cause = cause_in(report)
        # `python -c` is how a shell script asks whether something can be imported.
        if report.time < since or not cause.frames or report.program == "-c":
            continue
        if not found or not is_launchers(report):
            found.append((report.program, cause))
    if remains.crash:
        frames = crash_in([remains.crash]).frames
        found.append(("a process", Cause(remains.crash.splitlines(), frames)))
    if not since:
        # multiprocessing's children only print their exceptions.
        for text in _FORKS_TRACEBACK.findall(remains.outputs[0].tail):
            if raised := last_exception(plain_lines(text)):
                found.append(("a process", Cause(raised.message, raised.frames)))
    lines = []
    for program, cause in found:
        frame = own_frame(cause.frames, remains.code)
        lines.append(f"{program} failed in {frame or 'native code'}: {clip(cause.lines[0], 300)}")
    return list(dict.fromkeys(lines))[-_MOST_SWALLOWED:]


def _account(remains: Remains, cause: Cause, recent: list[str]) -> list[str]:
    """What went wrong. The first line is the headline."""
    if remains.kind == "setup" and remains.was_overdue:
        return [f"{remains.name} took longer than trainshed_install_timeout allows."]
    if _speaks_for_itself(remains):
        return remains.own_account.splitlines()
    if remains.kind == "mpirun":  # It states the cause first, and at length.
        return [f"{_summary(remains)}: {' '.join(plain_lines(remains.outputs[0].tail))}"]
    if cause.lines:
        return [*cause.lines, f"{_summary(remains)}."]

    if cause.status:
        remains = remains._replace(name=f"A process under {remains.name}", status=cause.status)
    telling = [line for line in recent if _LOOKS_LIKE_ERROR.search(line)]
    # A signal comes from outside, so ordinary output says nothing of it.
    if not telling and 0 <= remains.status <= 128:
        telling = recent
    if not telling:
        return [f"{_summary(remains)}.", *recent]
    others = [line for line in recent if line != telling[-1]]
    return [f"{_summary(remains)}. Its last output: {telling[-1].strip()}", *others]


def _speaks_for_itself(remains: Remains) -> bool:
    """Our own programs give a whole reason. What a script writes may not name the cause."""
    return bool(remains.own_account) and remains.kind != "script"


def _was_sigkilled(remains: Remains, cause: Cause, symptom: str) -> bool:
    if remains.status in (-signal.SIGKILL, 128 + signal.SIGKILL) or cause.status == -signal.SIGKILL:
        return True
    return "signal: Killed" in symptom or "signal SIGKILL" in symptom


def _would_recur(remains: Remains, cause: Cause, symptom: str) -> bool:
    """Whether another try would end the same way."""
    if remains.is_refusal:
        return True
    if remains.kind == "mpirun":
        return "unknown option" in symptom
    # 2 is a parser's exit code, and 126 and 127 a shell's.
    status = cause.status or remains.status
    return status in (2, 126, 127) or bool(_BAD_CONFIGURATION.match(symptom))


def _exit_code(remains: Remains) -> int:
    if remains.kind != "script":
        return FAILED
    return 128 - remains.status if remains.status < 0 else remains.status


def _summary(remains: Remains) -> str:
    name, status = remains.name, remains.status
    if status < 0:
        return f"{name} was killed by {signal_name(-status)}"
    if 128 < status < 128 + signal.SIGRTMIN:
        return f"{name} exited with {status}, which stands for {signal_name(status - 128)}"
    return f"{name} exited with {status}"


def _place(remains: Remains, cause: Cause) -> str:
    place = remains.host
    if remains.rank is not None:
        place += f", rank {remains.rank if cause.rank is None else cause.rank}"
    if remains.step:
        place += f", after step {remains.step}"
    return place
