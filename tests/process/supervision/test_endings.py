"""Everyone ends, and a stop saves the work. The benchmarks time this; here only a hang fails."""

import os
import signal

import pytest

from support.containers import docker
from support.processes import is_alive, wait_until

SLEEP = "import time\nprint('waiting')\ntime.sleep(600)"
PATIENT = {"trainshed_failure_grace": 600, "trainshed_stop_grace": 600}
"""So that no test passes merely because a grace ran out."""
MPI = {"sagemaker_mpi_enabled": "true", "trainshed_processes_per_host": 2}
TORCH = {"sagemaker_torch_distributed_enabled": "true", "trainshed_processes_per_host": 2}
JOIN = """
import os, signal, sys, time
rank = int(os.environ["RANK"])
if "OMPI_COMM_WORLD_RANK" in os.environ:
    from mpi4py import MPI
    barrier = MPI.COMM_WORLD.Barrier
else:
    from torch.distributed import barrier, init_process_group
    init_process_group("gloo")
barrier()
"""
engines = pytest.mark.parametrize("engine", [TORCH, MPI], ids=["torch", "mpi"])


def start_all(hosts, trees):
    started = [hosts.start(tree) for tree in trees]
    for host in started:
        host.wait_for("waiting")
    return started


@pytest.mark.parametrize(
    "block",
    ["import atexit; atexit.register(time.sleep, 600)", "threading.Timer(600, print).start()"],
    ids=["exit hook", "thread"],
)
@pytest.mark.parametrize(
    ("ending", "exit_code"), [("raise KeyError(1)", 1), ("raise SystemExit(5)", 5)]
)
def test_a_rank_that_fails_but_cannot_exit_still_ends_the_job(hosts, block, ending, exit_code):
    trees = hosts.trees(2, {"trainshed_failure_grace": 0.5}, script=SLEEP)
    (trees[1].code / "main.py").write_text(f"import threading, time\n{block}\n{ending}")
    assert hosts.run(*trees) == [exit_code] * 2


def test_after_a_failure_python_under_a_shell_still_has_its_grace(hosts):
    trees = hosts.trees(2, PATIENT | {"sagemaker_program": "run.sh"})
    scripts = [
        "import signal, time\n"
        "signal.signal(15, lambda *_: (time.sleep(0.5), open('saved', 'w'), exit()))\n" + SLEEP,
        "import os, time\nprint('waiting')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\nexit(3)",
    ]
    for tree, script in zip(trees, scripts, strict=True):
        tree.code.mkdir()
        (tree.code / "main.py").write_text(script)
        (tree.code / "run.sh").write_text("python main.py || exit\nsleep 600")
    started = start_all(hosts, trees)
    (trees[1].code / "go").touch()
    assert [host.wait() for host in started] == [3, 3]
    assert (trees[0].code / "saved").exists()


@pytest.mark.parametrize(
    "line", ["python main.py", "python main.py 2>&1 | tee log", "(python main.py & wait)"]
)
def test_a_stop_reaches_python_under_a_shell_and_spares_its_data_loader(hosts, tree, line):
    script = """
        import multiprocessing, signal, time
        loader = multiprocessing.Process(target=time.sleep, args=(600,), daemon=True)
        loader.start()
        def save(*_):
            time.sleep(0.3)
            print("saved; loader alive:", loader.is_alive())
            exit()
        signal.signal(signal.SIGTERM, save)
        print("waiting")
        time.sleep(600)
    """
    tree.write(script=script).write(PATIENT | {"sagemaker_program": "run.sh"})
    (tree.code / "run.sh").write_text(f"#!/bin/bash\n{line}\necho the end\n")
    (host,) = start_all(hosts, [tree])
    host.process.terminate()
    assert host.wait() == 143
    assert host.log.count("saved; loader alive: True") == 1


