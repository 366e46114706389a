import json
import secrets
import subprocess
from types import SimpleNamespace

import pytest

from support.aws import ScriptedAws
from support.client import own_surroundings, stubs, write  # noqa: F401
from support.processes import BIN, PATIENCE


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


@pytest.fixture
def scripted(monkeypatch):
    server = ScriptedAws()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    yield server
    server.stop()
