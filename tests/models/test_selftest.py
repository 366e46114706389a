"""The selftest model, on gloo."""

import json
import os
import re
import signal
import time

import pytest

from trainshed_models.selftest.findings import Measured, slow_hosts

SELFTEST = {"trainshed_model": "selftest", "megabytes": 1}


def test_it_measures_every_rank_and_link(hosts):
    trees = hosts.trees(
        2, SELFTEST | {"seconds": 1, "trainshed_processes_per_host": 2, "slow_ratio": 0}
    )
    assert hosts.run(*trees) == [0, 0]
    results, details = trees[0].results, json.loads((trees[0].model / "selftest.json").read_text())
    assert (results["world_size"], results["slow_hosts"]) == (4, 0)
    assert (
        min(results[name] for name in ("gflops", "allreduce_gb_per_second", "link_gb_per_second"))
        > 0
    )
    assert [len(rank["links_gb_per_second"]) for rank in details["ranks"]] == [1, 0, 1, 0]


def test_a_host_that_is_held_back_is_named_in_every_failure_reason(hosts):
    trees = hosts.trees(3, SELFTEST | {"seconds": 15, "fail_if_slow": "true", "slow_ratio": 0.4})
    started = [hosts.start(tree) for tree in trees]
    started[0].wait_for("Measuring for")
    rank = int(re.search(r"rank 1 as process (\d+)", started[1].log)[1])
    for _ in range(11):
        os.kill(rank, signal.SIGSTOP)
        time.sleep(0.5)
        os.kill(rank, signal.SIGCONT)
        time.sleep(0.01)
    assert [host.wait() for host in started] == [255] * 3
    assert all("127.0.0.2 is slow: the " in tree.headline for tree in trees)


@pytest.mark.parametrize("count", [3, 4, 5])
def test_a_slow_network_is_blamed_on_its_host_and_not_on_the_neighbours(count):
    def link(*ends):
        return 1.0 if 2 in (end % count for end in ends) else 10.0

    ranks = [
        Measured(n, f"algo-{n}", "GPU", 0, 9.0, [link(n - 1, n), link(n, n + 1)])
        for n in range(count)
    ]
    assert slow_hosts(ranks, 0.7) == {
        "algo-2": "the network of rank 2 has 10% of the others' speed"
    }


def test_without_its_framework_a_built_in_model_asks_for_the_image(hosts, tree, tmp_path):
    (tmp_path / "torch.py").write_text("import a_library_that_is_absent")
    assert hosts.run(tree.write(SELFTEST), PYTHONPATH=str(tmp_path)) == [255]
    assert "needs the packages of trainshed's image" in tree.reason
