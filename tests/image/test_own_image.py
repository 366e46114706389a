"""The manual's three-line Dockerfile turns a plain Python image into a training image."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.containers import docker
from support.trees import PROJECT

pytestmark = pytest.mark.container

BASE = "trainshed-test:python"
PLAIN_PYTHON = """
FROM debian:bookworm-slim
RUN apt-get update -qq \\
    && apt-get install -y -qq --no-install-recommends ca-certificates git python3-venv
RUN python3 -m venv /python
ENV PATH=/python/bin:$PATH
"""


def build(name, folder, dockerfile):
    (folder / "Dockerfile").write_text(dockerfile)
    network = os.environ.get("BUILD_NETWORK") or "default"
    command = ["docker", "build", "--quiet", "--network", network, "--tag", name, folder]
    subprocess.run(command, check=True, timeout=1200, env=os.environ | {"DOCKER_BUILDKIT": "1"})


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """A git repository of the working tree, and a wheel built from it."""
    folder = tmp_path_factory.mktemp("context")
    build(BASE, folder, PLAIN_PYTHON)
    source = folder / "source"
    for name in ("trainshed", "entrypoints"):
        shutil.copytree(PROJECT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "Source"]):
        subprocess.run(["git", "-C", source, *arguments], check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--wheel-dir", folder, source], check=True)
    return folder


@pytest.mark.parametrize("package", ["/context/*.whl", "git+file:///context/source"])
def test_the_three_line_dockerfile_trains(context, network, package):
    page = (PROJECT / "docs" / "image.md").read_text()
    start, install, command = re.search(r"```dockerfile\n(.*?)```", page, re.S)[1].splitlines()
    assert start.startswith("FROM python")
    install = re.sub(r"git\+\S+", package, install).replace("RUN", "RUN --mount=target=/context")
    name = f"trainshed-test:{network.name}"
    build(name, context, f"FROM {BASE}\n{install}\n{command}\n")
    try:
        sent = {"sagemaker_pytorch_ddp_enabled": "true"}
        script = "import smdistributed, os; print('rank', os.environ['RANK'])"
        trees = network.trees(2, sent, script=script)
        assert network.run(*trees, image=name, command=()) == [0, 0]
        assert "rank 1" in network.last[1].log

        trees = network.trees(2, {"sagemaker_mpi_enabled": "true"}, script="")
        assert network.run(*trees, image=name) == [255, 255]
        assert "MPI needs mpirun, which this image lacks" in trees[0].headline
    finally:
        docker("rmi", "--force", name)
