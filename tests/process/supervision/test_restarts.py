"""With max_restarts, all ranks start again on the same hosts."""

import json

import pytest

from support.containers import docker

RESTARTS = {"trainshed_max_restarts": 2, "trainshed_processes_per_host": 2}
FAILS_AT_FIRST = """
import os, time
rank = int(os.environ["RANK"])
with open(f"runs-{{rank}}", "a+") as file:
    file.write(os.environ["MASTER_PORT"] + " ")
    file.seek(0)
    run = len(file.read().split())
if "OMPI_COMM_WORLD_RANK" in os.environ:
    from mpi4py import MPI
    barrier, leave = MPI.COMM_WORLD.Barrier, MPI.Finalize
else:
    from torch.distributed import barrier, destroy_process_group as leave, init_process_group
    init_process_group("gloo")
    assert os.environ["TORCHELASTIC_RESTART_COUNT"] == str(run - 1)
barrier()
if rank == 3 and run == 1:
    open("../output/failure", "w").write("The first try's own words")
    {fault}
barrier()
leave()
"""


def assert_recovered(trees):
    assert all(tree.success.exists() and not tree.failure.exists() for tree in trees)
    ports = {(trees[rank // 2].code / f"runs-{rank}").read_text() for rank in range(4)}
    assert len(ports) == 1
    assert len(set(ports.pop().split())) == 2
    assert json.loads(trees[1].record(trees[1].root.name).read_text())["restarts"] == 1


@pytest.mark.parametrize(
    "fault", ["os.kill(os.getpid(), 9)", "time.sleep(600)"], ids=["crash", "hang"]
)
def test_a_job_that_recovers_leaves_no_failure_file(hosts, fault):
    sent = RESTARTS | {"trainshed_hang_timeout": 3}
    trees = hosts.trees(2, sent, script=FAILS_AT_FIRST.format(fault=fault))
    assert hosts.run(*trees) == [0, 0]
    assert_recovered(trees)


@pytest.mark.container
def test_an_mpi_job_recovers(network):
    script = FAILS_AT_FIRST.format(fault="raise OSError('a passing fault')")
    trees = network.trees(2, RESTARTS | {"sagemaker_mpi_enabled": "true"}, script=script)
    assert network.run(*trees, root=True) == [0, 0]
    assert_recovered(trees)


@pytest.mark.parametrize(
    ("fault", "runs", "exit_code"),
    [
        ("raise OSError(f'run {runs}')", 3, 1),
        ("import absent_module", 1, 1),
        ("import argparse; argparse.ArgumentParser().parse_args(['--typo'])", 1, 2),
    ],
)
def test_restarts_run_out_and_bad_configuration_gets_none(hosts, tree, fault, runs, exit_code):
    script = f"open('runs', 'a').write('x'); runs = len(open('runs').read())\n{fault}"
    assert hosts.run(tree.write({"trainshed_max_restarts": 2}, script=script)) == [exit_code]
    assert (tree.code / "runs").read_text() == "x" * runs
    assert ("run 3" in tree.headline) == (runs == 3)


@pytest.mark.container
def test_a_restart_while_a_host_awaits_a_name_starts_its_worker_once(network):
    script = """
        import os, time
        open("starts", "a").write("x")
        if os.environ["SM_CURRENT_HOST"] == "algo-1" and open("starts").read() == "x":
            raise OSError("a passing fault")
        while not os.path.exists("go"):
            time.sleep(0.01)
        time.sleep(3)  # For the first attempt's look-up to end.
    """
    trees = network.trees(3, {"trainshed_max_restarts": 1}, script=script)
    # Only the leader needs algo-3's address for the link, and is told it by hand.
    late = network.start(trees[2], options=["--add-host", "algo-3:127.0.0.1"], root=True)
    waiting = network.start(trees[1], "algo-2", root=True)
    leader = network.start(trees[0], "algo-1", root=True)
    leader.wait_for("Finding the others")
    late.wait_for("Finding the others")
    address = docker("exec", late.name, "hostname", "-i").stdout.split()[0]
    teach = ["sh", "-c", f"echo {address} algo-3 >>/etc/hosts"]
    docker("exec", leader.name, *teach)
    waiting.wait_for("Restarting every rank")
    waiting.wait_for("Started rank 1")
    docker("exec", waiting.name, *teach)
    for tree in trees:
        (tree.code / "go").touch()
    assert [host.wait() for host in (leader, waiting, late)] == [0, 0, 0]
    assert [(tree.code / "starts").read_text() for tree in trees[:2]] == ["xx", "x"]


def test_a_built_ins_refusal_is_not_retried(hosts, tree):
    tree.write({"arch": "fconv", "trainshed_max_restarts": 2}, channels={"training": None})
    assert hosts.run(tree) == [255]
    assert "Restarting" not in hosts.last[0].log


def test_a_stop_ends_a_job_that_keeps_restarting(hosts):
    trees = hosts.trees(2, {"trainshed_max_restarts": 1000}, script="exit(1)")
    started = [hosts.start(tree) for tree in trees]
    started[1].wait_for("(3 of 1000)")
    started[1].process.terminate()
    assert [host.wait() for host in started] in ([143, 143], [1, 1])
    assert "(1000 of 1000)" not in started[0].log
