"""Turns what is known of a failed process into a reason that SageMaker will keep whole."""

import re
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...contract.verdict import FAILED, MAX_REASON_LENGTH
from ..log import masked
from ..machine_signs import count_oom_kills
from ..process.child import Process, Role
from ..process.rank_files import Ending
from ..workers import Workers
from .causes import (
    Cause,
    Remains,
    cause_in,
    find_cause,
    first_failure,
    has_silent_cause,
    is_echo,
    is_launchers,
    without_launchers,
)
from .failure import Failure, clip, failure_at, signal_name
from .remedies import LEFT_EARLY, OUT_OF_MEMORY, remedy_for
from .tracebacks import last_exception, own_frame, plain_lines

_LOOKS_LIKE_ERROR = re.compile(r"(?i)error|fatal|fail|exception|what\(\)|assert|not found")
_BAD_CONFIGURATION = re.compile(r"(ModuleNotFound|Import|Syntax|Indentation|Tab)Error|\S+: error: ")
_FORKS_TRACEBACK = re.compile(r"^Process \S+:\n(Traceback .*\n(?: .*\n)+.*)", re.MULTILINE)
_RECENT_LINES = 8
_TOGETHER = 2.0
"""Of a stream that fell silent this much earlier than the other, the last words are not news."""
_LEAST_OWN_LENGTH = 200
_MOST_SWALLOWED = 3


def diagnose(
    workers: Workers, process: Process, status: int, command: str = ""
) -> tuple[Failure, str]:
    """The failure and its whole story. `status` is the process's, or the one it will end with.

    If what failed was left in the background by the process, `status` and `command` are its.
    """
    program = workers.plan.program
    is_script = process.role is Role.WORKER and not program.is_built_in
    remains = _collect(workers, process, status)
    if command:
        remains = remains._replace(name=f"`{clip(command, 200)}`, left in the background,")
    own, is_refusal = workers.observer.own_account(process)
    cause = find_cause(remains)
    if process.was_killed and process.role is Role.SETUP:
        lines = [f"{process.name} took longer than trainshed_install_timeout allows."]
    elif own and not is_script:
        lines, cause = own.splitlines(), cause._replace(frames=())
    elif process.name == "mpirun":  # It states the cause first, and at length.
        lines = [f"{_summary(remains)}: {' '.join(plain_lines(process.relays[0].tail))}"]
    elif cause.lines:
        lines = [*cause.lines, f"{_summary(remains)}."]
    else:
        lines = _from_last_output(remains, cause)

    symptom = "\n".join(lines if cause.lines else [*lines, *remains.recent])
    was_shot = status == 128 + signal.SIGKILL or -signal.SIGKILL in (status, cause.status)
    was_shot = was_shot or "signal: Killed" in symptom or "signal SIGKILL" in symptom
    only_echoes = is_echo(symptom) and not was_shot
    if was_shot and count_oom_kills() > workers.oom_kills_before:
        lines[0] = f"Out of memory: {lines[0] if cause.lines else _summary(remains)}"
        remedy = OUT_OF_MEMORY
    elif only_echoes:
        remedy = LEFT_EARLY
    elif is_refusal:
        remedy = ""
    else:
        remedy = remedy_for(symptom, _written_folders(workers), program.is_built_in)

    place = _place(workers, process, cause)
    frame = own_frame(cause.frames, program.folder)
    # What must survive the cut comes first.
    essentials = [clip(lines[0], 500), *([f"In {frame}"] if frame else []), remedy]
    if own and is_script:
        essentials = _after_own_text(own, essentials, place)
    exit_code = 128 - status if status < 0 else status
    failure = replace(
        failure_at(place, "\n".join(filter(None, [*essentials, *lines[1:]]))),
        exit_code=exit_code if is_script else FAILED,
        # Once its ranks run, mpirun ends only because one of them has.
        is_echo=not workers.awaited if process.name == "mpirun" else only_echoes,
        can_retry=not (
            is_refusal or _is_bad_configuration(process, cause.status or status, symptom)
        ),
        source=f"{workers.job.cluster.current_host} {process.pid}",
    )
    detail = cause.detail or "\n".join(remains.recent)
    return failure, masked(f"{own}\n{detail}" if own and is_script else detail)


def failure_under_way(workers: Workers, process: Process) -> int:
    """The exit code of a trainer whose launcher has yet to pass its failure on, or else zero."""
    ending = first_failure(_endings(workers, process), time.time())
    return ending.exit_code if ending and ending.text and not is_echo(ending.text) else 0