def test_a_stop_during_an_install_ends_it(hosts, tree):
    tree.write(PATIENT, script="")
    (tree.code / "setup.py").write_text("import time; open('building', 'w'); time.sleep(600)")
    host = hosts.start(tree, PIP_NO_BUILD_ISOLATION="0", PIP_NO_INDEX="1")
    wait_until((tree.code / "building").exists, "the build to begin")
    host.process.terminate()
    assert host.wait() == 143


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_host_is_named(hosts, frozen):
    trees = hosts.trees(3, {"trainshed_silence_timeout": 5}, script=SLEEP)
    started = start_all(hosts, trees)
    victim = started.pop(frozen).process
    victim.send_signal(signal.SIGSTOP)
    try:
        assert [host.wait() for host in started] == [255, 255]
    finally:
        victim.kill()
    assert f"Host 127.0.0.{frozen + 1} was lost: it has been silent for 5 s" in trees[2].headline


def test_busy_cores_raise_no_false_alarm(hosts):
    script = "import time\nend = time.time() + 7\nwhile time.time() < end: pass"
    sent = {"trainshed_silence_timeout": 5, "trainshed_processes_per_host": 2 * os.cpu_count()}
    assert hosts.run(*hosts.trees(2, sent, script=script)) == [0, 0]


@pytest.mark.parametrize("ending", ["by itself", "killed"])
def test_no_process_outlives_train_not_even_one_that_left_its_group(hosts, tree, ending):
    script = """
        import os, subprocess, time
        stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("pids", "w").write(f"{os.getpid()} {stray.pid}")
        print("waiting")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    (host,) = start_all(hosts, [tree.write(script=script)])
    (tree.code / "go").touch() if ending == "by itself" else host.process.kill()
    assert host.wait() == (0 if ending == "by itself" else -9)
    pids = (tree.code / "pids").read_text().split()
    wait_until(lambda: not any(map(is_alive, pids)), "the processes to end")


@pytest.mark.container
@engines
@pytest.mark.parametrize(
    ("fault", "exit_code", "cause"),
    [
        ("raise ValueError('bad row')", 1, "ValueError: bad row"),
        ("os.kill(os.getpid(), 9)", 137, "SIGKILL"),
    ],
)
def test_one_ranks_failure_is_the_cause_in_every_container(
    network, engine, fault, exit_code, cause
):
    script = f"{JOIN}if rank == 3: {fault}\nwhile True: barrier()"
    trees = network.trees(2, engine | PATIENT, script=script)
    assert network.run(*trees, root=True) == [exit_code] * 2
    assert trees[0].reason == trees[1].reason
    assert cause in trees[0].headline
    assert trees[0].headline.endswith("[algo-2, rank 3]")


@pytest.mark.container
@engines
def test_ranks_save_at_their_own_pace_while_one_dies_at_once(network, engine):
    script = JOIN + (
        "def save(*_):\n"
        "    time.sleep(2 * rank); print(f'rank {rank} saved'); os._exit(0)\n"
        "if rank: signal.signal(signal.SIGTERM, save)\n"
        "barrier(); print('waiting'); time.sleep(600)"
    )
    containers = network.start_all(network.trees(2, engine | PATIENT, script=script), root=True)
    for container in containers:
        wait_until(lambda c=container: c.log.count("waiting") == 2, "the ranks to start")
    docker("kill", "--signal", "TERM", containers[1].name)
    assert [container.wait() for container in containers] == [143, 143]
    log = containers[0].log + containers[1].log
    assert [log.count(f"rank {rank} saved") for rank in range(4)] == [0, 1, 1, 1]


@pytest.mark.container
@pytest.mark.parametrize(
    ("engine", "victim", "how"),
    [
        (TORCH, 0, "kill"),
        (MPI, 0, "kill"),
        (MPI, 1, "kill"),
        (MPI, 1, "pause"),
        (TORCH, 1, "cut off"),
    ],
)
def test_a_container_that_is_lost_in_a_collective_is_named(network, engine, victim, how):
    script = f"{JOIN}print('waiting')\nwhile True: barrier(); time.sleep(0.01)"
    trees = network.trees(2, engine | PATIENT | {"trainshed_silence_timeout": 5}, script=script)
    containers = network.start_all(trees, root=True)
    for container in containers:
        container.wait_for("waiting")
    command = ["network", "disconnect", network.name] if how == "cut off" else [how]
    docker(*command, containers[victim].name)
    assert containers[1 - victim].wait() == 255
    assert trees[1 - victim].headline.startswith(f"Host algo-{victim + 1} was lost")
