"""What `logs`, `status` and `stop` print."""

import shlex
from collections.abc import Iterator

from ..handle import LogLine, Status
from ..terminal import Terminal, clock_time, plain, say
from .job import Description, SageMakerJob, secrets_of, status_of

DETACHED = 130


def show_logs(job: SageMakerJob, follow: bool) -> int:
    """Returns the job's exit code, or 0 if it is still running."""
    terminal, told, hosts = Terminal(), set[tuple[int, str]](), 1
    description: Description = {}
    try:
        for event in job.events(follow):
            if isinstance(event, LogLine):
                terminal.show(
                    [event.text.encode(errors="replace")], event.host if hosts > 1 else ""
                )
                continue
            description, hosts = event, status_of(event).hosts
            for number, change in enumerate(_changes(description) if follow else []):
                if (number, change) not in told:
                    told.add((number, change))
                    say(change)
    except KeyboardInterrupt:
        if description and status_of(description).exit_code is not None:
            return DETACHED
        say("Detached. The job goes on, and so does its bill.")
        say(f"To follow it: {job.command('logs --follow')}")
        say(f"To stop it: {job.command('stop')}")
        return DETACHED
    finally:
        terminal.finish()
    for line in summary(description):
        say(line)
    return status_of(description).exit_code or 0


def summary(description: Description) -> Iterator[str]:
    return map(plain, _summary(description, status_of(description)))


def history(description: Description) -> Iterator[str]:
    for change in description.get("SecondaryStatusTransitions", []):
        time = change["StartTime"].astimezone()
        yield plain(f"{time:%Y-%m-%d %H:%M:%S}  {change_text(change, description)}")


def change_text(change: Description, description: Description) -> str:
    text = ": ".join(filter(None, [change["Status"], change.get("StatusMessage")]))
    return secrets_of(description).text(text)


def _changes(description: Description) -> list[str]:
    changes = description.get("SecondaryStatusTransitions", [])
    return [change_text(each, description) for each in changes] or [description["SecondaryStatus"]]


def _summary(description: Description, status: Status) -> Iterator[str]:
    phase = "" if status.phase in ("", status.state) else f" ({status.phase})"
    code = f" with exit code {status.exit_code}" if status.state == "Failed" else ""
    yield f"{status.name}: {status.state}{phase}{code}"
    if status.reason:
        yield f"Reason: {status.reason}"
    if status.billable_seconds is not None:
        yield f"Billable time: {billable_time(status)}"
    if status.metrics:
        yield "Metrics: " + " ".join(
            f"{name}={value:.6g}" for name, value in status.metrics.items()
        )
    if status.model and status.state in ("Completed", "Stopped"):
        yield f"Model: {status.model}"
    checkpoints = description.get("CheckpointConfig", {}).get("S3Uri")
    if checkpoints and status.exit_code:
        change = shlex.quote(f"sagemaker.checkpoints={checkpoints}")
        yield f"To resume, submit it with --set {change}"
    if description.get("WarmPoolStatus", {}).get("Status") == "Available":
        yield "Its warm pool is still alive, and is billed."


def billable_time(status: Status) -> str:
    seconds = status.billable_seconds or 0
    text = clock_time(seconds)
    if status.hosts > 1:
        text += f" on each of {status.hosts} hosts, {clock_time(seconds * status.hosts)} in all"
    if status.training_seconds and seconds < status.training_seconds:
        text += f"; spot saved {1 - seconds / status.training_seconds:.0%}"
    return text
