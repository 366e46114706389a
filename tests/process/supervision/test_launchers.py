"""The reason is the trainer's failure, and never its launcher's report of it."""

import pytest

TORCH = {"sagemaker_torch_distributed_enabled": "true"}
RAISES = "def load():\n    raise KeyError('label')\nload()"
CRASHES = "import ctypes\ndef load(): ctypes.string_at(0)\nload()"
PYTHON = "import os, subprocess, sys\nRUN = [sys.executable, 'main.py']\n"
LAUNCHERS = {
    "check": "subprocess.run(RUN, check=True)",
    "captured": "subprocess.run(RUN, check=True, capture_output=True)",
    "exit": "sys.exit(subprocess.call(RUN))",
    "nested": "subprocess.run(['sh', '-c', sys.executable + ' inner.py'], check=True)",
}
JOIN = """
import os, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
def load():
    {fault}
if dist.get_rank() == 1:
    load()
dist.barrier()
"""


def launched(tree, trainer, launcher):
    tree.write(script=trainer).start_with("launch.py", PYTHON + launcher)
    (tree.code / "inner.py").write_text(PYTHON + LAUNCHERS["check"])
    return tree


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(
    ("trainer", "cause"),
    [(RAISES, "KeyError: 'label'"), (CRASHES, "A process under launch.py was killed by SIGSEGV")],
    ids=["exception", "signal"],
)
def test_a_python_launcher_is_seen_through(hosts, tree, launcher, trainer, cause):
    assert hosts.run(launched(tree, trainer, LAUNCHERS[launcher])) != [0]
    assert tree.reason.startswith(f"{cause} [algo-1, rank 0]\nIn load (main.py:2)\n")


def test_a_trainers_refusal_of_its_arguments_is_the_cause_and_is_not_retried(hosts, tree):
    trainer = "import argparse; argparse.ArgumentParser().parse_args(['--typo'])"
    launched(tree, trainer, LAUNCHERS["check"])
    assert hosts.run(tree, TRAINSHED_MAX_RESTARTS="1") == [1]
    assert "unrecognized arguments: --typo" in tree.headline
    assert tree.job_record["restarts"] == 0


def test_a_trainer_with_its_own_hook_is_seen(hosts, tree):
    trainer = f"import sys; sys.excepthook = lambda *_: None\n{RAISES}"
    assert hosts.run(launched(tree, trainer, LAUNCHERS["check"])) == [1]
    assert tree.headline == "KeyError: 'label' [algo-1, rank 0]"


def test_a_failed_trainer_that_cannot_exit_does_not_hang_its_launcher(hosts, tree):
    trainer = f"import atexit, time; atexit.register(time.sleep, 600)\n{RAISES}"
    launched(tree, trainer, LAUNCHERS["check"])
    assert hosts.run(tree, TRAINSHED_FAILURE_GRACE="0.1", TRAINSHED_SILENCE_TIMEOUT="3") == [1]
    assert tree.headline == "KeyError: 'label' [algo-1, rank 0]"


@pytest.mark.parametrize(
    ("fault", "headline"),
    [
        ("raise KeyError('label')", "KeyError: 'label' [algo-1, rank 1]"),
        (
            "os.kill(os.getpid(), 9)",
            "A process under run.sh was killed by SIGKILL [algo-1, rank 1]",
        ),
    ],
)
def test_under_torchrun_the_cause_wins_over_its_echo(hosts, tree, fault, headline):
    tree.write(script=JOIN.format(fault=fault))
    tree.start_with("run.sh", "torchrun --standalone --nproc_per_node 2 main.py")
    assert hosts.run(tree) == [1]
    assert tree.headline == headline


def test_a_first_rank_that_starts_the_others_is_no_more_than_a_launcher(hosts, tree):
    """Lightning's does, and kills itself when one of them fails."""
    launcher = "subprocess.call(RUN, env=os.environ | {'RANK': '1'})\nos.kill(os.getpid(), 9)"
    assert hosts.run(launched(tree, RAISES, launcher)) != [0]
    assert tree.headline == "KeyError: 'label' [algo-1, rank 1]"


