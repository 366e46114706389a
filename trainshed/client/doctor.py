"""`trainshed doctor`: whether this machine and the AWS account can run a job."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..contract.errors import JobError
from ..supervise.code.s3 import split_uri
from .cloud import lookups, quotas, rules
from .cloud.aws import Aws, Busy, Denied, Missing, explained
from .cloud.cost import estimate
from .cloud.policy import SAGEMAKER, least_policies
from .cloud.submit import check_job
from .cloud.target import Target, find_role, find_target
from .jobfile.job_file import JobFile
from .local.containers import connect, find_image
from .project.templates import JOB_FILE

_ANY_JOB = {"model": "selftest", "sagemaker": {"instance_type": "ml.m5.xlarge"}}
_NEW_ROLE = "SageMakerRole"
_POLICY_HINT = "`trainshed doctor --policy` prints what the role needs."

State = Literal["ok", "failed", "warning", "unknown"]


class Check(NamedTuple):
    name: str
    state: State
    """Unknown if it could not be checked."""
    detail: str
    """What was found, and after a failure what to do."""


def usual_job() -> Path | Mapping[str, Any]:
    """Where there is no job file, a small job stands in."""
    return Path(JOB_FILE) if os.path.exists(JOB_FILE) else _ANY_JOB


def examine(file: JobFile) -> Iterator[Check]:
    for check in _checks(file):
        yield check._replace(detail=file.secrets.text(check.detail))


def policies(file: JobFile) -> dict[str, Any]:
    """The role need not exist yet."""
    aws = Aws(file.sagemaker.region)
    aws.require_region()
    file = _with_some_role(file, aws)
    return least_policies(file, find_target(file, aws, offline=True))


def _checks(file: JobFile) -> Iterator[Check]:
    yield (docker := _check("Docker", _docker))
    if docker.state == "ok":
        yield _check("Image", lambda: _image(file))
    else:
        yield _postponed("Image", docker)
    yield (region := _check("Region", lambda: Aws(file.sagemaker.region).require_region()))
    yield (signed_in := _check("Credentials", lambda: _caller(Aws(file.sagemaker.region))))
    if missing := next((each for each in (signed_in, region) if each.state != "ok"), None):
        yield _postponed("Account", missing)
        return
    aws = Aws(file.sagemaker.region)
    yield _check("Role", lambda: _role(file, aws))
    file = _with_some_role(file, aws)
    yield (job := _check("Job", lambda: _job(file, aws)))

    def target() -> Target:
        return find_target(file, aws, offline=True)

    yield _check("Bucket", lambda: _bucket(file, target(), aws))
    yield _check("Data", lambda: _data(file, aws))
    yield _check("ECR", lambda: _pushed_image(file, target(), aws))
    if rules.instance_types(file):
        yield from _cost_and_quotas(file, aws)
    else:
        yield _postponed("Quota", job)


def _postponed(name: str, first: Check) -> Check:
    return Check(name, "unknown", f"It depends on the check {first.name}.")


def _check(name: str, look: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", look())
    except (Denied, Busy) as error:
        return Check(name, "unknown", str(error))
    except JobError as error:
        return Check(name, "failed", str(error))


def _docker() -> str:
    try:
        engine = connect().info()
    except JobError as error:
        remedy = "Install and start Docker, check DOCKER_HOST, or join the group docker."
        raise JobError(f"{str(error).rstrip('.')}. {remedy}") from None
    return f"{engine['ServerVersion']}, on {engine['Architecture']}"


def _image(file: JobFile) -> str:
    client = connect()
    built_for = client.images.get(find_image(client, file.image)).attrs["Architecture"]
    for name in rules.instance_types(file):
        if (needed := rules.architecture(name)) != built_for:
            problem = f"{file.image} is for {built_for}, and {name} runs {needed} images."
            raise JobError(
                f"{problem} Build it with --platform linux/{needed}, or change the type."
            )
    return f"{file.image}, for {built_for}"


def _caller(aws: Aws) -> str:
    with explained("check your credentials", "sts:GetCallerIdentity"):
        return str(aws.client("sts").get_caller_identity()["Arn"])


def _role(file: JobFile, aws: Aws) -> str:
    try:
        arn = find_role(file, aws, offline=False)
    except Busy:
        raise
    except JobError as error:  # Even if it is only denied, since `submit` needs that look-up.
        raise JobError(f"{error} {_POLICY_HINT}") from None
    if (account := _caller(aws).split(":")[4]) != arn.split(":")[4]:
        raise JobError(f"{arn} is not in your account, {account}. Set another role or AWS_PROFILE.")
    try:
        with explained("look up the role", "iam:GetRole"):
            role = aws.client("iam").get_role(RoleName=arn.rpartition("/")[2])["Role"]
    except Missing:
        raise JobError(f"There is no role {arn}. Create it. {_POLICY_HINT}") from None
    if not any(map(_admits_sagemaker, _listed(role["AssumeRolePolicyDocument"]["Statement"]))):
        problem = f"SageMaker may not use {arn}. Add {SAGEMAKER} to its trust policy."
        raise JobError(f"{problem} {_POLICY_HINT}")
    return arn


def _admits_sagemaker(statement: Any) -> bool:
    principal = statement.get("Principal", {})
    is_named = principal == "*" or SAGEMAKER in _listed(principal.get("Service", []))
    actions = set(_listed(statement.get("Action", [])))
    may_assume = not actions.isdisjoint({"sts:AssumeRole", "sts:*", "*"})
    return statement["Effect"] == "Allow" and is_named and may_assume


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _with_some_role(file: JobFile, aws: Aws) -> JobFile:
    """The job with its role's ARN, or the one that it would have, so that the rest can be seen."""
    try:
        arn = find_role(file, aws, offline=False)
    except JobError:
        _, partition, _, _, account, *_ = _caller(aws).split(":")
        name = file.sagemaker.role or os.environ.get("SAGEMAKER_ROLE") or _NEW_ROLE
        arn = f"arn:{partition}:iam::{account}:role/{name}"
    return dataclasses.replace(file, sagemaker=file.sagemaker.model_copy(update={"role": arn}))


