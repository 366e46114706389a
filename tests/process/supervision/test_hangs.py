"""A job in which nothing moves is diagnosed, and one that is merely silent is left alone."""

import json
import os

import pytest

from trainshed.client.local.processes import layer_environment

QUICK = {"trainshed_hang_timeout": 2}
STUCK = """
import os, sys, threading, time
rank = int(os.environ["RANK"])
if "OMPI_COMM_WORLD_RANK" in os.environ:
    from mpi4py import MPI
    barrier = MPI.COMM_WORLD.Barrier
else:
    import torch.distributed as dist, torch.utils.data
    dist.init_process_group("gloo")
    barrier = dist.barrier
    idle_loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
def warn():
    while True:
        os.write(2, b"[rank0]:[W1225 10:00:00.1 ProcessGroupNCCL.cpp:9] Still waiting\\n")
        time.sleep(0.1)
def load_batch():
    time.sleep(600)
threading.Thread(target=warn, daemon=True).start()
if rank == 2:
    load_batch()
barrier()
"""
SILENT_WORK = {
    "a loop on one line": "for i in range(50): time.sleep(0.1)",
    "a loop in a function": "def work():\n for i in range(50): time.sleep(0.1)\nwork()",
    "a thread": "def work():\n for i in range(50): time.sleep(0.1)\n"
    "t = threading.Thread(target=work); t.start(); t.join()",
    "a child process": "subprocess.run([sys.executable, '-c', "
    "'import time\\nfor i in range(50): time.sleep(0.1)'])",
    "another program": "subprocess.run(['timeout', '5', 'sha1sum', '/dev/zero'])",
    "one native call": "import ctypes; lock, libc = ctypes.c_int(), ctypes.CDLL(None); at = ctypes."
    "byref(lock)\nlibc.pthread_spin_init(at, 0); libc.pthread_spin_lock(at)\n"
    "threading.Timer(5, libc.pthread_spin_unlock, [at]).start(); libc.pthread_spin_lock(at)",
    "file output": "for x in 'x' * 50: open('f', 'a').write(x); time.sleep(0.1)",
    "dots": "for x in 'x' * 50: print(end=x, flush=True); time.sleep(0.1)",
}


def assert_rank_2_is_named(tree, host):
    assert tree.headline.startswith("The job hung")
    assert f"Rank 2 on {host} is in load_batch (main.py:17): time.sleep(600)" in tree.headline
    assert "Ranks 0-1, 3 are in <module> (main.py:21): barrier()" in tree.reason


@pytest.fixture
def ptrace_denied(tmp_path):
    """A dispatcher whose py-spy answers as the real one does where ptrace is denied."""
    python = layer_environment(tmp_path / "python")
    py_spy = tmp_path / "python" / "bin" / "py-spy"
    py_spy.write_text("#!/bin/sh\necho 'Permission Denied' >&2; exit 1")
    py_spy.chmod(0o755)
    return python


@pytest.mark.parametrize("denied", [False, True], ids=["py-spy", "ptrace denied"])
def test_the_odd_rank_and_its_function_are_named(hosts, request, denied):
    python = request.getfixturevalue("ptrace_denied") if denied else None
    trees = hosts.trees(2, QUICK | {"trainshed_processes_per_host": 2}, script=STUCK)
    assert hosts.run(*trees, python=python) == [255, 255]
    assert trees[0].reason == trees[1].reason
    assert_rank_2_is_named(trees[0], "127.0.0.2")
    assert "Rank 2 on 127.0.0.2 never arrived at barrier (gloo collective 1)" in trees[0].reason
    assert "distributed_c10d.py" in json.loads(trees[0].record("127.0.0.1").read_text())["stacks"]


