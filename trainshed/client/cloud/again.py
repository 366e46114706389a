"""What it takes to submit an ended job again, from its description alone."""

import contextlib
import re
from pathlib import Path
from typing import Any

from ...contract.errors import JobError
from ...contract.layout import Layout
from ...supervise.code.s3 import split_uri
from ..jobfile.replay import SOURCE_KEY, as_job, instances
from ..jobfile.saved import Content
from ..terminal import say
from .aws import Aws, Denied, explained
from .description import Description
from .job import SageMakerJob
from .listing import newest_jobs
from .s3 import as_folder, names_beginning

_UNIQUE_ENDING = re.compile(r"-\d{8}-\d{6}-[0-9a-f]{6}$")
_NOT_IN_JOB_FILES = (
    *("DebugRuleConfigurations", "ProfilerRuleConfigurations", "ExperimentConfig"),
    *("MlflowConfig", "InfraCheckConfig", "SessionChainingConfig"),
)


def job_content(job: SageMakerJob, description: Description) -> Content:
    """A job file's content, with the same code, data and place for checkpoints."""
    checkpoints = description.get("CheckpointConfig") or {}
    if not checkpoints.get("S3Uri"):
        raise JobError(f"{job.name} kept no checkpoints in S3, so it can only be submitted anew.")
    if Path(checkpoints.get("LocalPath") or Layout().checkpoints) != Layout().checkpoints:
        place = f"{checkpoints['LocalPath']}, and a job file's are in {Layout().checkpoints}"
        raise JobError(f"{job.name} cannot be resumed: it has its checkpoints in {place}.")
    content = as_job(description, Path(job.name), names_model=False)
    content["name"] = _UNIQUE_ENDING.sub("", job.name)
    if "script" in content and "source" not in content:  # Its code is in the image.
        del content["script"]
        content["hyperparameters"] = description["HyperParameters"]
    elif "script" not in content and SOURCE_KEY in description.get("HyperParameters", {}):
        content["hyperparameters"] = description["HyperParameters"]
    for channel in description.get("InputDataConfig") or []:
        if system := channel["DataSource"].get("FileSystemDataSource"):
            content["channels"][channel["ChannelName"]]["access"] = system["FileSystemAccessMode"]
    content["sagemaker"] |= _options(description) | {"region": job.aws.region}
    content["sagemaker"]["tags"] = _tags(job, description["TrainingJobArn"])
    preferences = description["ResourceConfig"].get("InstancePreferences") or []
    if any(set(each) - {"InstanceType"} for each in preferences):
        # A job file's list has no counts or plans, so the job keeps to what it was given.
        content["sagemaker"]["instance_type"] = instances(description["ResourceConfig"])[0][0]
    if lost := [field for field in _NOT_IN_JOB_FILES if description.get(field)]:
        say(f"Warning: the new job goes without {', '.join(lost)}, which job files lack.")
    return content


def refuse_second_writer(aws: Aws, checkpoints: str) -> None:
    """Two jobs with one prefix would delete each other's checkpoints."""
    for state in ("InProgress", "Stopping"):
        for job in newest_jobs(aws, state=state):
            theirs = job.describe().get("CheckpointConfig", {}).get("S3Uri", "")
            if as_folder(theirs) == as_folder(checkpoints):
                problem = f"{job.name} is already running with these checkpoints."
                raise JobError(f"{problem} To follow it: {job.command('logs --follow')}")


def warn_if_none_stored(aws: Aws, checkpoints: str) -> None:
    bucket, key = split_uri(checkpoints)
    # The job's role may see what its caller may not.
    with contextlib.suppress(Denied), explained(f"list {checkpoints}", "s3:ListBucket"):
        if not any(names_beginning(aws, bucket, as_folder(key))):
            say(f"Warning: {checkpoints} is empty, so the job starts from the beginning.")


def _options(description: Description) -> dict[str, Any]:
    """The keys of the job file's `sagemaker`. One that is None gets its default."""
    resources, limits = description["ResourceConfig"], description["StoppingCondition"]
    output, network = description["OutputDataConfig"], description.get("VpcConfig") or {}
    has_groups = resources.get("InstanceGroups")
    choices = resources.get("InstancePreferences") or [resources]
    is_spot = description.get("EnableManagedSpotTraining", False)
    wait = limits.get("MaxWaitTimeInSeconds") if is_spot else None
    return {
        "instance_type": [] if has_groups else [each["InstanceType"] for each in choices],
        "training_plan": resources.get("TrainingPlanArn"),
        "role": description["RoleArn"],
        "output": output["S3OutputPath"],
        "kms_key": output.get("KmsKeyId") or None,
        "volume_gb": resources.get("VolumeSizeInGB") or None,
        "volume_kms_key": resources.get("VolumeKmsKeyId"),
        "keep_alive": resources.get("KeepAlivePeriodInSeconds"),
        "max_run": limits.get("MaxRuntimeInSeconds"),
        "max_pending": limits.get("MaxPendingTimeInSeconds"),
        "spot": is_spot,
        # The default follows a new max_run, where the old number would be refused.
        "max_wait": None if wait == 2 * limits.get("MaxRuntimeInSeconds", 0) else wait,
        "checkpoints": description["CheckpointConfig"]["S3Uri"],
        "tensorboard": (description.get("TensorBoardOutputConfig") or {}).get("S3OutputPath"),
        "retries": description.get("RetryStrategy", {}).get("MaximumRetryAttempts"),
        "subnets": network.get("Subnets", []),
        "security_groups": network.get("SecurityGroupIds", []),
        "network_isolation": description.get("EnableNetworkIsolation"),
        "encrypt_traffic": description.get("EnableInterContainerTrafficEncryption"),
    }


def _tags(job: SageMakerJob, arn: str) -> dict[str, str]:
    """Without those that only AWS may set."""
    tags: dict[str, str] = {}
    asked = {"ResourceArn": arn}
    try:
        while True:
            page = job.call("sagemaker", "list_tags", **asked)
            tags |= {tag["Key"]: tag["Value"] for tag in page.get("Tags", [])}
            if not page.get("NextToken"):
                break
            asked["NextToken"] = page["NextToken"]
    except Denied as error:
        say(f"Warning: the new job goes without tags. {error}")
    return {key: value for key, value in tags.items() if not key.startswith(("aws:", "sagemaker:"))}
