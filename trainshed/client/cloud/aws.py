"""AWS's clients, and their errors as one line with a remedy."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import boto3
from botocore import exceptions as boto
from botocore.config import Config

from ...contract.errors import JobError
from ..handle import Unavailable

_CONFIG = Config(retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=20)
_SIGN_IN = (
    "Run `aws configure` or `aws sso login`, or set AWS_PROFILE, "
    "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
)
_NO_CREDENTIALS = (
    *(boto.NoCredentialsError, boto.PartialCredentialsError, boto.CredentialRetrievalError),
    *(boto.ProfileNotFound, boto.SSOError, boto.TokenRetrievalError),
)
_BAD_CREDENTIALS = {
    *("ExpiredToken", "ExpiredTokenException", "InvalidAccessKeyId", "InvalidClientTokenId"),
    *("InvalidSignatureException", "SignatureDoesNotMatch", "UnrecognizedClientException"),
    *("InvalidToken", "AuthFailure"),
}
_DENIED = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "403"}
_THROTTLED = {"ThrottlingException", "Throttling", "TooManyRequestsException", "SlowDown"}
_MISSING = {
    *("404", "NoSuchBucket", "NoSuchKey", "NoSuchEntity", "ResourceNotFound"),
    *("ResourceNotFoundException", "RepositoryNotFoundException", "InvalidInstanceType"),
    "InvalidGroup.NotFound",
}


class Denied(Unavailable):
    """The caller lacks a permission, which the job's role may still have."""


class Missing(JobError):
    """AWS has no such thing."""


class BadParameter(JobError):
    """From CloudWatch Logs, for one, when a page's token has expired."""


class Busy(JobError):
    """AWS asks for fewer calls, or has a fault of its own."""


class OverQuota(JobError):
    """The account may not have so many instances at once."""


class Unreachable(JobError):
    """No answer came, so the call may or may not have had its effect."""


class Aws:
    def __init__(self, region: str | None = None) -> None:
        with explained("read the AWS settings"):
            region = region or os.environ.get("AWS_REGION") or None
            self._session = boto3.Session(region_name=region)
            self.region: str | None = self._session.region_name
        self._clients: dict[tuple[str, str | None], Any] = {}
        self.prices: dict[str, float | JobError] = {}
        """By instance type, so that a list of jobs asks once for each, even in vain."""

    def client(self, service: str, other_region: str | None = None) -> Any:
        key = (service, other_region or self.region)
        if key not in self._clients:
            with explained(f"connect to {service}"):
                try:
                    self._clients[key] = self._session.client(*key, config=_CONFIG)
                except ValueError as error:  # An endpoint or a region that is malformed.
                    raise JobError(f"The AWS settings are wrong: {error}") from None
        return self._clients[key]

    def require_region(self) -> str:
        if not self.region:
            raise _explain(boto.NoRegionError(), "")
        return self.region


@contextlib.contextmanager
def explained(action: str, permission: str = "") -> Iterator[None]:
    """`action` follows "to", and `permission` is what IAM calls it."""
    try:
        yield
    except boto.ClientError as error:
        raise _explain_refusal(error, action, permission) from None
    except boto.BotoCoreError as error:
        raise _explain(error, action) from None


def _explain(error: Exception, action: str) -> JobError:
    cause = _one_line(str(error))
    if isinstance(error, _NO_CREDENTIALS):
        return JobError(f"There are no AWS credentials to use: {cause}. {_SIGN_IN}")
    if isinstance(error, boto.NoRegionError):
        return JobError("No AWS region is set. Add --region, or set AWS_DEFAULT_REGION.")
    if isinstance(error, boto.ConnectionError | boto.HTTPClientError):
        remedy = "Check the network, the region and any proxy."
        return Unreachable(f"AWS could not be reached to {action}: {cause}. {remedy}")
    return JobError(f"It was not possible to {action}: {cause}.")


def _explain_refusal(error: Any, action: str, permission: str) -> JobError:
    details = error.response.get("Error", {})
    code, message = details.get("Code", ""), _one_line(details.get("Message") or "no reason given")
    http_status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code in _BAD_CREDENTIALS:
        return JobError(f"AWS does not accept your credentials: {message}. {_SIGN_IN}")
    if code in _DENIED:
        named = re.search(r"perform: ([\w-]+:\w+)", message)
        remedy = f"Ask for the IAM permission {named[1] if named else permission}"
        return Denied(f"You may not {action}: {message}. {remedy}, or set another AWS_PROFILE.")
    if code == "ResourceLimitExceeded":
        remedy = "Raise it under Service Quotas in the AWS console, or use fewer or other instances"
        return OverQuota(f"A quota is exceeded: {message}. {remedy}.")
    if code in _THROTTLED or http_status >= 500:
        return Busy(f"AWS is too busy to {action}: {message}. Try again later.")
    if code == "InvalidParameterException":
        return BadParameter(f"AWS refused to {action}: {message}.")
    is_missing = code in _MISSING or re.search("not found|could not find", message, re.IGNORECASE)
    return (Missing if is_missing else JobError)(f"AWS refused to {action}: {message} ({code}).")


def _one_line(text: str) -> str:
    return " ".join(text.split()).rstrip(".")
