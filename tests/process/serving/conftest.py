import pytest

from support.serving import Served


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(handler=None, **variables):
        started.append(Served(tmp_path, handler, **variables))
        return started[-1]

    yield start
    for server in started:
        server.end()
        print(server.log[-10_000:])
