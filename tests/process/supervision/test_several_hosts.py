"""Real `train` processes that find each other over loopback."""

import socket

import pytest

from support.processes import wait_until

SLEEP = "import time\nprint('waiting')\ntime.sleep(600)"
TORCH = {"sagemaker_torch_distributed_enabled": "true"}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_hosts_arrive_in_any_order_and_start_together(hosts, order):
    trees = hosts.trees(3, script="open('started', 'w')")
    started = []
    for index in order:
        assert not any((tree.code / "started").exists() for tree in trees)
        started.append(hosts.start(trees[index]))
        started[-1].wait_for("Finding the others")
    assert [host.wait() for host in started] == [0, 0, 0]
    assert all(tree.success.exists() and (tree.code / "started").exists() for tree in trees)


def test_ranks_on_two_hosts_can_all_reduce(hosts):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        print(f"sum={total}")
        dist.destroy_process_group()
    """
    assert hosts.run(*hosts.trees(2, {"trainshed_processes_per_host": 2}, script=script)) == [0, 0]
    assert [host.log.count("sum=6") for host in hosts.last] == [2, 2]


@pytest.mark.parametrize("slow", [0, 1])
def test_a_host_that_is_done_waits_for_the_verdict(hosts, slow):
    trees = hosts.trees(2, script="print('done')")
    (trees[slow].code / "main.py").write_text(
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nexit(7)"
    )
    started = [hosts.start(tree) for tree in trees]
    started[1 - slow].wait_for("done")
    (trees[slow].code / "go").touch()
    assert [host.wait() for host in started] == [7, 7]
    assert trees[0].reason == trees[1].reason
    assert f"127.0.0.{slow + 1}, rank {slow}" in trees[0].headline


def test_the_cause_wins_over_the_broken_connection_that_it_causes(hosts):
    script = """
        import atexit, os, signal, time, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            dist.barrier()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.destroy_process_group()
        atexit.register(time.sleep, 3)
        raise ValueError("the real cause")
    """
    trees = hosts.trees(2, TORCH, script=script)
    assert hosts.run(*trees) == [1, 1]
    assert "Failure: " in hosts.last[0].log
    assert [tree.headline for tree in trees] == [
        "ValueError: the real cause [127.0.0.2, rank 1]"
    ] * 2


@pytest.mark.parametrize("faulty", [0, 1])
def test_one_hosts_bad_config_fails_every_host(hosts, faulty):
    trees = hosts.trees(2, script=SLEEP)
    trees[faulty].hyperparameters.write_text("{")
    early = hosts.start(trees[faulty])
    early.wait_for("Failure")
    assert [hosts.start(trees[1 - faulty]).wait(), early.wait()] == [255, 255]
    assert trees[0].reason == trees[1].reason
    assert "hyperparameters.json is not valid JSON" in trees[0].headline


@pytest.mark.parametrize("told", [0, 1])
def test_a_stop_on_one_host_reaches_every_worker_once(hosts, told):
    script = """
        import signal, time
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
        print("waiting")
        while not heard:
            time.sleep(0.01)
        time.sleep(0.5)
        print(f"heard {len(heard)}")
    """
    trees = hosts.trees(2, script=script)
    started = [hosts.start(tree) for tree in trees]
    for host in started:
        host.wait_for("waiting")
    started[told].process.terminate()
    assert [host.wait() for host in started] == [143, 143]
    assert all("heard 1" in host.log for host in started)
    assert not any(tree.success.exists() or tree.failure.exists() for tree in trees)


@pytest.mark.parametrize("alone", [0, 1])
def test_a_stop_ends_the_wait_for_other_hosts(hosts, alone):
    host = hosts.start(hosts.trees(2, script="")[alone])
    host.wait_for("Finding the others")
    host.process.terminate()
    assert host.wait() == 143


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_host_is_named_by_the_others(hosts, killed):
    until_orphaned = "import os, time\nprint('waiting')\nparent = os.getppid()\n"
    until_orphaned += "while os.getppid() == parent: time.sleep(0.05)"
    trees = hosts.trees(3, script=until_orphaned)
    started = [hosts.start(tree) for tree in trees]
    for host in started:
        host.wait_for("waiting")
    started.pop(killed).process.kill()
    del trees[killed]
    assert [host.wait() for host in started] == [255, 255]
    assert all(f"Host 127.0.0.{killed + 1} was lost" in tree.headline for tree in trees)


@pytest.mark.parametrize(
    ("present", "cause"),
    [(0, "Host 127.0.0.2 did not join"), (1, "Host 127.0.0.1 could not be reached")],
)
def test_a_host_that_never_arrives_is_named(hosts, present, cause):
    tree = hosts.trees(2, {"trainshed_start_timeout": 0.5}, script="")[present]
    assert hosts.run(tree) == [255]
    assert cause in tree.headline
    assert "security group" in tree.reason


def test_hosts_that_would_run_unequal_processes_fail_before_they_hang(hosts):
    trees = hosts.trees(2, script=SLEEP)
    started = [hosts.start(trees[0], TRAINSHED_PROCESSES_PER_HOST="2"), hosts.start(trees[1])]
    assert [host.wait() for host in started] == [255, 255]
    assert "2 on 127.0.0.1, 1 on 127.0.0.2" in trees[1].reason


def test_a_link_port_in_use_is_the_reason(hosts):
    tree = hosts.trees(2, script="")[0]
    with socket.create_server(("127.0.0.1", hosts.port)):
        assert hosts.run(tree) == [255]
    assert f"port {hosts.port} cannot be opened" in tree.headline


def test_other_callers_do_not_disturb_the_job(hosts):
    trees = hosts.trees(2, script="")
    leader = hosts.start(trees[0])
    address = ("127.0.0.1", hosts.port)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    def answer_to(line):
        with socket.create_connection(address) as caller:
            caller.sendall(line)
            return caller.makefile().readline()

    wait_until(is_listening, "the link to open")
    assert answer_to(b"GET / HTTP/1.0\r\n") == ""
    assert "not a follower" in answer_to(b'{"kind": "hello", "protocol": 1, "host": "other"}\n')
    assert "protocol" in answer_to(b'{"kind": "stop"}\n')
    assert [hosts.start(trees[1]).wait(), leader.wait()] == [0, 0]
