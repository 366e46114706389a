"""A job file as a CreateTrainingJob request."""

import json
from collections.abc import Mapping
from typing import Any

from ...contract.layout import Layout
from ..jobfile.job_file import JobFile
from ..jobfile.replay import CODE_CHANNEL, SOURCE_KEY
from ..jobfile.schema import ChannelSource
from .target import Target

SOURCE_ARCHIVE = "sourcedir.tar.gz"
Request = dict[str, Any]


def build_request(
    file: JobFile, target: Target, uploads: Mapping[str, str], metrics: Mapping[str, str]
) -> Request:
    """`uploads` has the S3 URI that each local channel is to get."""
    options, layout = file.sagemaker, Layout()
    hyperparameters = {key: _on_one_line(text) for key, text in file.hyperparameters.items()}
    channels = {
        name: channel.model_copy(update={"s3": uploads[name]}) if name in uploads else channel
        for name, channel in file.channels.items()
    }
    if file.script:
        uploaded = target.source_folder + SOURCE_ARCHIVE
        source = file.source if isinstance(file.source, str) else uploaded
        if options.network_isolation:  # The container cannot reach S3, so SageMaker brings it.
            channels[CODE_CHANNEL] = ChannelSource(s3=source)
            source = str(layout.data / CODE_CHANNEL)
        hyperparameters[SOURCE_KEY] = json.dumps(source)
        hyperparameters["sagemaker_job_name"] = json.dumps(target.job_name)
        hyperparameters["sagemaker_region"] = json.dumps(target.region)
    # Once one channel names its instance groups, SageMaker wants every channel to.
    are_assigned = any(channel.groups for channel in channels.values())
    all_groups = list(options.instance_groups) if are_assigned else []
    inputs = [_channel(name, each, target, all_groups) for name, each in channels.items()]
    vpc = _present(Subnets=list(target.subnets), SecurityGroupIds=list(target.security_groups))
    checkpoints = _own_folder(options.checkpoints, target, "checkpoints")
    tensorboard = _own_folder(options.tensorboard, target, "tensorboard")
    return _present(
        TrainingJobName=target.job_name,
        RoleArn=target.role,
        AlgorithmSpecification=_present(
            TrainingImage=target.image,
            TrainingInputMode="File",
            MetricDefinitions=[{"Name": name, "Regex": regex} for name, regex in metrics.items()],
            EnableSageMakerMetricsTimeSeries=bool(metrics),
        ),
        HyperParameters=hyperparameters,
        Environment=dict(file.environment),
        InputDataConfig=inputs,
        OutputDataConfig=_present(S3OutputPath=target.output, KmsKeyId=options.kms_key),
        ResourceConfig=_resources(file, target),
        VpcConfig=vpc,
        StoppingCondition={
            "MaxRuntimeInSeconds": options.max_run,
            **_present(
                MaxWaitTimeInSeconds=options.spot and (options.max_wait or 2 * options.max_run),
                MaxPendingTimeInSeconds=options.max_pending,
            ),
        },
        EnableManagedSpotTraining=options.spot,
        CheckpointConfig=checkpoints
        and {"S3Uri": checkpoints, "LocalPath": str(layout.checkpoints)},
        TensorBoardOutputConfig=tensorboard
        and {"S3OutputPath": tensorboard, "LocalPath": str(layout.tensorboard)},
        RetryStrategy=_present(MaximumRetryAttempts=options.retries),
        EnableNetworkIsolation=options.network_isolation,
        EnableInterContainerTrafficEncryption=options.encrypt_traffic,
        Tags=[{"Key": key, "Value": value} for key, value in options.tags.items()],
    )


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _on_one_line(text: str) -> str:
    """The API's pattern admits no line break. `train` decodes this to the same value."""
    if "\n" not in text and "\r" not in text:
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    return text.replace("\r", " ").replace("\n", " ")


def _own_folder(choice: bool | str, target: Target, name: str) -> str | None:
    if isinstance(choice, str):
        return choice.rstrip("/") + "/"  # Without the slash, run-1 would also restore run-10.
    return target.under_output(target.job_name, name) if choice else None


def _resources(file: JobFile, target: Target) -> dict[str, Any]:
    options = file.sagemaker
    groups = [
        {"InstanceGroupName": name, "InstanceType": each.instance_type, "InstanceCount": each.hosts}
        for name, each in options.instance_groups.items()
    ]
    preferences = [{"InstanceType": name} for name in options.instance_type]
    return _present(
        **(preferences[0] if len(preferences) == 1 else {"InstancePreferences": preferences}),
        InstanceCount=None if groups else file.hosts,
        InstanceGroups=groups,
        VolumeSizeInGB=options.volume_gb,
        VolumeKmsKeyId=options.volume_kms_key,
        TrainingPlanArn=target.training_plan,
        KeepAlivePeriodInSeconds=options.keep_alive,
    )


def _channel(
    name: str, channel: ChannelSource, target: Target, all_groups: list[str]
) -> dict[str, Any]:
    on_file_system = channel.file_system_path and {
        "FileSystemId": target.file_systems[name],
        "FileSystemType": "FSxLustre" if channel.fsx else "EFS",
        "DirectoryPath": channel.file_system_path,
        "FileSystemAccessMode": channel.access,
    }
    in_s3 = channel.s3 and _present(
        S3DataType=channel.s3_type,
        S3Uri=channel.s3,
        S3DataDistributionType=channel.distribution_type,
        AttributeNames=list(channel.attributes),
        InstanceGroupNames=list(channel.groups) or all_groups,
    )
    chosen = channel.model_dump(exclude_defaults=True)
    return _present(
        ChannelName=name,
        DataSource=_present(FileSystemDataSource=on_file_system, S3DataSource=in_s3),
        InputMode=chosen.get("mode"),
        ContentType=channel.content_type,
        CompressionType=chosen.get("compression"),
        RecordWrapperType=chosen.get("record_wrapper"),
    )
