"""Gathers a report's evidence, from a run's folder or from SageMaker, S3 and CloudWatch."""

import posixpath
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from ..jobfile.replay import instances, metric_definitions
from ..local.folder import RunFolder
from .evidence import Event, Evidence, is_wanted

if TYPE_CHECKING:
    from ..cloud.job import Description, SageMakerJob
    from ..local.run import LocalRun


def of_local_run(run: "LocalRun") -> Evidence:
    folder, evidence = RunFolder(run.path), Evidence(run.status())
    # The hosts' own folders, since only a run that has ended has them merged.
    for output in (folder.layout(host).output_data for host in reversed(run.hosts)):
        for path in (*output.glob("*"), *output.glob("*/*")):
            name = path.relative_to(output).as_posix()
            # A job's link must not bring this machine's files onto the page.
            if is_wanted(name) and path.is_file() and path.resolve().is_relative_to(folder.path):
                with path.open("rb") as content:
                    evidence.read_output(name, path.stat().st_size, content)
    evidence.read_logs(run.logs(), folder.facts().get("metrics", {}))
    return evidence


def of_sagemaker_job(job: "SageMakerJob") -> Evidence:
    from ..cloud.aws import Denied
    from ..cloud.job import is_uncompressed, status_of

    description = job.describe()
    evidence = Evidence(status_of(description))
    _add_description(evidence, description)
    add_output = _add_output_folder if is_uncompressed(description) else _add_output_archive
    output_path = description["OutputDataConfig"]["S3OutputPath"].rstrip("/")
    try:
        add_output(evidence, job, f"{output_path}/{job.name}/output")
    except Denied as error:
        evidence.notes.append(str(error))
    try:
        evidence.read_logs(job.logs(), metric_definitions(description))
    except Denied as error:
        evidence.notes.append(str(error))
    return evidence


def _add_description(evidence: Evidence, description: "Description") -> None:
    from ..cloud.watching import billable_time, change_text

    resources = description.get("ResourceConfig", {})
    evidence.facts["Instances"] = ", ".join(
        f"{count} x {instance_type}" for instance_type, count in instances(resources)
    )
    evidence.facts["Image"] = description["AlgorithmSpecification"].get("TrainingImage", "")
    if evidence.status.billable_seconds is not None:
        evidence.facts["Billable time"] = billable_time(evidence.status)
    evidence.phases = [
        Event(time=change["StartTime"].timestamp(), event=change_text(change, description))
        for change in description.get("SecondaryStatusTransitions", [])
    ]


def _add_output_folder(evidence: Evidence, job: "SageMakerJob", results: str) -> None:
    uri = f"{results}/output/"
    with tempfile.TemporaryDirectory(prefix="trainshed-") as temporary:
        if not job.download_folder(uri, folder := Path(temporary), is_wanted):
            evidence.notes.append(f"{uri} has no records, so the curves come from the log.")
        for path in filter(Path.is_file, sorted(folder.rglob("*"))):
            name = path.relative_to(folder).as_posix()
            with path.open("rb") as content:
                evidence.read_output(name, path.stat().st_size, content)


def _add_output_archive(evidence: Evidence, job: "SageMakerJob", results: str) -> None:
    uri = f"{results}/output.tar.gz"
    with tempfile.TemporaryDirectory(prefix="trainshed-") as temporary:
        if not job.download(uri, archive := Path(temporary, "output.tar.gz")):
            evidence.notes.append(f"There is no {uri}, so the curves come from the log.")
            return
        try:
            with tarfile.open(archive) as tar:
                for member in tar:
                    name = posixpath.normpath(member.name)
                    if member.isfile() and is_wanted(name) and (content := tar.extractfile(member)):
                        evidence.read_output(name, member.size, content)
        except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
            evidence.notes.append(f"{uri} cannot be read to its end: {error}")
