"""Real jobs are sampled: their account of time, their findings, and their GPUs' health."""

import json
import os
import sys

import pytest

from support.hardware import A100, write_nvidia_smi, write_nvml

SLOW_RANK = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    def decode_images():
        time.sleep(0.3 if dist.get_rank() == 1 else 0.03)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    while True:
        decode_images()
        model(torch.ones(4)).sum().backward()
"""
HURRIED_TRAIN = """
import trainshed.supervise.monitor.observer as observer, trainshed.train as train
observer.INTERVAL, observer._MINUTE = 0.25, 3
raise SystemExit(train.main())
"""
# It goes on once `train` has read its state, however slow the machine is.
WITH_AN_XID = """
    import os, pathlib, sys, time
    state = pathlib.Path(os.environ["PYTHON_PROBE_PREFIX"]).with_name("gpus.json")
    if not os.path.exists("tried"):
        open("tried", "w")
        pathlib.Path(os.environ["XID_FILE"]).write_text(sys.argv[2].replace("-", " "))
        while not state.exists() or '"errors": []' in state.read_text():
            time.sleep(0.05)
        time.sleep(float(sys.argv[4]))
        raise RuntimeError("CUDA error: unspecified launch failure")
"""


@pytest.fixture
def two_gpus(tmp_path):
    folder = write_nvidia_smi(tmp_path / "driver", [A100] * 2).parent
    return {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(write_nvml(folder)),
        "XID_FILE": str(folder / "xid"),
    }


def test_a_slow_rank_on_another_host_is_named_once_and_every_record_has_it(hosts):
    trees = hosts.trees(2, {"sagemaker_torch_distributed_enabled": "true"}, script=SLOW_RANK)
    first, second = map(hosts.start, trees)
    first.wait_for("Finding: Rank 1 on 127.0.0.2 takes")
    first.process.terminate()
    assert (first.wait(), second.wait()) == (143, 143)
    assert (first.log + second.log).count("Finding: ") == 1
    for tree in trees:
        (finding,) = tree.job_record["findings"]
        assert [finding[key] for key in ("kind", "ranks", "function")] == [
            "slow_rank",
            [1],
            "decode_images",
        ]
        assert "as long as the others in decode_images (main.py:5)" in finding["text"]
    waits, works = (tree.job_record["account"]["parts"] for tree in trees)
    assert waits["ranks"] > 2 * waits["computing"] and works["computing"] > 5 * works["ranks"]
    profile = trees[1].job_record["profile"]
    assert max(profile, key=profile.get) == "computing;<module> (main.py);decode_images (main.py)"


def test_a_script_under_launchers_is_counted_once_by_what_it_does(hosts, tree):
    script = """
        import ctypes, json, subprocess, sys, time
        def get_batch(): time.sleep(0.2)
        def train_step(): ctypes.PyDLL(None).usleep(400_000)  # It keeps the GIL.
        def save_weights(): time.sleep(1.5)
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
        time.sleep(1)
        spent = {"computing": 0, "data": 0, "saving": 0}
        steps = [("computing", train_step), ("data", get_batch)] * 8
        for part, work in [*steps, ("saving", save_weights)]:
            began = time.time()
            work()
            spent[part] += time.time() - began
        helper.kill()
        json.dump(spent, open("spent", "w"))
    """
    launcher = "import subprocess, sys; subprocess.run([sys.executable, 'main.py'])"
    assert hosts.run(tree.write(script=script).start_with("launch.py", launcher)) == [0]
    account, spent = tree.job_record["account"], json.loads((tree.code / "spent").read_text())
    assert {part: account["parts"][part] for part in spent} == pytest.approx(spent, abs=0.8)
    assert account["parts"]["starting"] > 0.9
    assert sum(account["parts"].values()) == pytest.approx(account["seconds"])
    assert (tree.job_record["findings"], account["is_exact"]) == ([], False)
    assert "% computing, " in hosts.last[0].log.splitlines()[-2]


def test_what_is_not_python_is_unknown(hosts, tree):
    assert hosts.run(tree.write().start_with("run.sh", "sleep 1")) == [0]
    parts = tree.job_record["account"]["parts"]
    assert parts["unknown"] >= 1 and parts["computing"] == 0


def test_a_restart_repeats_only_what_followed_any_hosts_last_save(hosts):
    script = """
        import os, sys, time
        if os.path.exists("tried"):
            sys.exit()
        open("tried", "w")
        time.sleep(3)
        if os.environ["SM_CURRENT_HOST"].endswith("1"):
            time.sleep(600)
        open(os.environ["SM_MODEL_DIR"] + "/weights", "w")
        time.sleep(1)
        sys.exit(1)
    """
    trees = hosts.trees(2, {"trainshed_max_restarts": 1}, script=script)
    assert hosts.run(*trees) == [0, 0]
    for parts in (tree.job_record["account"]["parts"] for tree in trees):
        assert parts["repeated"] > 0.7 and parts["computing"] + parts["unknown"] > 2.5


@pytest.mark.parametrize(
    ("xid", "lasts", "headline"),
    [
        ("0-79-0", 600, "GPU 0 on algo-1 reported Xid 79 (it has fallen off the bus). It needs"),
        ("1-154-2", 0, "GPU 1 on algo-1 reported Xid 154. It needs a reset or a reboot"),
    ],
    ids=["in use", "not in use"],
)
def test_a_gpu_that_needs_a_reboot_is_the_reason_and_bars_a_restart(
    hosts, tree, two_gpus, xid, lasts, headline
):
    tree.write({"trainshed_max_restarts": 2, "a": xid, "b": lasts}, script=WITH_AN_XID)
    assert hosts.run(tree, **two_gpus) == [255 if lasts else 1]
    assert tree.headline.startswith(headline)
    assert ("unspecified launch failure" in tree.reason) == (not lasts)
    assert tree.job_record["restarts"] == 0


def test_a_programs_own_xid_is_a_warning_and_the_gpus_use_is_recorded(hosts, tree, two_gpus):
    tree.write({"trainshed_max_restarts": 1, "a": "0-31-0", "b": 9}, script=WITH_AN_XID)
    assert hosts.run(tree, **two_gpus) == [0]
    record = tree.job_record
    assert "GPU 0 on algo-1 reported Xid 31 (a page fault)." in record["warnings"]
    last = {name: column[-1] for name, column in record["usage"].items() if "gpu" in name}
    assert last == {"gpu_percent": 40, "gpu_memory_gib": 3, "gpu_watts": 250, "gpu_mhz": 1400}


def test_one_process_on_two_gpus_is_found_while_the_job_runs(hosts, tree, two_gpus):
    hurried = tree.root.with_name("hurried")
    hurried.write_text(f"#!/bin/sh\nexec {sys.executable} -c '{HURRIED_TRAIN}'")
    hurried.chmod(0o755)
    script = """
        import time
        def train_step(): time.sleep(0.05)
        while True: train_step()
    """
    host = hosts.start(tree.write(script=script), python=hurried, **two_gpus)
    host.wait_for("Finding: Only 1 of the 2 GPUs on algo-1 has been used: GPU 1 never ran")
    host.process.terminate()
    assert host.wait() == 143
    assert [each["kind"] for each in tree.job_record["findings"]] == ["unused_gpus"]
