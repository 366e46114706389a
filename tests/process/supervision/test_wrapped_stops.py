"""A stop reaches the process that trains, however it is wrapped, and nothing starts after it."""

import pytest

from support.processes import wait_until

PATIENT = {"trainshed_failure_grace": 600, "trainshed_stop_grace": 600}
TRAINER = """
import multiprocessing, os, signal, sys, time
def train(rank=int(os.environ.get("RANK", 0))):
    loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    loader.start()
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    open(f"ready-{rank}", "w")
    while not heard:
        time.sleep(0.01)
    time.sleep(0.4 + rank)
    print(("x" * 99 + "\\n") * 2000)  # More than a pipe holds.
    open(f"saved-{rank}", "w").write(f"{len(heard)} signal, loader alive: {loader.is_alive()}")
    print(f"rank {rank} has saved", flush=True)
    os._exit(143)
if __name__ == "__main__":
    train()
"""
SAVED = "1 signal, loader alive: True"
PYTHON = "import os, signal, subprocess, sys\nRUN = [sys.executable, 'main.py']\n"
WRAPPERS = {
    "a shell": "#!/bin/bash\npython main.py",
    "sh": "python main.py",
    "a loop": "#!/bin/bash\nfor fold in 1 2; do python main.py; touch went-on; done",
    "a pipe": "#!/bin/bash\npython main.py 2>&1 | tee log | cat",
    "exec tee": "#!/bin/bash\nexec > >(tee log) 2>&1\npython main.py",
    "a feed": "#!/bin/bash\nyes | python main.py",
    "a subshell": "#!/bin/bash\n(python main.py & wait)",
    "timeout": "#!/bin/bash\ntimeout 600 python main.py",
    "setsid": "#!/bin/bash\nsetsid --wait env -i $(which python) main.py",
    "a trap that forwards": "#!/bin/bash\ntrap 'kill $!; wait; exit' TERM\npython main.py & wait",
    "subprocess.run": PYTHON + "subprocess.run(RUN)",
    "os.system": PYTHON + "os.system('python main.py; touch went-on')",
    "a relay": PYTHON
    + "for line in subprocess.Popen(RUN, stdout=subprocess.PIPE).stdout: print(line.decode())",
    "a launcher that exits": PYTHON
    + "signal.signal(15, lambda *_: sys.exit(1))\nsubprocess.run(RUN)",
    "a launcher that polls": PYTHON + "import time\nsignal.signal(15, lambda *_: os._exit(1))\n"
    "child = subprocess.Popen(RUN)\nwhile child.poll() is None: time.sleep(0.1)",
    "multiprocessing": PYTHON + "import main, multiprocessing\n"
    "signal.signal(15, lambda *_: os._exit(1))\n"
    "if __name__ == '__main__':\n"
    " child = multiprocessing.get_context('spawn').Process(target=main.train)\n"
    " child.start(); child.join()",
}


def stop(hosts, tree, ranks=1):
    host = hosts.start(tree)
    for rank in range(ranks):
        ready = tree.code / f"ready-{rank}"
        wait_until(lambda r=ready: r.exists() or host.process.poll() is not None, "a trainer")
    host.process.terminate()
    assert host.wait() == 143
    return host


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_trainer_hears_once_and_its_wrapper_goes_no_further(hosts, tree, wrapper):
    text = WRAPPERS[wrapper]
    tree.write(PATIENT, script=TRAINER)
    if text.startswith(PYTHON):
        tree.start_with("launch.py", f"{text}\nif __name__ == '__main__': open('went-on', 'w')")
    else:
        tree.start_with("run.sh", f"{text}\ntouch went-on\n")
    host = stop(hosts, tree)
    assert (tree.code / "saved-0").read_text() == SAVED
    assert "rank 0 has saved" in host.log
    assert not (tree.code / "went-on").exists()
    assert tree.job_record["warnings"] == []


@pytest.mark.parametrize(
    "script",
    [
        "trap 'cp saved-0 copy; exit' TERM\npython main.py",
        "set -e\ntrap 'cp saved-0 copy' TERM\npython main.py",
        "trap 'cp saved-0 copy; exit' TERM\npython main.py & wait",
        "trap 'cp saved-0 copy' EXIT\npython main.py",
    ],
)
def test_a_shells_trap_runs_after_the_trainer_has_saved(hosts, tree, script):
    tree.write(PATIENT, script=TRAINER).start_with("run.sh", f"#!/bin/bash\n{script}\n")
    stop(hosts, tree)
    assert (tree.code / "copy").read_text() == SAVED


