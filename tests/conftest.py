import os
import signal
import tempfile
import textwrap

import hypothesis
import pytest
from make_corpus import write_corpus

pytest.register_assert_rewrite("support")

from support.aws import OFFLINE, Moto  # noqa: E402
from support.containers import IMAGE, Network, why_unavailable  # noqa: E402
from support.processes import BIN, Hosts, Logged  # noqa: E402
from support.trees import Tree  # noqa: E402

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(OFFLINE)
# The tests' runs stay out of the developer's own history. The folder goes when Python ends.
STATE = tempfile.TemporaryDirectory(prefix="trainshed-state-")
os.environ["XDG_STATE_HOME"] = STATE.name
# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background jobs ignore Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("repeatable")


def pytest_collection_modifyitems(items):
    needy = [item for item in items if item.get_closest_marker("container")]
    reason = why_unavailable() if needy else None
    if reason is None:
        return
    if os.environ.get("TEST_REQUIRE_ALL"):
        raise pytest.UsageError(f"The container tests cannot run: {reason}.")
    for item in needy:
        item.add_marker(pytest.mark.skip(reason))


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "ml")


@pytest.fixture
def hosts(tmp_path):
    hosts = Hosts(tmp_path)
    yield hosts
    hosts.end()


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    network.remove()


@pytest.fixture
def run(tmp_path):
    """Starts `trainshed run` on a script, with the output in tmp_path/run."""
    started = []
    (tmp_path / "my data").mkdir()
    (tmp_path / "my data" / "input").write_text("hello")
    (tmp_path / "code").mkdir()
    (tmp_path / "job.yaml").write_text(
        f"script: main.py\nsource: code\nimage: '{IMAGE}'\n"
        "channels: {training: my data}\nsettings: {silence_timeout: 8}"
    )

    def start(script, *options, **environment):
        (tmp_path / "code" / "main.py").write_text(textwrap.dedent(script))
        command = [BIN / "trainshed", "run", "job.yaml", "--output", "run", *options]
        log = tmp_path / f"{len(started)}.log"
        started.append(Logged(command, log, cwd=tmp_path, env=os.environ | environment))
        return started[-1]

    yield start
    for command in started:
        command.end()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder, train_pairs=400, held_out_pairs=41)
    return folder


@pytest.fixture(scope="module")
def moto():
    server = Moto()
    yield server
    server.stop()
