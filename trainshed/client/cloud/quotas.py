"""The account's quotas that a job needs, from Service Quotas."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from ..jobfile.job_file import JobFile
from .aws import Aws, explained


class Need(NamedTuple):
    quota: str
    """Its name in Service Quotas."""
    amount: int
    kind: Literal["essential", "choice", "optional"] = "essential"
    """Of the choices, one is enough."""


class Quota(NamedTuple):
    code: str
    value: float


def needs_of(file: JobFile, max_run: int) -> list[Need]:
    options = file.sagemaker
    hosts = dict.fromkeys(options.instance_type, file.hosts)
    for group in options.instance_groups.values():
        hosts[group.instance_type] = hosts.get(group.instance_type, 0) + group.hosts
    jobs = "spot training" if options.spot else "training"
    needs = []
    if not options.training_plan:  # A plan's instances were counted when it was bought.
        for name, count in hosts.items():
            usage = Need(f"{name} for {jobs} job usage", count)
            needs.append(usage._replace(kind="choice") if options.instance_type else usage)
        needs.append(Need(f"Number of instances across all {jobs} jobs", file.hosts))
    for name, count in hosts.items() if options.keep_alive else ():
        needs.append(Need(f"{name} for training warm pool usage", count, "optional"))
    needs.append(Need("Maximum number of instances per training job", file.hosts))
    return [*needs, Need("Longest run time for a training job", max_run)]


def find_quotas(names: Collection[str], aws: Aws) -> dict[str, Quota]:
    """The API cannot filter by name, so this reads page after page until it has them all."""
    found = {}
    with explained("read the account's quotas", "servicequotas:ListServiceQuotas"):
        paginator = aws.client("service-quotas").get_paginator("list_service_quotas")
        for page in paginator.paginate(ServiceCode="sagemaker", PaginationConfig={"PageSize": 100}):
            for quota in page.get("Quotas", []):
                if quota["QuotaName"] in names and "Value" in quota:
                    found[quota["QuotaName"]] = Quota(quota["QuotaCode"], quota["Value"])
            if len(found) == len(names):
                break
    return found


def how_to_raise(quota: Quota, amount: int, aws: Aws) -> str:
    return (
        "aws service-quotas request-service-quota-increase --service-code sagemaker "
        f"--quota-code {quota.code} --desired-value {amount} --region {aws.region}"
    )
