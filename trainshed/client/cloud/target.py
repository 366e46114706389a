"""Where a job goes: its name, region, role, image, bucket and network, with all the defaults."""

import os
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass

import botocore.session

from ...contract.errors import JobError
from ...contract.values import names
from ..jobfile.job_file import JobFile
from ..terminal import say
from .aws import Aws, Denied, Missing, explained

ECR_IMAGE = re.compile(
    r"(?P<account>\d{12})\.dkr[.-]ecr(-fips)?\.(?P<region>[a-z0-9-]+)\.[a-z0-9.-]+/"
    r"(?P<repository>[a-z0-9._/-]+)(:(?P<tag>\w[\w.-]{0,127}))?(@(?P<digest>sha256:\w{64}))?"
)
_ROLE_ARN = re.compile(r"arn:[a-z-]+:iam::(\d{12}):role/.+")
_NO_ACCOUNT = "0" * 12
_NO_REGION = "us-east-1"
_MAX_NAME_LENGTH = 63


@dataclass(frozen=True)
class Target:
    job_name: str
    region: str
    account: str
    role: str
    image: str
    output: str
    training_plan: str | None
    subnets: tuple[str, ...]
    security_groups: tuple[str, ...]
    file_systems: Mapping[str, str]
    """The id of each channel that is on one."""

    def under_output(self, *parts: str) -> str:
        return "/".join([self.output.rstrip("/"), *parts, ""])

    @property
    def source_folder(self) -> str:
        return self.under_output(self.job_name, "source")


def find_target(file: JobFile, aws: Aws, *, offline: bool) -> Target:
    """Offline, what only AWS could tell gets a placeholder, and a note says so."""
    options = file.sagemaker
    if offline and not aws.region:
        say(f"Note: no region is set, so {_NO_REGION} stands in for it.")
    region = (aws.region or _NO_REGION) if offline else aws.require_region()
    role = find_role(file, aws, offline)
    _, partition, _, _, account, *_ = role.split(":")
    plan = options.training_plan
    if plan and not plan.startswith("arn:"):
        plan = f"arn:{partition}:sagemaker:{region}:{account}:training-plan/{plan}"
    return Target(
        job_name=unique_name(file.name),
        region=region,
        account=account,
        role=role,
        image=_image(file, account, region),
        output=options.output or f"s3://sagemaker-{region}-{account}/",
        training_plan=plan,
        subnets=_or_variable(options.subnets, "SAGEMAKER_SUBNET_IDS"),
        security_groups=_or_variable(options.security_groups, "SAGEMAKER_SECURITY_GROUP_IDS"),
        file_systems=_file_systems(file),
    )


def unique_name(name: str) -> str:
    ending = f"-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
    return name[: _MAX_NAME_LENGTH - len(ending)].rstrip("-") + ending


def _or_variable(given: tuple[str, ...] | None, variable: str) -> tuple[str, ...]:
    return names(os.environ.get(variable, "")) if given is None else given


def find_role(file: JobFile, aws: Aws, offline: bool) -> str:
    role, at = file.sagemaker.role or os.environ.get("SAGEMAKER_ROLE"), ("sagemaker", "role")
    if not role:
        raise JobError(
            f"{file.path}: the job needs an IAM role, with which SageMaker reads your data.\n"
            "Set sagemaker.role or the variable SAGEMAKER_ROLE to its name or ARN."
        )
    if _ROLE_ARN.fullmatch(role):
        return role
    if not re.fullmatch(r"[\w+=,.@-]{1,64}", role, re.ASCII):
        raise file.places.error(at, f"role: expected a role's name or ARN, but got {role!r}.")
    if offline:
        say(f"Note: the role is only a name, so {_NO_ACCOUNT} stands in for its account.")
        return f"arn:aws:iam::{_NO_ACCOUNT}:role/{role}"
    try:
        with explained(f"look up the role {role}", "iam:GetRole"):
            return str(aws.client("iam").get_role(RoleName=role)["Role"]["Arn"])
    except Missing:
        raise file.places.error(
            at, f"your account has no role {role}. Check its name, and AWS_PROFILE."
        ) from None
    except Denied as error:
        raise Denied(f"{error} The role's whole ARN needs no look-up.") from None


def image_keys(file: JobFile) -> tuple[str, ...]:
    return ("sagemaker", "image") if file.sagemaker.image else ("image",)


def named_image(file: JobFile) -> str:
    default = None if ("image",) in file.places else os.environ.get("SAGEMAKER_IMAGE_NAME")
    return file.sagemaker.image or default or file.image


def _image(file: JobFile, account: str, region: str) -> str:
    """A name without a registry is in the account's own, where `build` pushes."""
    image = named_image(file)
    first, has_slash, _ = image.partition("/")
    if not (has_slash and re.search("[.:]|^localhost$", first)):
        image = f"{account}.dkr.ecr.{region}.{_domain(region)}/{image}"
    found = ECR_IMAGE.fullmatch(image)
    if not found:
        problem = f"SageMaker takes images from ECR, and {image} is not the name of one there."
        raise file.places.error(image_keys(file), problem)
    if found["region"] != region:
        problem = f"the image is in {found['region']}, but must be in the job's region, {region}."
        raise file.places.error(image_keys(file), problem)
    return image


def _domain(region: str) -> str:
    """That of the region's partition. botocore too takes an unknown region for the main one's."""
    for partition in botocore.session.Session().get_data("partitions")["partitions"]:
        if re.match(partition["regionRegex"], region):
            return str(partition["outputs"]["dnsSuffix"])
    return "amazonaws.com"


def _file_systems(file: JobFile) -> dict[str, str]:
    ids = {}
    for name, channel in file.channels.items():
        if channel.file_system_path:
            ids[name] = channel.id or (channel.fsx and os.environ.get("SAGEMAKER_FSX_ID")) or ""
            if not ids[name]:
                other_way = ", or SAGEMAKER_FSX_ID" if channel.fsx else ""
                problem = f"{name} needs its file system's id. Set id{other_way}."
                raise file.places.error(("channels", name), problem)
    return ids
