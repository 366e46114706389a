"""Finds an account's training jobs."""

from collections.abc import Iterator
from typing import Any

from .aws import Aws
from .job import Caller, SageMakerJob

_PAGE_SIZE = 100


def newest_jobs(
    aws: Aws, name_part: str = "", state: str = "", since: float = 0
) -> Iterator[SageMakerJob]:
    """It asks only for the pages that are needed. `since` is a Unix time."""
    call = Caller(aws)
    asked: dict[str, Any] = {"SortBy": "CreationTime", "SortOrder": "Descending"}
    asked |= {"NameContains": name_part} if name_part else {}
    asked |= {"StatusEquals": state} if state else {}
    while True:
        page = call("sagemaker", "list_training_jobs", MaxResults=_PAGE_SIZE, **asked)
        summaries = sorted(page["TrainingJobSummaries"], key=lambda each: each["CreationTime"])
        for summary in reversed(summaries):
            if summary["CreationTime"].timestamp() < since:
                return
            yield SageMakerJob(summary["TrainingJobName"], aws)
        # AWS filters a page after it has cut it, so an empty one is not the end.
        if not page.get("NextToken"):
            return
        asked["NextToken"] = page["NextToken"]