@pytest.mark.container
def test_in_the_image_a_shell_that_replaces_pythonpath_keeps_the_probe(network, tree):
    tree.write(script=RAISES).start_with("run.sh", "PYTHONPATH=. python main.py 2>/dev/null")
    assert network.start(tree).wait() == 1
    assert tree.headline == "KeyError: 'label' [algo-1, rank 0]"


def test_a_rank_that_exits_without_a_traceback_wins_over_its_neighbours_echo(hosts, tree):
    trainer = """
        import os, sys, time
        open("started-" + os.environ["RANK"], "w")
        while not os.path.exists("started-0"):
            time.sleep(0.01)
        if os.environ["RANK"] == "1":
            print("No rows for this rank", file=sys.stderr)
            sys.exit(7)
        sys.stdin.read()
        raise RuntimeError("gloo: Connection closed by peer")
    """
    launcher = (
        "first = subprocess.Popen(RUN, env=os.environ | {'RANK': '0'}, stdin=subprocess.PIPE)\n"
        "second = subprocess.run(RUN, env=os.environ | {'RANK': '1'})\n"
        "first.communicate()\nsecond.check_returncode()"
    )
    assert hosts.run(launched(tree, trainer, launcher)) == [1]
    assert tree.headline == (
        "A process under launch.py exited with 7. Its last output: No rows for this rank "
        "[algo-1, rank 1]"
    )


def test_a_slow_launcher_does_not_let_another_hosts_echo_win(hosts):
    trees = hosts.trees(2, TORCH, script=JOIN.format(fault="raise KeyError('label')"))
    trees[1].start_with("run.sh", "python main.py || { sleep 600; exit 1; }")
    assert hosts.run(*trees) == [1, 1]
    assert trees[0].headline == "KeyError: 'label' [127.0.0.2, rank 1]"


@pytest.mark.parametrize(
    ("trainer", "launcher", "failure"),
    [
        (RAISES, "subprocess.run(RUN)", "main.py failed in load (main.py:2): KeyError: 'label'"),
        (
            CRASHES,
            "subprocess.run(RUN, capture_output=True)",
            "a process failed in load (main.py:2): Fatal Python error: Segmentation fault",
        ),
        (
            RAISES,
            "import multiprocessing as mp\np = mp.Process(target=__import__, args=['main'])\n"
            "p.start(); p.join()",
            "a process failed in load (main.py:2): KeyError: 'label'",
        ),
    ],
    ids=["exception", "signal", "multiprocessing"],
)
def test_a_swallowed_crash_is_in_the_log_and_the_record(hosts, tree, trainer, launcher, failure):
    assert hosts.run(launched(tree, trainer, f"open('../model/config', 'w')\n{launcher}")) == [0]
    expected = [f"launch.py exited with 0 on rank 0, although {failure}"]
    assert tree.job_record["warnings"] == expected
    assert all(warning in hosts.last[0].log for warning in expected)


@pytest.mark.parametrize("joins", [False, True])
def test_ranks_that_never_joined_are_told(hosts, joins):
    script = "import torch.distributed as dist\nopen('../model/weights', 'w')\n"
    script += (
        "dist.init_process_group('gloo'); dist.barrier(); dist.destroy_process_group()" * joins
    )
    trees = hosts.trees(2, TORCH, script=script)
    trees[1].start_with("run.sh", "python -c pass; python main.py")
    assert hosts.run(*trees) == [0, 0]
    warnings = [each[:40] for tree in trees for each in tree.job_record["warnings"]]
    assert warnings == [f"Rank {n} of 2 never joined the other ranks" for n in (0, 1) if not joins]


@pytest.mark.container
def test_the_rank_that_leaves_horovod_early_is_named(network):
    script = """
        import torch, horovod.torch as hvd
        hvd.init()
        for batch in range(2 if hvd.rank() == 0 else 4):
            hvd.allreduce(torch.ones(1))
    """
    trees = network.trees(2, {"sagemaker_mpi_enabled": "true"}, script=script)
    assert network.run(*trees, root=True) == [1, 1]
    assert trees[1].headline.startswith("Rank 0 on algo-1 finished while another rank")
    assert "same number of batches" in trees[1].reason