def unreported_failures(workers: Workers, process: Process, since: float = 0) -> list[str]:
    """Those of a script's processes, at or after that Unix time, each in a line with its frame."""
    assert process.rank is not None
    found: list[tuple[str, Cause]] = []
    for ending in _endings(workers, process):
        cause = cause_in(ending)
        # `python -c` is how a shell script asks whether something can be imported.
        if ending.time >= since and cause.frames and ending.program != "-c":
            found += [] if is_launchers(ending) and found else [(ending.program, cause)]
    if crash := workers.observer.evidence(process.rank).crash(within=time.time() - since):
        cause = find_cause(Remains(process.name, process.pid, -1, 0, crash=crash))
        found.append(("a process", cause._replace(lines=crash.splitlines())))
    if not since:
        # multiprocessing's children only print their exceptions.
        for text in _FORKS_TRACEBACK.findall(masked(process.relays[0].tail)):
            if raised := last_exception(plain_lines(text)):
                found.append(("a process", Cause(raised.message, raised.frames)))
    lines = []
    for program, cause in found:
        frame = own_frame(cause.frames, workers.plan.program.folder)
        lines.append(f"{program} failed in {frame or 'native code'}: {clip(cause.lines[0], 300)}")
    return list(dict.fromkeys(lines))[-_MOST_SWALLOWED:]


def _collect(workers: Workers, process: Process, status: int) -> Remains:
    crash = "" if process.rank is None else workers.observer.evidence(process.rank).crash()
    endings, now = _endings(workers, process), time.time()
    return Remains(
        name=process.name,
        pid=process.pid,
        status=status,
        time=now,
        endings=endings,
        crash=crash,
        tails=[masked(relay.tail) for relay in process.relays],
        recent=_recent_output(process, drops_echoes=has_silent_cause(endings, now)),
    )


def _endings(workers: Workers, process: Process) -> list[Ending]:
    endings = [] if process.rank is None else workers.observer.evidence(process.rank).endings()
    return [ending._replace(text=masked(ending.text)) for ending in endings]


def _recent_output(process: Process, drops_echoes: bool) -> list[str]:
    """Standard error comes last, since it is the likelier to hold the cause."""
    latest = max(relay.last_heard for relay in process.relays)
    lines = []
    for relay in reversed(process.relays):
        if relay.last_heard > latest - _TOGETHER:
            lines += without_launchers(plain_lines(masked(relay.tail)), drops_echoes)[
                -_RECENT_LINES:
            ]
    return lines


def _from_last_output(remains: Remains, cause: Cause) -> list[str]:
    if cause.status:
        remains = remains._replace(name=f"A process under {remains.name}", status=cause.status)
    telling = [line for line in remains.recent if _LOOKS_LIKE_ERROR.search(line)]
    # A signal comes from outside, so ordinary output says nothing of it.
    if not telling and 0 <= remains.status <= 128:
        telling = list(remains.recent)
    if not telling:
        return [f"{_summary(remains)}.", *remains.recent]
    others = [line for line in remains.recent if line != telling[-1]]
    return [f"{_summary(remains)}. Its last output: {telling[-1].strip()}", *others]


def _after_own_text(own: str, essentials: Sequence[str], place: str) -> list[str]:
    """The script's own text stays in front, but gets only the room that the cause leaves."""
    room = MAX_REASON_LENGTH - len(f" [{place}]\n\n...") - len("\n".join(essentials))
    return [clip(own, max(room, _LEAST_OWN_LENGTH)), *essentials]


def _written_folders(workers: Workers) -> tuple[Path, ...]:
    job = workers.job
    return job.checkpoints, job.layout.model, job.layout.output, Path(tempfile.gettempdir())


def _is_bad_configuration(process: Process, status: int, symptom: str) -> bool:
    """Another try would end the same way. 2 is a parser's exit code, and 126 and 127 a shell's."""
    if process.role is Role.SETUP:
        return True
    if process.name == "mpirun":
        return "unknown option" in symptom
    return status in (2, 126, 127) or bool(_BAD_CONFIGURATION.match(symptom))


def _summary(remains: Remains) -> str:
    name, status = remains.name, remains.status
    if status < 0:
        return f"{name} was killed by {signal_name(-status)}"
    if 128 < status < 128 + signal.SIGRTMIN:
        return f"{name} exited with {status}, which stands for {signal_name(status - 128)}"
    return f"{name} exited with {status}"


def _place(workers: Workers, process: Process, cause: Cause) -> str:
    place = workers.job.cluster.current_host
    if process.rank is not None:
        place += f", rank {process.rank if cause.rank is None else cause.rank}"
    if step := workers.observer.last_step(process):
        place += f", after step {step}"
    return place
