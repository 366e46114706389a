"""What the commands print about a job that has been started."""

from collections.abc import Iterator

from ..handle import Details, JobHandle, LogLine
from ..terminal import Terminal, billable_time, plain, say

DETACHED = 130


def show_logs(job: JobHandle, follow: bool) -> int:
    """Returns the job's exit code, or 0 if it is still running."""
    terminal = Terminal()
    told: set[tuple[int, str]] = set()
    details: Details | None = None
    try:
        for seen in job.watch(follow):
            if isinstance(seen, LogLine):
                tag = seen.host if details and details.status.hosts > 1 else ""
                terminal.show([seen.text.encode(errors="replace")], tag)
                continue
            details = seen
            if follow:
                _tell_new_phases(details, told)
    except KeyboardInterrupt:
        if not details or details.status.exit_code is None:
            say(f"Detached. The job goes on{', and so does its bill' if job.is_billed else ''}.")
            say(f"To follow it: {job.command('logs --follow')}")
            say(f"To stop it: {job.command('stop')}")
        return DETACHED
    finally:
        terminal.finish()
    assert details
    for line in summary(details):
        say(line)
    return details.status.exit_code or 0


def summary(details: Details) -> Iterator[str]:
    return map(plain, _summary(details))


def _tell_new_phases(details: Details, told: set[tuple[int, str]]) -> None:
    phases = [phase.event for phase in details.phases] or [details.status.phase]
    for number, text in enumerate(phases):
        if text and (number, text) not in told:
            told.add((number, text))
            say(text)


def _summary(details: Details) -> Iterator[str]:
    status = details.status
    phase = "" if status.phase in ("", status.state) else f" ({status.phase})"
    code = f" with exit code {status.exit_code}" if status.state == "Failed" else ""
    yield f"{status.name}: {status.state}{phase}{code}"
    if status.reason:
        yield f"Reason: {status.reason}"
    if billed := billable_time(status):
        yield f"Billable time: {billed}"
    if status.metrics:
        values = (f"{name}={value:.6g}" for name, value in status.metrics.items())
        yield "Metrics: " + " ".join(values)
    if status.model and status.state in ("Completed", "Stopped"):
        yield f"Model: {status.model}"
    yield from details.advice
