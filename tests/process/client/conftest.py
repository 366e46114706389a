import pytest

from support.aws import ScriptedAws
from support.client import account, command, own_surroundings, stubs, write  # noqa: F401


@pytest.fixture
def scripted(monkeypatch):
    server = ScriptedAws()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    yield server
    server.stop()