def _job(file: JobFile, aws: Aws) -> str:
    check_job(file, aws, offline=True)
    return f"{file.name}, on {' or '.join(rules.instance_types(file))}"


def _bucket(file: JobFile, target: Target, aws: Aws) -> str:
    for keys, uri in lookups.outputs_in_s3(file).items():
        lookups.check_bucket(file, keys, uri, aws)
    bucket = split_uri(target.output)[0]
    try:
        if not (file.sagemaker.output or lookups.has_default_bucket(target, aws)):
            return f"{bucket}, which `submit` will create"
    except Denied as error:  # `submit` would refuse, since the bucket may be a stranger's.
        raise JobError(str(error)) from None
    with explained(f"look at the bucket {bucket}", "s3:ListBucket"):
        region = aws.client("s3").head_bucket(Bucket=bucket).get("BucketRegion", target.region)
    if region != target.region:
        problem = f"{bucket} is in {region}, and the job in {target.region}."
        raise JobError(f"{problem} Set another sagemaker.output, or that region.")
    return target.output


def _data(file: JobFile, aws: Aws) -> str:
    in_s3 = lookups.inputs_in_s3(file)
    for keys, uri in in_s3.items():
        lookups.check_prefix(file, keys, uri, aws)
    return ", ".join(in_s3.values()) or "None of it comes from S3."


def _pushed_image(file: JobFile, target: Target, aws: Aws) -> str:
    lookups.check_image_in_ecr(file, target, aws, is_thorough=True)
    return target.image


def _cost_and_quotas(file: JobFile, aws: Aws) -> Iterator[Check]:
    max_run = file.sagemaker.max_run
    try:
        cost = estimate(file, aws)
        max_run = cost.max_run
        yield Check("Cost", "ok" if cost.hourly else "unknown", cost.why_unknown or str(cost))
    except JobError as error:
        yield Check("Cost", "failed", str(error))
    needs = quotas.needs_of(file, max_run)
    try:
        found = quotas.find_quotas({need.quota for need in needs}, aws)
    except JobError as error:
        yield Check("Quota", "unknown", str(error))
        return
    short = [
        each for each in needs if each.quota in found and found[each.quota].value < each.amount
    ]
    has_choice = any(need.kind == "choice" and need not in short for need in needs)
    for need in needs:
        if not (quota := found.get(need.quota)):
            yield Check("Quota", "unknown", f"AWS does not list {need.quota!r} in {aws.region}.")
            continue
        state: State = "ok"
        detail = f"{need.quota} is {quota.value:.0f}, and the job needs {need.amount}."
        if need in short:
            can_do_without = need.kind == "optional" or (need.kind == "choice" and has_choice)
            state = "warning" if can_do_without else "failed"
            detail += f" To ask for more: {quotas.how_to_raise(quota, need.amount, aws)}"
        yield Check("Quota", state, detail)
