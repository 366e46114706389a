"""`trainshed run`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ...contract.errors import JobError
from ..local.engine import choose_engine
from ..local.faults import FAULTS, SECONDS_WITHOUT_CUE, Fault
from ..local.runner import run_job
from .common import hosts_option, job_argument, read_job, set_option

channel_option = click.option(
    "--channel",
    "channels",
    multiple=True,
    metavar="NAME=PATH",
    help="Use a local folder or file as this channel.",
)
source_option = click.option(
    "--source",
    type=click.Path(path_type=Path, exists=True, file_okay=False, resolve_path=True),
    help="The script's folder, instead of the job's source.",
)


@click.command()
@job_argument
@hosts_option
@set_option
@channel_option
@source_option
@click.option("--download", is_flag=True, help="Fetch from S3 the code and data that are not here.")
@click.option(
    "--copy-channels", is_flag=True, help="Give each host a real copy of large channels too."
)
@click.option(
    "--output",
    type=click.Path(path_type=Path, file_okay=False),
    help="The run's folder. Name an earlier one to resume it. [default: trainshed-runs/NAME-TIME]",
)
@click.option(
    "--engine",
    type=click.Choice(["auto", "docker", "processes"]),
    default="auto",
    help="Run each host as a container or as a local process. [default: docker, if it answers]",
)
@click.option(
    "--fault",
    type=click.Choice(list(FAULTS)),
    help="Interrupt the job on purpose, to see how it copes.",
)
@click.option(
    "--fault-after",
    type=click.FloatRange(0, 10**7),
    metavar="SECONDS",
    help="Wait this long for the fault, after its cue or else after the workers' start. "
    f"[default: 0 with a cue, else {SECONDS_WITHOUT_CUE}]",
)
@click.option(
    "--fault-on-line", metavar="TEXT", help="Cue the fault when a line of the log has TEXT."
)
@click.option(
    "--fault-on-checkpoint", is_flag=True, help="Cue the fault when the first checkpoint is stored."
)
def run(
    job: Path,
    hosts: int | None,
    changes: Sequence[str],
    channels: Sequence[str],
    source: Path | None,
    download: bool,
    copy_channels: bool,
    output: Path | None,
    engine: str,
    fault: str | None,
    fault_after: float | None,
    fault_on_line: str | None,
    fault_on_checkpoint: bool,
) -> None:
    """Run JOB, which is a job file or a CreateTrainingJob request in JSON.

    The exit code is the job's, and Ctrl-C is SageMaker's stop.
    """
    file = read_job(job, changes, {"hosts": hosts, "source": source}, channels)
    mishap = _fault(fault, fault_after, fault_on_line, fault_on_checkpoint)
    folder = run_job(choose_engine(engine), file, output, mishap, download, copy_channels)
    sys.exit(folder.facts()["exit_code"])


def _fault(
    kind: str | None, after: float | None, on_line: str | None, on_checkpoint: bool
) -> Fault | None:
    has_cue = on_line is not None or on_checkpoint
    if has_cue and not kind:
        raise JobError("--fault-on-line and --fault-on-checkpoint need a --fault.")
    if on_line is not None and on_checkpoint:
        raise JobError("Give only one of --fault-on-line and --fault-on-checkpoint.")
    if on_line is not None and (not on_line or "\n" in on_line):
        raise JobError("--fault-on-line takes some text from within one line.")
    if after is None:
        after = 0 if has_cue else SECONDS_WITHOUT_CUE
    return Fault(kind, after, on_line, on_checkpoint) if kind else None
