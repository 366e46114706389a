"""What a script leaves running is waited for while it works, and only then."""

import pytest

from support.processes import is_alive, wait_until

WRITER = """
import sys, time
with open("../model/weights", "w") as file:
    for part in range(8):
        print(part, end="", file=file, flush=True)
        time.sleep(0.4)
"""
SPIN = "import time\nwhile time.process_time() < {}: pass\n"


def in_background(tree, line="python main.py &"):
    return tree.start_with("run.sh", f"#!/bin/bash\n{line}\n")


@pytest.mark.parametrize(
    "line", ["python main.py &", "(sleep 0.5; python main.py) &", "setsid python main.py &"]
)
def test_a_forgotten_wait_still_gives_the_whole_model(hosts, tree, line):
    assert hosts.run(in_background(tree.write(script=WRITER), line)) == [0]
    assert (tree.model / "weights").read_text() == "01234567"
    assert "run.sh has exited. Waiting for what it left" in hosts.last[0].log
    assert tree.job_record["warnings"] == []


def test_background_work_that_fails_fails_the_job(hosts, tree):
    assert hosts.run(in_background(tree.write(script=WRITER + "raise KeyError('label')"))) == [1]
    assert tree.headline == "KeyError: 'label' [algo-1, rank 0]"


def test_background_work_has_a_deadline(hosts, tree):
    tree.write({"trainshed_background_timeout": 1}, script=SPIN.format(600))
    assert hosts.run(in_background(tree)) == [255]
    assert tree.headline.startswith("run.sh exited, but left `python main.py` running")


def test_a_stop_reaches_background_work(hosts, tree):
    handler = "import signal\nsignal.signal(15, lambda *_: (open('saved', 'w'), exit()))\n"
    tree.write(script=f"{handler}print('listening')\n{SPIN.format(600)}")
    host = hosts.start(in_background(tree))
    host.wait_for("listening")
    host.wait_for("Waiting for what it left")
    host.process.terminate()
    assert host.wait() == 143
    assert (tree.code / "saved").exists()


def test_monitors_and_servers_are_not_waited_for(hosts, tree):
    tree.write(script="import time\nwhile True: print('GPU 0: 99%'); time.sleep(0.2)")
    lines = """
        python main.py &
        while true; do head -c 9000000 /dev/zero | cksum; sleep 0.6; done &
        tail -f run.sh &
        touch ../model/weights
    """
    assert hosts.run(in_background(tree, lines)) == [0]
    loop, monitor = tree.job_record["warnings"]
    assert loop.startswith("run.sh left `/bin/bash ./run.sh` running. It seems idle")
    assert monitor.startswith("run.sh left `python main.py` running. It seems idle")


def test_a_server_lives_until_the_other_hosts_have_finished(hosts):
    trees = hosts.trees(
        2, script="import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
    )
    in_background(trees[1], "tail -f /dev/null & echo $! >pid; echo served")
    started = [hosts.start(tree) for tree in trees]
    started[1].wait_for("served")
    server = (trees[1].code / "pid").read_text().strip()
    wait_until(lambda: "Started rank 0" in started[0].log, "the first host's worker")
    assert is_alive(server)
    (trees[0].code / "go").touch()
    assert [host.wait() for host in started] == [0, 0]
    assert not is_alive(server)


@pytest.mark.parametrize("exit_code", [0, 3])
def test_the_last_lines_come_through_a_slow_tee(hosts, tree, exit_code):
    lines = f"exec > >(sleep 0.3; tee log) 2>&1\nseq 1000\necho last=0.93\nexit {exit_code}"
    assert hosts.run(in_background(tree.write(), lines)) == [exit_code]
    assert (tree.code / "log").read_text().endswith("1000\nlast=0.93\n")
    assert "\nlast=0.93\n" in hosts.last[0].log
