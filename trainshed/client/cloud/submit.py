"""`trainshed submit`: checks a job, uploads what is local, and creates the training job."""

import dataclasses
import tempfile
from pathlib import Path

from ...contract.errors import JobError
from ..history import remember
from ..jobfile.job_file import JobFile
from ..jobfile.memory import memory_notes
from ..source.code import gathered_code, pack
from ..source.files import Files, amount, channel_files, total_bytes
from ..terminal import say
from .aws import Aws, Busy, Unreachable, explained
from .cost import estimate
from .job import SageMakerJob
from .limits import check_limits
from .lookups import ensure_default_bucket, look_up
from .request import SOURCE_ARCHIVE, Request, build_request
from .rules import Outlook, check_options, check_target, metrics_to_define, plan_ahead
from .s3 import digest, upload
from .target import Target, find_target

MAX_SOURCE_BYTES = 2 * 10**9
_DATA_FOLDER = "trainshed-data"


def offline_request(file: JobFile) -> Request:
    """The request, with no credentials and no network. So code that is elsewhere stays unseen."""
    target, outlook = check_job(file, Aws(file.sagemaker.region), offline=True)
    if file.sagemaker.max_cost:
        say("Note: the price is not asked for, so max_cost has not shortened this time limit.")
    if isinstance(file.source, Path):
        with gathered_code(file) as (_, code):
            _weigh_source(file, code)
    return _request(file, target, outlook, _destinations(file, target, _local_data(file)))


def submit_job(file: JobFile, aws: Aws, *, lookups: bool = True) -> SageMakerJob:
    target, outlook = check_job(file, aws, offline=False)
    cost = estimate(file, aws)
    options = file.sagemaker.model_copy(update={"max_run": cost.max_run})
    file, kms_key = dataclasses.replace(file, sagemaker=options), options.kms_key
    with gathered_code(file) as (_, code):
        _weigh_source(file, code)
        data = _local_data(file)
        if lookups:
            look_up(file, target, outlook, aws)
        say(f"Cost: {cost}")
        uploads = _destinations(file, target, data)
        request = _request(file, target, outlook, uploads)
        if not file.sagemaker.output:
            ensure_default_bucket(target, aws)
        if code:
            with tempfile.TemporaryDirectory(prefix="trainshed-") as temporary:
                pack(code, archive := Path(temporary, SOURCE_ARCHIVE))
                upload(aws, {SOURCE_ARCHIVE: archive}, target.source_folder, kms_key, resume=False)
    for name, files in data.items():
        upload(aws, files, uploads[name], kms_key, resume=True)
    return _create(request, file, aws)


def check_job(file: JobFile, aws: Aws, offline: bool) -> tuple[Target, Outlook]:
    check_options(file)
    outlook, target = plan_ahead(file), find_target(file, aws, offline=offline)
    # Large data takes long to read, so the rest of the request is checked before that.
    unread = [name for name, channel in file.channels.items() if channel.path_to_upload]
    _request(file, target, outlook, dict.fromkeys(unread, target.output))
    check_target(file, target)
    for note in memory_notes(file, outlook.plan):
        say(note)
    return target, outlook


def _request(file: JobFile, target: Target, outlook: Outlook, uploads: dict[str, str]) -> Request:
    request = build_request(file, target, uploads, metrics_to_define(file, outlook.plan))
    check_limits(request, file)
    return request


def _weigh_source(file: JobFile, code: Files) -> None:
    if not code:
        return
    size, largest = total_bytes(code), max(code, key=lambda name: code[name].stat().st_size)
    summary = f"{amount(len(code), size)}; the largest is {largest}"
    if size > MAX_SOURCE_BYTES:
        problem = f"the source is over the limit of 2 GB: {summary}."
        remedy = "Make data a channel, or list it in .trainshedignore."
        raise file.places.error(("source",), f"{problem} {remedy}")
    say(f"Source: {summary}")


def _local_data(file: JobFile) -> dict[str, Files]:
    data = {}
    for name, channel in file.channels.items():
        if path := channel.path_to_upload:
            data[name] = files = channel_files(path)
            if not files:
                raise file.places.error(("channels", name), f"{name}: {path} has no files.")
            say(f"Channel {name}: {amount(len(files), total_bytes(files))}")
    return data


def _destinations(file: JobFile, target: Target, data: dict[str, Files]) -> dict[str, str]:
    return {
        name: target.under_output(_DATA_FOLDER, digest(files, file.sagemaker.kms_key))
        for name, files in data.items()
    }


def _create(request: Request, file: JobFile, aws: Aws) -> SageMakerJob:
    job = SageMakerJob(request["TrainingJobName"], aws)
    doubt = f"The job may have been created. To see: {job.command('status')}"
    try:
        with explained("create the job", "sagemaker:CreateTrainingJob"):
            aws.client("sagemaker").create_training_job(**request)
    except KeyboardInterrupt:
        say(doubt)
        raise
    except JobError as error:
        # The name is new, so if it is in use, boto3 has repeated a call that had succeeded.
        if isinstance(error, Unreachable | Busy) or "ResourceInUse" in str(error):
            say(doubt)
        raise type(error)(file.secrets.text(str(error))) from None  # AWS quotes what it refuses.
    remember(job.name, aws.region)
    say(f"Submitted {job.name}")
    return job
