"""The reason names the real cause, however the script fails and whatever it prints.

These fail for real. unit/test_diagnosis.py has the cases that differ only in what is left to read.
"""

import json
import sys

import pytest

from support.processes import Logged

NOISE = """
import sys, traceback
try:
    {}["survived"]
except KeyError:
    traceback.print_exc()
for stream in (sys.stdout, sys.stderr):
    print("ERROR: noise\\n" * 20000 + "fine\\n" * 20, file=stream)
def load():
    import json; json.loads("bad row")
"""
CAUSE = "JSONDecodeError: Expecting value"
WAYS = {
    "uncaught": "load()",
    "with standard error closed": "import os; os.dup2(os.open(os.devnull, os.O_WRONLY), 2); load()",
    "with its own hook": "sys.excepthook = lambda *_: None; load()",
    "swallowed by exit": "try: load()\nexcept ValueError: sys.exit(1)",
    "before more noise": "import atexit; atexit.register(print, 'bye\\n' * 50000); load()",
    "in a thread pool": "from concurrent import futures\n"
    "futures.ThreadPoolExecutor().submit(load).result()",
}


def under_a_shell(tree):
    return tree.start_with("run.sh", "#!/bin/bash\nset -e\npython main.py\necho after\n")


@pytest.mark.parametrize("way", WAYS)
def test_an_exception_is_found_with_the_users_own_frame(hosts, tree, way):
    assert hosts.run(tree.write(script=NOISE + WAYS[way])) == [1]
    assert CAUSE in tree.headline
    assert tree.reason.splitlines()[1] == "In load (main.py:10)"
    (failure,) = json.loads(tree.record("algo-1").read_text())["failures"]
    assert "json/decoder.py" in failure["detail"]


@pytest.mark.parametrize(
    "ending",
    [
        "load()",
        "import logging; logging.basicConfig(stream=sys.stdout)\n"
        "try: load()\nexcept ValueError: logging.exception('Failed'); exit(1)",
    ],
    ids=["uncaught", "logging"],
)
def test_it_is_found_under_a_shell_too(hosts, tree, ending):
    assert hosts.run(under_a_shell(tree.write(script=NOISE + ending))) == [1]
    assert CAUSE in tree.headline
    assert "In load (main.py:10)" in tree.reason


@pytest.mark.parametrize("ending", ["swallowed by exit", "with standard error closed"])
def test_it_is_found_under_a_shell_although_it_is_never_printed(hosts, tree, ending):
    assert hosts.run(under_a_shell(tree.write(script=NOISE + WAYS[ending]))) == [1]
    assert CAUSE in tree.headline


@pytest.mark.parametrize(
    "call", ["leave()", "try: leave()\nfinally: pass", "with open(__file__): leave()"]
)
def test_under_a_shell_a_failed_rank_does_not_wait_in_mpi_finalize(hosts, tree, call):
    finalize = "class Finalize:\n def __del__(self, open=open): open('finalized', 'w')\n"
    script = f"import sys\n{finalize}sys.modules['mpi4py.MPI'] = Finalize()\n"
    tree.write(script=f"{script}def leave(): sys.exit(7)\n{call}")
    assert hosts.run(under_a_shell(tree)) == [7]
    assert not (tree.code / "finalized").exists()


def test_an_exit_that_the_script_catches_is_no_failure(hosts, tree):
    script = "import sys\nsys.modules['mpi4py.MPI'] = sys\n"
    script += "try: sys.exit(4)\nexcept SystemExit: pass\nexit()"
    assert hosts.run(tree.write(script=script)) == [0]
    assert hosts.run(under_a_shell(tree)) == [0]


def test_an_error_that_was_survived_is_not_blamed(hosts, tree):
    assert hosts.run(tree.write(script=NOISE + "sys.exit(3)")) == [3]
    assert tree.headline.startswith("main.py exited with 3")
    assert "survived" not in tree.reason


def test_a_syntax_error_gives_its_line(hosts, tree):
    assert hosts.run(tree.write(script="\n\nif x = 1: pass")) == [1]
    assert tree.headline.startswith("SyntaxError")
    assert "main.py:3" in tree.reason


@pytest.mark.parametrize(
    ("shell", "call", "exit_code", "name"),
    [(False, "ctypes.string_at(0)", 139, "SIGSEGV"), (True, "os.abort()", 134, "SIGABRT")],
)
def test_a_native_crash_names_the_signal_and_the_frame(hosts, tree, shell, call, exit_code, name):
    tree.write(script=f"import ctypes, os\ndef step():\n    {call}\nstep()")
    assert hosts.run(under_a_shell(tree) if shell else tree) == [exit_code]
    assert name in tree.headline
    assert "In step (main.py:3)" in tree.reason


def test_the_scripts_own_text_stays_in_front_even_if_an_exit_hook_writes_it(hosts):
    script = """
        import atexit, os, time
        if os.environ["SM_CURRENT_HOST_RANK"] == "0":
            time.sleep(600)
        atexit.register(lambda: (time.sleep(0.2), open("../output/failure", "w").write("Mine")))
        raise ValueError("underneath")
    """
    trees = hosts.trees(2, script=script)
    assert hosts.run(*trees) == [1, 1]
    assert trees[0].reason == trees[1].reason
    assert trees[0].reason.startswith("Mine [127.0.0.2, rank 1]\nValueError: underneath")


