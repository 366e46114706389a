"""The real `train` on one host, with small scripts as its workers."""

import json
import signal

import pytest

from support.processes import is_alive, wait_until
from trainshed.contract.record import Event

SLEEP = "import time\nprint('waiting')\ntime.sleep(600)"


def test_success_leaves_the_success_file_and_a_record(hosts, tree):
    tree.write(script="print('hello')").output.mkdir()
    tree.failure.write_text("from an earlier run")
    assert hosts.run(tree) == [0]
    assert tree.success.exists()
    assert not tree.failure.exists()
    assert "\nhello\n" in hosts.last[0].log
    record = json.loads(tree.record("algo-1").read_text())
    assert record["format"] == 1
    assert record["verdict"] == {"outcome": "succeeded", "exit_code": 0, "reason": ""}
    assert record["peak_memory_kib"]["largest_worker"] > 0


def test_events_can_be_followed_live_and_are_kept_in_the_record(hosts, tree):
    script = "import os\nopen('pid-' + os.environ['RANK'], 'w').write(str(os.getpid()))\n"
    tree.write({"trainshed_processes_per_host": 2}, script=script + SLEEP).output.mkdir()
    tree.events.write_text("from an earlier run\n")
    host = hosts.start(tree)
    wait_until(lambda: host.log.count("waiting") == 2 and "Started" in host.log, "both ranks")
    started = Event(**json.loads(tree.events.read_text().splitlines()[-1]))
    assert started.kind == "started"
    assert started.pids == [int((tree.code / f"pid-{rank}").read_text()) for rank in (0, 1)]
    host.process.terminate()
    assert host.wait() == 143
    events = [json.loads(line) for line in tree.events.read_text().splitlines()]
    kinds = [event["kind"] for event in events]
    assert kinds[:6] == ["ready", "note", "started", "stopping", "exited", "exited"]
    assert tree.job_record["timeline"] == events


def test_arguments_and_variables_arrive_unchanged(hosts, tree):
    script = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('seen', 'w'))"
    note = 'it\'s $HOME; `id` "x"\nnext'
    sent = {"note": note, "version": "1.10", "b": '"two words"', "trainshed_stop_grace": 1}
    assert hosts.run(tree.write(sent, channels={"training": None}, script=script)) == [0]
    arguments, environment = json.loads((tree.code / "seen").read_text())
    assert arguments == ["-b", "two words", "--note", note, "--version", "1.10"]
    assert environment["SM_HP_NOTE"] == note
    assert environment["SM_CHANNEL_TRAINING"] == str(tree.data / "training")
    assert not [name for name in environment if "TRAINSHED" in name]


@pytest.mark.parametrize(
    ("script", "exit_code", "headline"),
    [
        ("print('x' * 5000)\nraise ValueError('bad row 7')", 1, "ValueError: bad row 7"),
        ("import sys; sys.exit(3)", 3, "main.py exited with 3"),
        ("import os; os.kill(os.getpid(), 9)", 137, "main.py was killed by SIGKILL"),
        ("import argparse; argparse.ArgumentParser().parse_args(['--x'])", 2, "arguments: --x"),
        ("open('../output/failure', 'w').write('My own words'); exit(1)", 1, "My own words"),
        ("raise ValueError('é' * 5000)", 1, "ValueError: ééé"),
    ],
)
def test_a_failure_gives_the_scripts_code_and_cause(hosts, tree, script, exit_code, headline):
    assert hosts.run(tree.write(script=script)) == [exit_code]
    assert headline in tree.headline
    assert tree.headline.endswith("[algo-1, rank 0]")
    assert len(tree.reason) <= 980
    assert not tree.success.exists()


@pytest.mark.parametrize("file", ["hyperparameters", "inputdataconfig", "resourceconfig"])
def test_a_missing_config_file_is_the_reason(hosts, tree, file):
    (tree.write(script="").config / f"{file}.json").unlink()
    assert hosts.run(tree) == [255]
    assert f"{file}.json is missing" in tree.headline


def test_a_missing_script_is_the_reason(hosts, tree):
    assert hosts.run(tree.write({"sagemaker_program": "absent.py"})) == [255]
    assert "there is no" in tree.headline
    assert "absent.py" in tree.headline


def test_one_failing_rank_ends_the_others(hosts, tree):
    script = """
        import os, signal, time
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            open("ready", "w")
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        raise KeyError("label")
    """
    tree.write({"trainshed_processes_per_host": 2, "trainshed_failure_grace": 0.2}, script=script)
    assert hosts.run(tree) == [1]
    assert tree.headline == "KeyError: 'label' [algo-1, rank 1]"
    assert "[rank 1] KeyError" in hosts.last[0].log


def test_a_stop_lets_the_worker_save_and_leaves_neither_file(hosts, tree):
    handler = "import signal\nsignal.signal(15, lambda *_: (open('saved', 'w'), exit(0)))\n"
    host = hosts.start(tree.write(script=handler + SLEEP))
    host.wait_for("waiting")
    host.process.terminate()
    assert host.wait() == 143
    assert (tree.code / "saved").exists()
    assert not tree.success.exists()
    assert not tree.failure.exists()


def test_a_worker_that_ignores_the_stop_is_killed_after_the_grace(hosts, tree):
    deaf = "import signal\nsignal.signal(15, signal.SIG_IGN)\n"
    host = hosts.start(tree.write({"trainshed_stop_grace": 0.2}, script=deaf + SLEEP))
    host.wait_for("waiting")
    host.process.send_signal(signal.SIGINT)
    assert host.wait() == 143
    assert "Killing rank 0" in host.log


def test_a_stray_child_is_ended_and_holds_nothing_open(hosts, tree):
    script = (
        "import subprocess; open('pid', 'w').write(str(subprocess.Popen(['sleep', '600']).pid))"
    )
    assert hosts.run(tree.write(script=script)) == [0]
    wait_until(lambda: not is_alive((tree.code / "pid").read_text()), "the child to end")


def test_the_lines_of_several_ranks_stay_whole(hosts, tree):
    script = """
        import os
        for _ in range(3000):
            for piece in (b"<", os.environ["RANK"].encode() * 200, b">\\n"):
                os.write(1, piece)
        os.write(2, b"\\xff no newline")
    """
    assert hosts.run(tree.write({"trainshed_processes_per_host": 2}, script=script)) == [0]
    lines = hosts.last[0].log.splitlines()
    assert lines.count(f"<{'0' * 200}>") == lines.count(f"[rank 1] <{'1' * 200}>") == 3000
    assert "\ufffd no newline" in lines
