"""Fixtures and samples for the client's tests, in unit/ and in process/."""

import datetime
import json
import os
import secrets
import subprocess
import textwrap
from types import SimpleNamespace

import pytest
from botocore.stub import Stubber

from trainshed.client.cloud.aws import Aws
from trainshed.client.cloud.job import SageMakerJob

from .processes import BIN, PATIENCE

THEN = datetime.datetime(2026, 1, 2, tzinfo=datetime.timezone.utc)
SECRET = "hf_abcdefgh"


def described(state, *phases, when=THEN, **more):
    changes = [{"Status": each, "StartTime": when, "StatusMessage": "so"} for each in phases]
    return {
        "TrainingJobName": "job",
        "TrainingJobArn": "arn:aws:sagemaker:us-east-1:123456789012:training-job/job",
        "ModelArtifacts": {"S3ModelArtifacts": "s3://abc/job/output/model.tar.gz"},
        "TrainingJobStatus": state,
        "SecondaryStatus": phases[-1],
        "SecondaryStatusTransitions": changes,
        "AlgorithmSpecification": {"TrainingInputMode": "File"},
        "ResourceConfig": {"InstanceCount": 2, "VolumeSizeInGB": 30},
        "StoppingCondition": {},
        "CreationTime": when,
        "Environment": {"HF_TOKEN": SECRET},
        **more,
    }


def price_list(instance_type, **prices):
    """GetProducts's answer, with a product for each use, such as Train or Host."""
    products = [
        {
            "product": {"attributes": {"usagetype": f"USE1-{use}:{instance_type}"}},
            "terms": {
                "OnDemand": {"A": {"priceDimensions": {"B": {"pricePerUnit": {"USD": str(price)}}}}}
            },
        }
        for use, price in prices.items()
    ]
    return {"PriceList": list(map(json.dumps, products))}


@pytest.fixture(autouse=True)
def own_surroundings(monkeypatch, tmp_path):
    """No profile, default or run folder of the developer's takes part."""
    for name in [name for name in os.environ if name.startswith("SAGEMAKER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SAGEMAKER_ROLE", "arn:aws:iam::123456789012:role/Trainer")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setattr(SageMakerJob, "poll_seconds", 0.001)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text).removeprefix("\n"))

    return write


@pytest.fixture
def stubs():
    """`stubs.aws` answers only what `stubs(service)` was told to, and must be asked all of it."""
    aws, stubbers = Aws(), {}

    def stubber(service):
        if service not in stubbers:
            stubbers[service] = Stubber(aws.client(service))
            stubbers[service].activate()
        return stubbers[service]

    stubber.aws = aws
    yield stubber
    for each in stubbers.values():
        each.assert_no_pending_responses()


@pytest.fixture
def command():
    def run(*arguments):
        words = [BIN / "trainshed", *map(str, arguments)]
        result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
        print(result.stdout, result.stderr)  # pytest shows it if the test fails.
        return result

    return run


@pytest.fixture
def account(moto, monkeypatch):
    """moto as AWS, with a bucket and an image. ECR's addresses are only ever names here."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.url)
    repository, ecr = f"test-{secrets.token_hex(4)}", moto.client("ecr")
    ecr.create_repository(repositoryName=repository)
    manifest = {"mediaType": "application/vnd.oci.image.manifest.v1+json", "layers": []}
    ecr.put_image(repositoryName=repository, imageTag="v1", imageManifest=json.dumps(manifest))
    monkeypatch.setenv("SAGEMAKER_IMAGE_NAME", f"{repository}:v1")
    return SimpleNamespace(bucket=moto.bucket(), repository=repository)
