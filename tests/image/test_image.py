"""The image, as SageMaker starts it."""

import json
import re
import shutil
import subprocess

import pytest

from support.containers import IMAGE, docker
from support.translation import COMPARABLE, TINY, assert_identical_runs, assert_same_training
from support.trees import PROJECT, Tree

pytestmark = pytest.mark.container

TWO = ["algo-1", "algo-2"]
TRAINING = {"training": None}


def two_trees(folder, hyperparameters=None, **job):
    return [Tree(folder / host).write(hyperparameters, host, TWO, **job) for host in TWO]


def test_opt_ml_learns_offline_with_no_command_and_leaves_git_clean(network, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(PROJECT / "opt_ml" / "input", checkout / "opt_ml" / "input")
    shutil.copy(PROJECT / ".gitignore", checkout)
    subprocess.run(["git", "init", "--quiet", checkout], check=True)
    status = ["git", "-C", checkout, "status", "--porcelain", "--untracked-files"]
    before = subprocess.check_output(status)
    tree = Tree(checkout / "opt_ml")
    assert network.start(tree, command=()).wait() == 0
    assert tree.results["bleu"] > 90
    assert tree.success.exists()
    assert subprocess.check_output(status) == before


def test_one_process_two_processes_and_two_containers_train_alike(network, corpus, tmp_path):
    mounts = {"training": corpus}
    one = Tree(tmp_path / "one").write(COMPARABLE | {"update-freq": 2}, channels=TRAINING)
    two = Tree(tmp_path / "two").write(
        COMPARABLE | {"distributed-world-size": 2}, channels=TRAINING
    )
    leader, follower = two_trees(tmp_path, COMPARABLE, channels=TRAINING)
    for tree in (one, two):
        assert network.start(tree, mounts=mounts).wait() == 0
    assert [c.wait() for c in network.start_all([leader, follower], mounts=mounts)] == [0, 0]
    assert [tree.results["world_size"] for tree in (one, two, leader)] == [1, 2, 2]
    assert_same_training(one, two)
    assert_same_training(one, leader)


def test_docker_stop_resumes_to_the_unbroken_result(network, corpus, tmp_path):
    job, mounts = TINY | {"max-update": 300}, {"training": corpus}
    unbroken = two_trees(tmp_path / "unbroken", job, channels=TRAINING)
    assert [c.wait() for c in network.start_all(unbroken, mounts=mounts)] == [0, 0]

    trees = two_trees(tmp_path / "stopped", job, channels=TRAINING)
    containers = network.start_all(trees, mounts=mounts)
    containers[0].wait_for("metrics: step=15 ")
    docker("stop", "-t", "120", *(container.name for container in containers))
    assert [container.wait() for container in containers] == [143, 143]
    assert 15 <= int(re.search(r"Stopping at step (\d+)", containers[0].log)[1]) < 300
    assert not any(tree.success.exists() or tree.failure.exists() for tree in trees)

    containers = network.start_all(trees, mounts=mounts)
    assert [container.wait() for container in containers] == [0, 0]
    assert "Resuming from" in containers[0].log
    assert_identical_runs(trees[0], unbroken[0])


@pytest.mark.parametrize("late", [0, 1])
def test_a_host_whose_name_resolves_late_still_joins(network, tmp_path, late):
    trees = two_trees(tmp_path, script="")
    nameless = network.start(trees[late])
    nameless.wait_for("Finding the others")
    named = network.start(trees[1 - late], TWO[1 - late])
    named.wait_for("algo-2 resolves to nothing" if late else "Finding the others")
    docker("network", "disconnect", network.name, nameless.name)
    docker("network", "connect", "--alias", TWO[late], network.name, nameless.name)
    assert [nameless.wait(), named.wait()] == [0, 0]


@pytest.mark.parametrize(("check", "exit_code"), [("true", 255), ("false", 0)])
def test_the_link_admits_only_the_jobs_own_hosts_unless_told_otherwise(
    network, tmp_path, check, exit_code
):
    settings = {"trainshed_link_check": check, "trainshed_start_timeout": 10}
    trees = two_trees(tmp_path, settings, script="")
    containers = [network.start(trees[0], "algo-1"), network.start(trees[1], "outsider")]
    assert [container.wait() for container in containers] == [exit_code] * 2
    assert ("Refused a connection" in containers[0].log) == (check == "true")


@pytest.mark.parametrize("faulty", [0, 1])
def test_a_current_host_that_is_not_in_hosts_fails_every_host(network, tmp_path, faulty):
    trees = two_trees(tmp_path, script="")
    trees[faulty].resource_config.write_text(json.dumps({"current_host": "algo-9", "hosts": TWO}))
    assert [container.wait() for container in network.start_all(trees)] == [255, 255]
    assert trees[0].reason == trees[1].reason
    assert "resourceconfig.json: current_host 'algo-9' is not in hosts" in trees[0].headline


def test_train_is_pid_1_and_reaps_orphans(network, tree):
    script = """
        import os, subprocess, time
        assert os.getppid() == 1
        orphan = int(subprocess.check_output("sleep 0.2 >/dev/null & echo $!", shell=True))
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.05)
    """
    assert network.start(tree.write(script=script)).wait() == 0


def test_a_jobs_python_path_cannot_break_the_dispatcher(network, tree):
    tree.write(script="import sys; assert '/opt/ml/extra' in sys.path")
    (tree.root / "extra").mkdir()
    (tree.root / "extra" / "json.py").write_text("raise SystemExit(9)")
    assert network.start(tree, options=["--env", "PYTHONPATH=/opt/ml/extra"]).wait() == 0


def test_the_image_holds_exactly_the_locked_versions_and_the_expected_tools():
    def run(*command):
        return docker("run", "--rm", "--network", "none", IMAGE, *command).stdout.split()

    def normalised(pins):
        pairs = (pin.lower().removesuffix("+cpu").split("==") for pin in pins if "==" in pin)
        return {(re.sub("[_.]", "-", name), version) for name, version in pairs}

    def locked(*names):
        files = (PROJECT / "docker" / "locks" / f"{name}.txt" for name in names)
        return normalised(pin for file in files for pin in file.read_text().split())

    installed = normalised(run("pip", "list", "--format", "freeze", "--exclude", "trainshed"))
    assert installed - locked("torch-extras") == locked("all", "torch-itself", "fairseq", "horovod")
    paths = run("which", "python", "python3", "pip", "gcc", "g++", "git")
    assert [path.startswith("/opt/trainshed/frameworks/") for path in paths] == [True] * 3 + [
        False
    ] * 3


def test_the_image_has_what_published_scripts_import_and_run():
    # The libraries are those that opencv-python's wheel links to and does not bring.
    script = """if True:
        import ctypes, subprocess
        import datasets, evaluate, peft, pytorch_lightning, tensorboard
        from lightning.pytorch.cli import LightningArgumentParser
        from trl import SFTTrainer
        LightningArgumentParser()
        for name in "GL.so.1 glib-2.0.so.0 gthread-2.0.so.0 SM.so.6 Xext.so.6 xcb.so.1".split():
            ctypes.CDLL(f"lib{name}")
        subprocess.run(["aws", "--version"], check=True)
    """
    result = docker("run", "--rm", "--network", "none", IMAGE, "python", "-c", script)
    assert result.stdout.startswith("aws-cli/")
