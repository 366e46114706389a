"""From an empty folder to the best model, with the installed wheel and no file edited."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.client import account, own_surroundings  # noqa: F401
from support.processes import PATIENCE
from support.sagemaker import Platform
from support.trees import PROJECT
from trainshed.client.local.processes import layer_environment


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A Python that has the wheel, and finds only the dependencies in ours."""
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "__pycache__", "trainshed-runs", "tests", "*.egg-info")
    shutil.copytree(PROJECT, folder / "checkout", symlinks=True, ignore=left_out)
    python, offline = layer_environment(folder / "venv"), ["--quiet", "--no-deps", "--no-index"]
    build = [sys.executable, "-m", "pip", "wheel", *offline, "--no-build-isolation", "./checkout"]
    subprocess.run(build, cwd=folder, check=True)
    shutil.rmtree(folder / "checkout")
    install = [python, "-m", "pip", "install", *offline, "--ignore-installed"]
    subprocess.run([*install, *folder.glob("*.whl")], cwd=folder, check=True)
    where = [python, "-c", "import trainshed; print(trainshed.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(folder))
    return Path(python).with_name("trainshed")


@pytest.fixture
def trainshed(installed):
    def trainshed(line):
        words = [installed, *line.split()]
        result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout) if "--json" in words else result.stdout

    return trainshed


def test_the_day_on_this_machine(trainshed):
    trainshed("init")
    trainshed("run job.yaml --engine processes")
    (row,) = trainshed("list --local --json")
    assert (row["state"], row["metric"]) == ("Completed", "val_accuracy")
    assert row["value"] > 0.85
    sweep = trainshed("sweep job.yaml --vary lr=1e-5,1e-2 --engine processes --json")
    best, worst = sweep["trials"]
    assert (best["values"], best["value"]) == ({"lr": "1e-2"}, row["value"])
    assert worst["value"] < 0.5
    compared = trainshed("compare --json")
    assert compared["differences"] == {"lr": ["1e-2", "1e-5"]}
    assert Path(compared["page"]).read_text().count("<svg") == 3
    assert "Resuming after epoch 10." in trainshed(f"resume {best['name']} --set epochs=12")
    weights = torch.load(Path(trainshed("download").strip(), "model.pt"))
    saved = torch.load(Path(trainshed("download --what checkpoints").strip(), "last.pt"))
    assert saved["epoch"] == 12
    assert torch.equal(weights["0.weight"], saved["network"]["0.weight"])


def test_the_day_on_sagemaker(trainshed, account, moto, monkeypatch):  # noqa: F811
    platform = Platform(moto, monkeypatch)

    def train(job):
        sent = platform.jobs[job].hyper_parameters
        model = {"model.pt": f"{sent['lr']} for {sent['epochs']}".encode()}
        platform.end(job, model=model, val_accuracy=0.9 if sent["lr"] == "1e-2" else 0.2)

    platform.on_create = train
    trainshed("init")
    trainshed("submit job.yaml")
    (row,) = trainshed("list --json")
    assert (row["state"], row["hardware"], row["value"]) == ("Completed", "1 x ml.m5.large", 0.9)
    best, _ = trainshed("sweep job.yaml --vary lr=1e-5,1e-2 --submit --json")["trials"]
    assert trainshed("compare --json")["differences"] == {"lr": ["1e-2", "1e-5"]}
    resumed = trainshed(f"resume {best['name']} --set epochs=12 --json")
    earlier, later = platform.jobs[best["name"]], platform.jobs[resumed["name"]]
    assert later is not earlier and later.checkpoint_config == earlier.checkpoint_config
    assert Path(trainshed("download").strip(), "model.pt").read_text() == "1e-2 for 12"
