"""The least IAM policies with which a job can be submitted and can run."""

from collections.abc import Iterable
from typing import Any

from ...supervise.code.s3 import split_uri
from ..jobfile.job_file import JobFile
from .lookups import inputs_in_s3, outputs_in_s3
from .s3 import as_folder, is_directory_bucket
from .target import ECR_IMAGE, Target

SAGEMAKER = "sagemaker.amazonaws.com"
Statement = dict[str, Any]

_PULL = "ecr:BatchCheckLayerAvailability ecr:BatchGetImage ecr:GetDownloadUrlForLayer"
_PUSH = (
    "ecr:DescribeRepositories ecr:CreateRepository ecr:InitiateLayerUpload ecr:UploadLayerPart "
    "ecr:CompleteLayerUpload ecr:PutImage"
)
_WRITE = "s3:GetObject s3:PutObject s3:AbortMultipartUpload"
_NETWORK = (
    "ec2:CreateNetworkInterface ec2:CreateNetworkInterfacePermission ec2:DeleteNetworkInterface "
    "ec2:DeleteNetworkInterfacePermission ec2:DescribeNetworkInterfaces ec2:DescribeVpcs "
    "ec2:DescribeDhcpOptions ec2:DescribeSubnets ec2:DescribeSecurityGroups"
)
_LOOK = (
    "sagemaker:ListTrainingJobs pricing:GetProducts ecr:GetAuthorizationToken "
    "servicequotas:ListServiceQuotas ec2:DescribeInstanceTypes ec2:DescribeSecurityGroups"
)
"""These cannot be limited to a resource."""


def least_policies(file: JobFile, target: Target) -> dict[str, Any]:
    """Who may assume the role, what the role may do, and what the user of trainshed may."""
    trust = {"Effect": "Allow", "Principal": {"Service": SAGEMAKER}, "Action": "sts:AssumeRole"}
    writer = _Writer(file, target)
    parts = {"trust": [trust], "role": writer.for_role(), "user": writer.for_user()}
    return {
        name: {"Version": "2012-10-17", "Statement": [each for each in statements if each]}
        for name, statements in parts.items()
    }


class _Writer:
    def __init__(self, file: JobFile, target: Target) -> None:
        self._file, self._target, self._options = file, target, file.sagemaker
        self._partition = target.role.split(":")[1]
        image = ECR_IMAGE.fullmatch(target.image)
        assert image
        self._repository = self._arn("ecr", f"repository/{image['repository']}", image["account"])
        self._logs = self._arn("logs", "log-group:/aws/sagemaker/TrainingJobs:*")

    def for_role(self) -> list[Statement]:
        log = "logs:CreateLogGroup logs:CreateLogStream logs:DescribeLogStreams logs:PutLogEvents"
        return [
            _allow(log, [self._logs]),
            _allow("cloudwatch:PutMetricData ecr:GetAuthorizationToken", ["*"]),
            _allow(_PULL, [self._repository]),
            *self._data(),
            _allow("s3:DeleteObject", self._objects(self._checkpoints())),
            _allow(_NETWORK, ["*"] if self._target.subnets else []),
            *self._key(self._options.volume_kms_key, "kms:CreateGrant kms:DescribeKey"),
        ]

    def for_user(self) -> list[Statement]:
        target = self._target
        jobs = "sagemaker:CreateTrainingJob sagemaker:DescribeTrainingJob sagemaker:StopTrainingJob"
        tags = "sagemaker:AddTags sagemaker:ListTags"
        to_sagemaker = {"StringEquals": {"iam:PassedToService": SAGEMAKER}}
        default_bucket = [] if self._options.output else [target.output]
        return [
            _allow(f"{jobs} {tags}", [self._arn("sagemaker", "training-job/*")]),
            _allow("sagemaker:CreateTrainingJob", filter(None, [target.training_plan])),
            _allow("iam:PassRole", [target.role]) | {"Condition": to_sagemaker},
            _allow("iam:GetRole", [target.role]),
            _allow("logs:DescribeLogStreams logs:GetLogEvents", [self._logs]),
            _allow(f"{_PULL} {_PUSH}", [self._repository]),
            _allow(_LOOK, ["*"]),
            _allow("s3:CreateBucket", self._buckets(default_bucket)),
            *self._data(),
        ]

    def _data(self) -> list[Statement]:
        inputs, chosen = inputs_in_s3(self._file).values(), outputs_in_s3(self._file).values()
        written = [_with_slash(uri) for uri in (self._target.output, *chosen)]
        # A manifest may name any object of its bucket.
        manifests = [c.s3 for c in self._file.channels.values() if c.s3_type != "S3Prefix"]
        read = [f"s3://{split_uri(u)[0]}/" if u in manifests else u for u in inputs]
        buckets = [split_uri(uri)[0] for uri in read + written]
        express = [self._arn("s3express", f"bucket/{b}") for b in buckets if is_directory_bucket(b)]
        return [
            _allow("s3:ListBucket", self._buckets(read + written)),
            _allow("s3:GetObject", self._objects(read)),
            _allow(_WRITE, self._objects(written)),
            _allow("s3express:CreateSession", express),
            *self._key(self._options.kms_key, "kms:Encrypt kms:Decrypt kms:GenerateDataKey"),
        ]

    def _checkpoints(self) -> list[str]:
        choice = self._options.checkpoints
        if isinstance(choice, str):
            return [_with_slash(choice)]
        return [self._target.under_output("*", "checkpoints")] if choice else []

    def _buckets(self, uris: Iterable[str]) -> list[str]:
        return [f"arn:{self._partition}:s3:::{split_uri(uri)[0]}" for uri in uris]

    def _objects(self, uris: Iterable[str]) -> list[str]:
        return [f"arn:{self._partition}:s3:::{'/'.join(split_uri(uri))}*" for uri in uris]

    def _key(self, key: str | None, actions: str) -> list[Statement]:
        """IAM knows a key by its alias only in a condition."""
        if not key:
            return []
        _, is_alias, alias = key.partition("alias/")
        if is_alias:
            condition = {"ForAnyValue:StringEquals": {"kms:ResourceAliases": f"alias/{alias}"}}
            return [_allow(actions, [self._arn("kms", "key/*")]) | {"Condition": condition}]
        return [
            _allow(actions, [key if key.startswith("arn:") else self._arn("kms", f"key/{key}")])
        ]

    def _arn(self, service: str, resource: str, account: str = "") -> str:
        place = f"{self._target.region}:{account or self._target.account}"
        return f"arn:{self._partition}:{service}:{place}:{resource}"


def _with_slash(uri: str) -> str:
    bucket, key = split_uri(uri)
    return f"s3://{bucket}/{as_folder(key)}"


def _allow(actions: str, resources: Iterable[str]) -> Statement:
    """Without resources, nothing."""
    unique = list(dict.fromkeys(resources))
    return {"Effect": "Allow", "Action": actions.split(), "Resource": unique} if unique else {}
