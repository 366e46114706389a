"""Real data and captured requests, which are kept beside the checkout and not in it."""

import os

import pytest

from .trees import PROJECT

SHARED = PROJECT.parent / "shared"


def missing(reason):
    """Skips the test on a developer's machine. In CI, a skip would hide that it never runs."""
    if os.environ.get("TEST_REQUIRE_ALL"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def sample(name):
    path = SHARED / name
    if not path.exists():
        missing(f"The sample {path} is absent.")
    return path


def captured_request(name):
    return sample(f"reference/requests/{name}.create-training-job.json")
