import pytest

from support.client import account, command, own_surroundings, stubs, write  # noqa: F401
from support.experiments import JOB, SCRIPT
from support.sagemaker import Platform


@pytest.fixture
def project(write, tmp_path):  # noqa: F811
    write({"job.yaml": JOB, "main.py": SCRIPT, "data/words": "hello"})
    return tmp_path


@pytest.fixture
def platform(account, moto, monkeypatch):  # noqa: F811
    return Platform(moto, monkeypatch)
