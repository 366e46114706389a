"""S3, reached as sagemaker-training reaches it."""

import os
from typing import Any


def s3_client() -> Any:
    import boto3

    region = os.environ.get("AWS_REGION") or os.environ.get("SAGEMAKER_REGION") or None
    return boto3.client("s3", region_name=region, endpoint_url=os.environ.get("S3_ENDPOINT_URL"))


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key
