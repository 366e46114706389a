"""Starts a run or a job again as it was, but for some changes, so that it finds its checkpoints."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...contract.config_files import read_object
from ...contract.errors import JobError
from ..cloud.again import job_content, refuse_second_writer, warn_if_none_stored
from ..cloud.job import SageMakerJob
from ..cloud.submit import submit_job
from ..handle import JobHandle
from ..jobfile.job_file import read_job_file
from ..jobfile.overrides import Override
from ..jobfile.saved import Content, restored
from ..local.engine import choose_engine
from ..local.folder import RunFolder
from ..local.run import LocalRun
from ..local.runner import run_job
from ..source.files import os_errors
from ..terminal import say


def resume(
    job: JobHandle, overrides: Sequence[Override], engine: str | None = None, lookups: bool = True
) -> JobHandle:
    """A run goes on in its folder, to its end. On SageMaker a new job is returned at once."""
    status = job.status()
    if status.exit_code is None and status.phase != "Abandoned":
        raise JobError(f"{job.reference} is still running. To stop it: {job.command('stop')}")
    if status.state == "Completed" and not overrides:
        say(f"{job.reference} has completed. To train it for longer, raise its limit with --set.")
        return job
    if isinstance(job, SageMakerJob):
        return _resume_job(job, overrides, lookups)
    assert isinstance(job, LocalRun)
    return _resume_run(job, overrides, engine)


def _resume_job(job: SageMakerJob, overrides: Sequence[Override], lookups: bool) -> SageMakerJob:
    description = job.describe()
    file = read_job_file(job_content(job, description), overrides)
    if isinstance(checkpoints := file.sagemaker.checkpoints, str):
        refuse_second_writer(job.aws, checkpoints)
        warn_if_none_stored(job.aws, checkpoints)
    if isinstance(file.source, str):
        say(f"It runs the code that {job.name} had. For newer code, add --source FOLDER.")
    return submit_job(file, job.aws, lookups=lookups)


def _resume_run(run: LocalRun, overrides: Sequence[Override], engine: str | None) -> LocalRun:
    folder = RunFolder(run.path)
    facts = folder.facts()
    with tempfile.TemporaryDirectory(prefix="trainshed-") as temporary:
        stored = stored_job(run, overrides, Path(temporary))
        file = restored(stored, overrides, run.path)
        if not any(folder.checkpoints.glob("*")):
            say("Warning: it has stored no checkpoint, so it may start from the beginning.")
        chosen = choose_engine(engine or engine_of(run))
        download, copies = facts.get("download", False), facts.get("copy_channels", False)
        run_job(chosen, file, run.path, None, download, copies)
    return run


def engine_of(run: LocalRun) -> str:
    """Version 0.1.0 tells only by its hosts' names."""
    by_name = "processes" if any(re.match(r"127\.", host) for host in run.hosts) else "auto"
    return str(RunFolder(run.path).facts().get("engine", by_name))


def stored_job(run: LocalRun, overrides: Sequence[Override], scratch: Path) -> dict[str, Any]:
    """For `restored`. Code that is in no folder comes from the run's copy, through `scratch`."""
    folder = RunFolder(run.path)
    stored = folder.facts()
    if "job" not in stored:
        stored["job"] = _first_release_job(run, folder, overrides)
    content = stored["job"]
    source = content.get("source")
    is_at_hand = isinstance(source, str) and Path(source).is_dir()
    is_given = any(override.keys[0] == "source" for override in overrides)
    if "script" in content and not (is_at_hand or is_given):
        say("It runs the run's own copy of the code. For other code, add --source FOLDER.")
        content["source"] = str(scratch / "code")
        with os_errors(f"The code in {run.path} cannot be read"):
            code = folder.layout(next(iter(run.hosts), "")).code
            # All of it was chosen once, some perhaps in spite of a .gitignore.
            left_out = shutil.ignore_patterns(".gitignore")
            shutil.copytree(code, content["source"], symlinks=True, ignore=left_out)
    return stored


def _first_release_job(run: LocalRun, folder: RunFolder, overrides: Sequence[Override]) -> Content:
    """Version 0.1.0 kept only what it told its hosts."""
    other_way = f"give its job file: trainshed run JOB.yaml --output {run.path}"
    if not run.hosts:
        raise JobError(f"{run.path} does not say what it ran, so {other_way}")
    layout, sent = folder.layout(run.hosts[0]), run.sent_hyperparameters()
    if len(read_object(layout.resource_config).get("instance_groups", [])) > 1:
        raise JobError(f"{run.path} does not keep its instance groups, so {other_way}")
    given = {override.keys[1] for override in overrides if override.keys[2:] == ("local",)}
    channels = {}
    for name, config in read_object(layout.input_data_config).items():
        channels[name] = {
            "mode": config["TrainingInputMode"],
            "sharded": config["S3DistributionType"] == "ShardedByS3Key",
            "record_wrapper": config["RecordWrapperType"],
            "content_type": config.get("ContentType"),
        }
        links = [layout.data / name, layout.input / "unsharded" / name]
        places = [link.resolve() for link in links if link.is_symlink()] + [folder.downloads / name]
        if known := next(filter(Path.exists, places), None):
            channels[name]["local"] = str(known)
        elif name not in given:
            problem = f"{run.path} does not say where its channel {name} was."
            raise JobError(f"{problem} Add --channel {name}=FOLDER, or {other_way}")
    say(f"Note: version 0.1.0 kept no image and no variables. If the job set any, {other_way}")
    script = sent.text("sagemaker_program")
    return {
        "name": run.name,
        "hosts": len(run.hosts),
        "hyperparameters": dict(sent.sent),
        "channels": channels,
        "sagemaker": {"metrics": folder.facts()["metrics"]},
        **({"script": script} if script else {}),
    }