def test_a_trap_may_tell_a_background_trainer_in_its_own_way(hosts, tree):
    tree.write(PATIENT, script=TRAINER.replace("SIGTERM", "SIGUSR1"))
    tree.start_with("run.sh", "#!/bin/bash\ntrap 'kill -USR1 $!; wait' TERM\npython main.py & wait")
    stop(hosts, tree)
    assert (tree.code / "saved-0").read_text() == SAVED


def test_torchrun_neither_hurries_its_workers_nor_takes_their_store_away(hosts, tree):
    """Rank 0 exits first, for which torchrun would end rank 1 and start both again."""
    joining = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"
    using_store = "    dist.distributed_c10d._get_default_store().set('k', 'v')\n    print((\"x"
    tree.write(PATIENT, script=joining + TRAINER.replace('    print(("x', using_store))
    torchrun = "torchrun --standalone --nproc_per_node 2 --max_restarts 3 main.py"
    stop(hosts, tree.start_with("run.sh", f"#!/bin/bash\n{torchrun}\ntouch went-on"), ranks=2)
    assert [(tree.code / f"saved-{rank}").read_text() for rank in range(2)] == [SAVED] * 2
    assert not (tree.code / "went-on").exists()
    assert tree.job_record["warnings"] == []


def test_a_trainer_that_waits_for_an_upload_is_no_launcher(hosts, tree):
    script = """
        import signal, subprocess
        signal.signal(signal.SIGTERM, lambda *_: open("go", "w"))
        upload = "touch ready-0; until [ -e go ]; do sleep 0.05; done"
        open("status", "w").write(str(subprocess.run(upload, shell=True).returncode))
    """
    stop(hosts, tree.write(PATIENT, script=script))
    assert (tree.code / "status").read_text() == "0"


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_save_that_fails_during_a_stop_is_told(hosts, tree, is_wrapped):
    script = """
        import signal, time
        def save(*_):
            open("/dev/full", "wb", 0).write(b"weights")
        signal.signal(signal.SIGTERM, save)
        open("ready-0", "w")
        time.sleep(600)
    """
    tree.write(PATIENT, script=script)
    stop(hosts, tree.start_with("run.sh", "python main.py; true") if is_wrapped else tree)
    assert tree.job_record["warnings"] == [
        "Rank 0 may not have saved. During the stop, main.py failed in save (main.py:4): "
        "OSError: [Errno 28] No space left on device"
    ]


def test_a_held_wrapper_does_not_outlive_the_grace(hosts, tree):
    script = TRAINER.replace("0.4 + rank", "600")
    tree.write({"trainshed_stop_grace": 0.5}, script=script)
    stop(hosts, tree.start_with("run.sh", "python main.py; touch went-on"))
    assert not (tree.code / "went-on").exists()
    assert tree.job_record["warnings"] == [
        "Its time is up. Killing rank 0, which may not have saved."
    ]


def test_a_script_that_has_failed_has_the_whole_grace_for_its_own_saving(hosts, tree):
    script = """
        import threading, time
        threading.Thread(target=lambda: (time.sleep(3), open("saved", "w"))).start()
        raise ValueError("bad batch")
    """
    assert hosts.run(tree.write(PATIENT, script=script)) == [1]
    assert (tree.code / "saved").exists()


AGREES = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: None)  # It would vote at the end of its step.
open(f"{os.environ['PYTHON_PROBE_PREFIX']}.{os.getpid()}.agrees", "w")
"""


@pytest.mark.parametrize("agrees", [True, False])
def test_exiting_with_143_is_a_stop_only_for_a_trainer_that_agrees_on_stops(hosts, agrees):
    trees = hosts.trees(2, PATIENT, script="import time; time.sleep(600)")
    (trees[1].code / "main.py").write_text(AGREES * agrees + "raise SystemExit(143)")
    assert hosts.run(*trees) == [143, 143]
    outcomes = [tree.job_record["verdict"]["outcome"] for tree in trees]
    assert outcomes == ["stopped" if agrees else "failed"] * 2


def test_a_trainer_that_agrees_on_stops_does_not_wait_for_a_peer_that_has_failed(hosts):
    trees = hosts.trees(2, PATIENT, script=AGREES + "open('ready', 'w'); time.sleep(600)")
    trees[0].start_with("run.sh", "#!/bin/bash\npython main.py\ntouch went-on")
    ready = str(trees[0].code / "ready")
    fails = f"import os, time\nwhile not os.path.exists({ready!r}): time.sleep(0.01)\nexit(3)"
    (trees[1].code / "main.py").write_text(fails)
    assert hosts.run(*trees) == [3, 3]
    assert trees[0].job_record["failures"] == []
    assert not (trees[0].code / "went-on").exists()
