"""The real SageMaker SDKs train and serve with the image, in their local modes."""

import json
import os
import tarfile
import textwrap
from pathlib import Path

import pytest

from support.aws import OFFLINE
from support.containers import IMAGE, docker
from support.packages import archive
from support.processes import Logged
from support.trees import PROJECT
from trainshed.contract.machine import free_port

pytestmark = pytest.mark.container

NO_TELEMETRY = {
    "SchemaVersion": "1.0",
    "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}},
}
SCRIPT = """
    import json, os, sys, time, torch, torch.distributed as dist
    hosts = json.loads(os.environ["SM_HOSTS"])
    rank = hosts.index(os.environ["SM_CURRENT_HOST"])
    dist.init_process_group("gloo", "env://" if "RANK" in os.environ else "tcp://127.0.0.1:7777",
                            rank=rank, world_size=len(hosts))
    goal = float(open(os.environ["SM_CHANNEL_TRAINING"] + "/goal").read()) * (rank + 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    for _ in range(30):
        optimizer.zero_grad()
        ((model(torch.ones(1)) - goal) ** 2).sum().backward()
        optimizer.step()
    if rank == 0 and os.getppid() == 1:
        time.sleep(1)  # Local mode ends every host when one exits, so the others must wait.
    if rank == 0:
        weight = model.module.weight.item()
        result = {"weight": weight, "arguments": sys.argv[1:], "parent": os.getppid()}
        json.dump(result, open(os.environ["SM_MODEL_DIR"] + "/model.json", "w"))
    if os.getppid() != 1:
        dist.barrier()
    dist.destroy_process_group()
"""
HANDLER = """
    import json, torch
    def model_fn(model_dir):
        model = torch.nn.Linear(2, 1, bias=False)
        model.weight.data = torch.tensor(json.load(open(model_dir + "/weights.json")))
        return model
"""


@pytest.fixture
def folder(tmp_path):
    for name in ("code", "data", "root", "result"):
        (tmp_path / name).mkdir()
    (tmp_path / "code" / "main.py").write_text(textwrap.dedent(SCRIPT))
    (tmp_path / "data" / "goal").write_text("2")
    (tmp_path / "sdk.yaml").write_text(json.dumps(NO_TELEMETRY))
    yield tmp_path
    # The SDKs leave their containers and network behind.
    listing = '{{.ID}}\t{{.Networks}}\t{{.Label "com.docker.compose.project.working_dir"}}'
    for line in docker("ps", "--all", "--format", listing).stdout.splitlines():
        container, network, place = line.split("\t")
        if Path(place).is_relative_to(tmp_path):
            docker("rm", "--force", container)
            docker("network", "rm", network, check=False)


def run_client(sdk, client, folder, *arguments):
    python = PROJECT / ".build" / f"sdk-{sdk}" / "bin" / "python"
    if not python.exists():
        pytest.fail(f"{python} is missing: `make test` installs it.")
    environment = os.environ | {"SAGEMAKER_USER_CONFIG_OVERRIDE": str(folder / "sdk.yaml")}
    command = [python, Path(__file__).with_name("sdk_clients") / client, *arguments]
    running = Logged(command, folder / "log", env=environment, cwd=folder)
    try:
        assert running.wait() == 0
    finally:
        running.end()


def train(sdk, folder, hosts, route, image=IMAGE):
    inside = OFFLINE | {"RES_OPTIONS": "timeout:1 attempts:1"}
    run_client(sdk, f"{sdk}.py", folder, image, folder, str(hosts), route, json.dumps(inside))
    (packed,) = (folder / "result").rglob("model.tar.gz")
    with tarfile.open(packed) as model:
        result = json.load(model.extractfile("model.json"))
    assert result["weight"] == pytest.approx(1 + hosts)  # The mean of the hosts' goals.
    return result


@pytest.mark.parametrize(
    ("sdk", "hosts", "route"),
    [("v2", 1, "none"), ("v2", 2, "torch"), ("v2", 2, "mpi"), ("v3", 1, "none"), ("v3", 2, "mpi")],
)
def test_an_sdk_trains_through_train(folder, sdk, hosts, route):
    result = train(sdk, folder, hosts, route)
    assert result["arguments"] == ["--version", "1.10", "--word", "two words"]
    assert result["parent"] == 1  # Only PID 1 hears of a stop.


@pytest.mark.parametrize(("hosts", "route"), [(1, "driver"), (2, "driver-torch")])
def test_sdk_v3s_own_drivers_find_what_they_need(folder, hosts, route):
    assert "two words" in train("v3", folder, hosts, route)["arguments"]


def test_sdk_v2_deploys_predicts_and_transforms(folder, moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.url)
    (folder / "code" / "main.py").write_text(textwrap.dedent(HANDLER))
    archive(folder / "model.tar.gz", ("weights.json", b"[[1.0, 10.0]]"))
    (folder / "data" / "goal").rename(folder / "data" / "rows.csv").write_text("1,2\n5,6\n")
    run_client("v2", "v2_serving.py", folder, IMAGE, folder, str(free_port()), moto.bucket())
    assert json.loads((folder / "result" / "answer.json").read_text()) == [[21], [43]]
    (answers,) = (folder / "result").rglob("rows.csv.out")
    assert answers.read_text() == "21.0\n65.0\n"
