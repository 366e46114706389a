"""What a job may cost and has cost, in US dollars, at the on-demand price of its instances."""

import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...contract.errors import JobError
from ..jobfile.job_file import JobFile
from ..jobfile.replay import instances
from ..terminal import clock_time
from .aws import Aws, explained

_PRICING_REGION = "us-east-1"
"""The price list of all regions is served from only a few."""
_SECONDS_TO_STOP = 120
_SHORTEST_RUN = 60
_HOUR = 3600
_PREPAID = "A training plan is paid for in advance."


class Estimate(NamedTuple):
    hourly: float | None
    """For all the hosts. Of a list of instance types, the dearest counts."""
    most: float | None
    max_run: int
    """The time limit in seconds, which `max_cost` may have shortened."""
    why_unknown: str = ""

    def __str__(self) -> str:
        if self.hourly is None:
            return f"unknown. {self.why_unknown}"
        return (
            f"{dollars(self.hourly)} an hour, and at most {dollars(self.most)} "
            f"with its time limit of {clock_time(self.max_run)}."
        )


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return "under $0.01" if 0 < amount < 0.005 else f"${amount:,.2f}"


def estimate(file: JobFile, aws: Aws) -> Estimate:
    """It refuses a `max_cost` that it cannot keep."""
    options, at = file.sagemaker, ("sagemaker", "max_cost")
    if options.training_plan:
        return Estimate(None, None, options.max_run, _PREPAID)
    groups = [(group.instance_type, group.hosts) for group in options.instance_groups.values()]
    choices = [[(name, file.hosts)] for name in options.instance_type] or [groups]
    try:
        hourly = max(_hourly(choice, aws) for choice in choices)
    except JobError as error:
        if options.max_cost:
            problem = f"max_cost needs the price, which is unknown. {error} Or use max_run."
            raise file.places.error(at, problem) from None
        return Estimate(None, None, options.max_run, str(error))
    max_run, also_billed = options.max_run, _SECONDS_TO_STOP + options.keep_alive
    if options.max_cost:
        affordable = options.max_cost / hourly * _HOUR - also_billed
        if affordable < _SHORTEST_RUN:
            least = math.ceil(100 * hourly * (_SHORTEST_RUN + also_billed) / _HOUR) / 100
            problem = f"at {dollars(hourly)} an hour, max_cost must be at least {dollars(least)}."
            raise file.places.error(at, problem)
        max_run = int(min(max_run, affordable))
    return Estimate(hourly, hourly * (max_run + also_billed) / _HOUR, max_run)


def cost_so_far(description: Mapping[str, Any], aws: Aws) -> float | None:
    """Spot's discount is in the billable seconds, so the on-demand price holds for it too."""
    resources = description.get("ResourceConfig", {})
    preferences = resources.get("InstancePreferences", [])
    if resources.get("TrainingPlanArn") or any(p.get("TrainingPlanArns") for p in preferences):
        return None
    pool = description.get("WarmPoolStatus", {}).get("ResourceRetainedBillableTimeInSeconds", 0)
    seconds = _billed_seconds(description) + pool
    try:
        return _hourly(instances(resources), aws) * seconds / _HOUR if seconds else 0.0
    except JobError:
        return None


def _billed_seconds(description: Mapping[str, Any]) -> float:
    """Until SageMaker tells, the clock stands in."""
    if "BillableTimeInSeconds" in description:
        return float(description["BillableTimeInSeconds"])
    start, end = description.get("TrainingStartTime"), description.get("TrainingEndTime")
    if not start:
        return 0
    return max(0.0, float((end.timestamp() if end else time.time()) - start.timestamp()))


def _hourly(hosts: Iterable[tuple[str, int]], aws: Aws) -> float:
    """`hosts` are instance types with their numbers. A JobError says why there is no price."""
    total = 0.0
    for name, count in hosts:
        if name not in aws.prices:
            try:
                aws.prices[name] = _ask_price(name, aws)
            except JobError as error:
                aws.prices[name] = error
        if isinstance(price := aws.prices[name], JobError):
            raise price
        total += price * count
    return total


def _ask_price(instance_type: str, aws: Aws) -> float:
    region = aws.require_region()
    wanted = {"instanceName": instance_type, "regionCode": region}
    filters = [{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in wanted.items()]
    with explained("ask for prices", "pricing:GetProducts"):
        paginator = aws.client("pricing", _PRICING_REGION).get_paginator("get_products")
        for page in paginator.paginate(ServiceCode="AmazonSageMaker", Filters=filters):
            for product in page.get("PriceList", []):
                if prices := list(_training_prices(json.loads(product), instance_type)):
                    return max(prices)
    raise JobError(f"AWS lists no price for training on {instance_type} in {region}.")


def _training_prices(product: Any, instance_type: str) -> Iterator[float]:
    """The same instance has other prices for hosting, notebooks, spot and warm pools."""
    usage = product.get("product", {}).get("attributes", {}).get("usagetype", "")
    if re.fullmatch(rf"(\w+-)?Train:{re.escape(instance_type)}", usage):
        for term in product.get("terms", {}).get("OnDemand", {}).values():
            for dimension in term["priceDimensions"].values():
                if price := float(dimension["pricePerUnit"].get("USD", 0)):
                    yield price