def test_ranks_that_call_different_collectives_are_told_apart(hosts):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(2))
        dist.broadcast(torch.ones(4), 0) if dist.get_rank() else dist.barrier()
    """
    trees = hosts.trees(2, QUICK | {"sagemaker_torch_distributed_enabled": "true"}, script=script)
    assert hosts.run(*trees) == [255, 255]
    disagreement = "collective 2: rank 0 called barrier; rank 1 called broadcast on Float[4]."
    assert f"The ranks disagree on gloo {disagreement}" in trees[1].headline


def test_when_torch_gives_up_first_the_absent_rank_is_still_named(hosts, tree):
    script = """
        import datetime, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=8))
        dist.barrier()
        dist.all_reduce(torch.ones(2), group=group) if dist.get_rank() else time.sleep(600)
    """
    sent = {"trainshed_hang_warning": 10, "trainshed_processes_per_host": 2}
    assert hosts.run(tree.write(sent, script=script)) == [1]
    assert tree.headline.startswith("Rank 0 on algo-1 never arrived at all_reduce")


def test_an_empty_loop_is_no_work(hosts, tree):
    assert hosts.run(tree.write(QUICK, script="done = False\nwhile not done:\n    pass")) == [255]


@pytest.mark.container
def test_a_spinning_mpi_collective_is_a_hang(network):
    sent = QUICK | {"sagemaker_mpi_enabled": "true", "trainshed_processes_per_host": 2}
    trees = network.trees(2, sent, script=STUCK)
    assert network.run(*trees, root=True) == [255, 255]
    assert_rank_2_is_named(trees[1], "algo-2")


@pytest.mark.container
def test_so_is_one_whose_line_does_not_name_it(network):
    sent = QUICK | {"sagemaker_mpi_enabled": "true", "trainshed_processes_per_host": 2}
    script = """
        import time
        from mpi4py import MPI
        meet = MPI.COMM_WORLD.Barrier
        time.sleep(600) if MPI.COMM_WORLD.rank else None
        meet()
    """
    (tree,) = network.trees(1, sent, script=script)
    assert network.run(tree, root=True) == [255]
    assert "Rank 1 on algo-1 is in <module>" in tree.headline


@pytest.mark.container
def test_py_spy_finds_a_python_that_shuts_the_probe_out(network, tree):
    tree.write(script="import time\ndef wait():\n    time.sleep(600)\nwait()")
    tree.write(QUICK | {"sagemaker_program": "run.sh"})
    (tree.code / "run.sh").write_text("python -I main.py; exit")
    assert network.start(tree, root=True, options=["--cap-add", "SYS_PTRACE"]).wait() == 255
    assert "is in wait (main.py:3)" in tree.headline


def test_a_hang_is_warned_of_once_before_it_is_ended(hosts, tree):
    os.mkfifo(tree.write({"trainshed_hang_warning": 1}, script="open('gate').read()").code / "gate")
    host = hosts.start(tree)
    host.wait_for("The job seems to hang")
    (tree.code / "gate").write_text("")
    assert host.wait() == 0
    assert host.log.count("seems to hang") == 1


def test_looking_at_a_busy_rank_does_it_no_harm(hosts, tree, ptrace_denied):
    script = """
        import time
        def descend(depth):
            return depth and [descend(depth - 1) for _ in range(2)]
        end = time.time() + 5
        for turn in range(10**9):
            if descend(8) and time.time() > end:
                break
    """
    sent = {"trainshed_hang_timeout": 1, "trainshed_processes_per_host": 4}
    assert hosts.run(tree.write(sent, script=script), python=ptrace_denied) == [0]


def test_a_watched_script_notices_nothing(hosts, tree, ptrace_denied):
    script = """
        import ctypes, os, threading, weakref
        class Tensor: pass
        def main():
            exec("made = 1")
            locals()["added"] = 2
            tensor = Tensor()
            reference = weakref.ref(tensor)
            libc = ctypes.CDLL(None)
            while not os.path.exists("go"):  # A signal would cut these short, whatever its flags.
                assert libc.usleep(200_000) == 0 == libc.poll(None, 0, 200)
            del tensor
            assert reference() is None
            assert (eval("made"), locals()["added"], threading.active_count()) == (1, 2, 1)
        main()
    """
    host = hosts.start(tree.write({"trainshed_hang_warning": 1}, script=script), ptrace_denied)
    host.wait_for("is in main (main.py:11)")
    (tree.code / "go").touch()
    assert host.wait() == 0


def test_a_native_call_that_keeps_the_gil_is_found_without_ptrace(hosts, tree, ptrace_denied):
    tree.write(
        QUICK, script="import ctypes\ndef wait():\n    ctypes.PyDLL(None).sleep(600)\nwait()"
    )
    assert hosts.run(tree, python=ptrace_denied) == [255]
    assert "is in wait (main.py:3)" in tree.headline


def test_a_hang_is_seen_through_launchers(hosts, tree):
    launcher = "import os; os.system('torchrun --standalone --nproc_per_node 4 main.py')"
    tree.write(QUICK, script=STUCK).start_with("launch.py", launcher)
    assert hosts.run(tree) == [255]
    assert_rank_2_is_named(tree, "algo-1")


@pytest.mark.parametrize(
    ("obstacle", "removal"),
    [
        ("sys.modules['threading'] = type(sys)('half imported')", "del sys.modules['threading']"),
        ("setrlimit(RLIMIT_NOFILE, (0, limit[1]))", "setrlimit(RLIMIT_NOFILE, limit)"),
    ],
    ids=["an import under way", "no descriptor left"],
)
def test_a_probe_that_could_not_answer_once_is_heard_again(
    hosts, tree, ptrace_denied, obstacle, removal
):
    script = f"""
        import sys, time
        from resource import RLIMIT_NOFILE, getrlimit, setrlimit
        limit = getrlimit(RLIMIT_NOFILE)
        {obstacle}
        time.sleep(1.5)
        {removal}
        for i in range(70): time.sleep(0.1)
    """
    sent = {"trainshed_hang_timeout": 4}
    assert hosts.run(tree.write(sent, script=script), python=ptrace_denied) == [0]


def test_silent_work_on_one_rank_is_no_hang(hosts, ptrace_denied):
    """All the kinds run at once, as jobs of their own, each with a second host that only waits."""
    jobs = {}
    for name, work in SILENT_WORK.items():
        own = type(hosts)(hosts.folder / name)
        own.folder.mkdir()
        trees = own.trees(2, QUICK, script="open('gate').read()")
        os.mkfifo(trees[1].code / "gate")
        (trees[0].code / "main.py").write_text(
            f"import subprocess, sys, threading, time\n{work}\n"
            f"open({str(trees[1].code / 'gate')!r}, 'w')"
        )
        jobs[name] = [own.start(tree, python=ptrace_denied) for tree in trees]
    ended = {name: [host.wait() for host in job] for name, job in jobs.items()}
    assert ended == {name: [0, 0] for name in SILENT_WORK}
