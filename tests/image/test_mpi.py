"""MPI jobs in containers, with the real mpirun and sshd."""

import json
import re
import shutil

import pytest

from support.containers import Network, docker
from support.samples import sample
from support.trees import PROJECT, Tree

pytestmark = pytest.mark.container

MPI = {"sagemaker_mpi_enabled": "true", "sagemaker_mpi_num_of_processes_per_host": 2}
PLACES = """
    import json, os, socket
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SM_CURRENT_HOST", "EXPORTED")
    neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
    mine = [*map(os.environ.get, names), neighbours, socket.gethostname()]
    everyones = world.allgather(mine)
    if world.rank == 0:
        json.dump(everyones, open("places", "w"))
"""


def assert_two_hosts_of_two(tree, exported=None):
    assert json.loads((tree.code / "places").read_text()) == [
        [
            str(rank),
            str(rank % 2),
            "4",
            f"algo-{rank // 2 + 1}",
            exported,
            2,
            f"algo-{rank // 2 + 1}",
        ]
        for rank in range(4)
    ]


@pytest.mark.parametrize("example", ["torch_ddp", "mpi4py_softmax", "horovod_keras"])
def test_an_example_learns_on_two_containers_and_its_ranks_end_equal(network, example):
    mounts = {"training": sample("data/mnist")}
    key = "torch_distributed" if example == "torch_ddp" else "mpi"
    sent = {"sagemaker_program": f"{example}.py", f"sagemaker_{key}_enabled": "true"}
    trees = network.trees(
        2, sent | {"trainshed_processes_per_host": 2}, channels=dict.fromkeys(mounts)
    )
    for tree in trees:
        shutil.copytree(PROJECT / "examples" / "scripts", tree.code)
    assert network.run(*trees, mounts=mounts, root=True) == [0, 0]
    log = "".join(container.log for container in network.last)
    ranks, weights, accuracies = zip(
        *re.findall(r"rank=(\d) weights=(\w+) accuracy=(\S+)", log), strict=True
    )
    assert sorted(ranks) == list("0123")
    assert len(set(weights)) == 1
    assert float(accuracies[0]) > 0.8
    assert any(trees[0].model.iterdir())


def test_ranks_know_their_own_host_although_every_container_is_called_aws(network):
    options = {"sagemaker_mpi_custom_mpi_options": '"-verbose -x EXPORTED=$HOME;x"'}
    trees = network.trees(2, MPI | options, script=PLACES)
    assert network.run(*trees, options=["--hostname", "aws"], root=True) == [0, 0]
    assert_two_hosts_of_two(trees[0], "$HOME;x")


def test_one_host_needs_no_ssh_and_no_root(network, tree):
    script = "from mpi4py import MPI; print('sum', MPI.COMM_WORLD.allreduce(1))"
    tree.write(MPI, script=script).root.chmod(0o777)
    container = network.start(tree, options=["--user", "4321"], root=True)
    assert container.wait() == 0
    assert container.log.count("sum 2") == 2


def test_an_option_that_mpirun_refuses_is_the_reason_on_every_host(network):
    trees = network.trees(
        2, MPI | {"sagemaker_mpi_custom_mpi_options": "--no-such-thing"}, script=""
    )
    assert network.run(*trees, root=True) == [255, 255]
    assert "no-such-thing" in trees[1].headline


@pytest.mark.parametrize(
    ("engine", "configured"), [("mpi", "eth1"), ("mpi", "ethwe"), ("torch_distributed", "eth1")]
)
def test_hosts_with_two_interfaces_and_late_names_start(network, tmp_path, engine, configured):
    torch = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    """
    sent = {f"sagemaker_{engine}_enabled": "true", "trainshed_processes_per_host": 2}
    script = PLACES if engine == "mpi" else torch
    trees = network.trees(2, sent, script=script, network_interface_name=configured)
    (tmp_path / "other").mkdir()
    apart = [Network(tmp_path / "other") for _ in trees]
    try:
        # Each host's eth0 leads nowhere. Its eth1, and so its name, come only after it has started.
        containers = [own.start(tree, root=True) for own, tree in zip(apart, trees, strict=True)]
        for container, tree in zip(containers, trees, strict=True):
            container.wait_for("Finding the others")
            docker("network", "connect", "--alias", tree.root.name, network.name, container.name)
        assert [container.wait() for container in containers] == [0, 0]
    finally:
        for own in apart:
            own.remove()
    if engine == "mpi":
        assert_two_hosts_of_two(trees[0])


def test_a_container_outside_the_job_is_refused_by_the_link_and_by_sshd(network, tmp_path):
    script = """
        import os, time
        print("waiting")
        while not os.path.exists("go"):
            time.sleep(0.05)
    """
    trees = network.trees(2, MPI, script=script)
    leader, follower = network.start_all(trees, root=True)
    follower.wait_for("waiting")

    outsider = Tree(tmp_path / "outsider")
    outsider.write({"trainshed_start_timeout": 2}, "algo-2", ["algo-1", "algo-2"], script="")
    assert network.start(outsider).wait() == 255
    assert "it refused this host: algo-2 resolves to" in outsider.headline
    login = ["ssh", "-p7775", "-oBatchMode=yes", "-oStrictHostKeyChecking=no", "algo-2", "true"]
    assert network.start(outsider, command=login, root=True).wait() == 255
    follower.wait_for("Refused an SSH connection")
    # From the right address, but without the job's key.
    assert (
        "Permission denied (publickey)" in docker("exec", leader.name, *login, check=False).stderr
    )

    for tree in trees:
        (tree.code / "go").touch()
    assert [leader.wait(), follower.wait()] == [0, 0]


def test_mpi4py_sees_every_rank_under_pytorchddp_with_interfaces_excluded(network):
    sent = {
        "sagemaker_pytorch_ddp_enabled": "true",
        "sagemaker_distributed_dataparallel_custom_mpi_options": (
            "--mca btl_tcp_if_exclude lo,docker0 --mca oob_tcp_if_exclude lo,docker0"
        ),
        "trainshed_processes_per_host": 2,
    }
    trees = network.trees(2, sent, script=PLACES)
    assert network.run(*trees, root=True) == [0, 0]
    assert_two_hosts_of_two(trees[0])


def test_a_library_that_uses_mpi4py_without_mpirun_is_told_so(network, tree):
    sent = {"sagemaker_pytorch_ddp_enabled": "true", "trainshed_processes_per_host": 2}
    tree.write(sent, script="__import__('mpi4py.MPI').MPI.COMM_WORLD")
    assert network.start(tree, root=True).wait() == 1
    assert "Use the mpi distribution" in tree.reason