def test_an_exception_that_says_nothing_does_not_hide_the_one_before_it(hosts, tree):
    script = "def load():\n {}['label']\ntry: load()\nexcept KeyError: raise RuntimeError from None"
    assert hosts.run(tree.write(script=script)) == [1]
    assert tree.reason.splitlines() == [
        "KeyError: 'label' [algo-1, rank 0]",
        "In load (main.py:2)",
        "It caused RuntimeError",
        "main.py exited with 1.",
    ]


def test_an_error_that_the_script_only_prints_is_no_failure(hosts, tree):
    script = "import sys\ntry: 1 / 0\nexcept Exception: sys.excepthook(*sys.exc_info())"
    assert hosts.run(tree.write(script=script + "\nimport time; time.sleep(0.3)")) == [0]


def test_a_known_cause_gets_its_remedy(hosts, tree):
    assert hosts.run(tree.write(script="import nothing_like_it")) == [1]
    assert "add it to a requirements.txt" in tree.reason


def test_a_rank_that_leaves_early_with_0_is_named(hosts):
    script = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        os._exit(0) if dist.get_rank() else dist.barrier()
    """
    trees = hosts.trees(2, {"sagemaker_torch_distributed_enabled": "true"}, script=script)
    assert hosts.run(*trees) == [1, 1]
    assert trees[1].headline.startswith("Rank 1 on 127.0.0.2 finished while another rank")


@pytest.mark.parametrize("writer", [None, 1])
def test_success_without_a_model_on_any_host_is_warned_of(hosts, writer):
    trees = hosts.trees(2, script="")
    if writer:
        (trees[writer].code / "main.py").write_text("open('../model/weights', 'w')")
    assert hosts.run(*trees) == [0, 0]
    warning = "The job leaves no model, since no host wrote to the folder in SM_MODEL_DIR."
    assert trees[0].job_record["warnings"] == ([] if writer else [warning])


def test_a_model_too_large_to_pack_is_warned_of(hosts, tree):
    script = "import shutil; open('../model/m', 'w').truncate(2 * shutil.disk_usage('.').free)"
    assert hosts.run(tree.write(script=script)) == [0]
    (warning,) = json.loads(tree.record("algo-1").read_text())["warnings"]
    assert "packing it for upload may fail" in warning


def test_a_script_runs_as_it_would_under_plain_python(hosts, tree, tmp_path):
    script = """
        import multiprocessing, os, sys
        def double(x):
            return 2 * x
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print("seen", pool.map(double, [1]), sorted(globals()), __file__, __spec__,
                      sys.argv, sys.path[0], os.environ.get("CUSTOMISED"))
    """
    tree.write(script=script)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['CUSTOMISED'] = 'yes'")
    assert hosts.run(tree, PYTHONPATH=str(tmp_path)) == [0]
    plain = Logged(
        [sys.executable, "main.py"],
        tmp_path / "log",
        cwd=tree.code,
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert plain.wait() == 0
    assert plain.log.endswith("yes\n")
    assert plain.log in hosts.last[0].log


@pytest.mark.container
@pytest.mark.parametrize(
    ("script", "is_out_of_memory"),
    [
        ("hog = [b'x' * 2**24 for _ in range(999)]", True),
        ("import os; os.kill(os.getpid(), 9)", False),
    ],
)
def test_out_of_memory_is_claimed_only_on_the_cgroups_evidence(
    network, tree, script, is_out_of_memory
):
    limits = ["--memory", "200m", "--memory-swap", "200m"]
    assert network.start(tree.write(script=script), options=limits).wait() == 137
    assert "SIGKILL" in tree.headline
    assert ("memory" in tree.reason) == is_out_of_memory


@pytest.mark.container
def test_full_shared_memory_is_named(network, tree):
    script = """
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=2**28)
        memory.buf[:] = bytes(2**28)
    """
    assert network.start(tree.write(script=script)).wait() == 135
    assert "SIGBUS" in tree.headline
    assert "/dev/shm" in tree.reason


@pytest.mark.container
def test_a_full_disk_is_named_although_the_reason_is_written_to_it(network, tree):
    script = "file = open('/opt/ml/output/data/big', 'wb', 0)\nwhile True: file.write(bytes(999))"
    show = [
        "sh",
        "-c",
        "train 2>/dev/null; cat /opt/ml/output/failure /opt/ml/output/data/trainshed/*",
    ]
    small = ["--tmpfs", "/opt/ml/output:size=1m,mode=777", "--env", "TMPDIR=/opt/ml/output"]
    container = network.start(tree.write(script=script), command=show, options=small)
    assert container.wait() == 0
    assert "No space left on device [algo-1, rank 0]\n" in container.log
    assert "The disk of /opt/ml/output is full" in container.log
    assert '"outcome": "failed"' in container.log
