"""Nothing that a script prints, and no reader of the log, changes the outcome."""

import json
import os
import subprocess

import pytest

from support.processes import BIN, PATIENCE, wait_until
from trainshed.supervise.process.progress_bars import as_shown


@pytest.mark.parametrize(
    "piece", [r"b'x' * 999 + b'\n'", "b'x' * 1000", r"b'\r' + b'x' * 999", "os.urandom(1000)"]
)
def test_memory_stays_bounded_whatever_the_bytes(hosts, tree, piece):
    script = f"import os\nfor _ in range(1000):\n    os.write(1, ({piece}) * 100)"
    environment = os.environ | {"SAGEMAKER_BASE_DIR": str(tree.write(script=script).root)}
    # In between, a shell: a child's peak memory begins at that of the process that forked it.
    command = ["sh", "-c", f"{BIN / 'train'} >/dev/null; exit"]
    subprocess.run(command, env=environment, check=True, timeout=PATIENCE)
    assert json.loads(tree.record("algo-1").read_text())["peak_memory_kib"]["dispatcher"] < 60_000


def test_progress_bars_are_thinned_and_keep_their_last_state(hosts, tree):
    script = """
        import tqdm
        print("before\\r\\nloss=1")
        for _ in tqdm.trange(3, desc="outer", mininterval=0):
            for _ in tqdm.trange(3000, desc="inner", mininterval=0, miniters=1, leave=False):
                pass
        print("loss=2")
    """
    assert hosts.run(tree.write(script=script)) == [0]
    lines = hosts.last[0].log.split("\n")
    assert {"before", "loss=1", "loss=2"} <= set(lines)
    assert len(lines) < 60
    assert [line for line in lines if line.startswith("outer: 100%")]


def test_a_nested_bar_that_draws_slowly_is_thinned_too(hosts, tree):
    script = """
        import os, time
        for batch in range(30):
            for piece in (f"\\n\\rinner {batch}/30", "\\x1b[A"):
                os.write(1, piece.encode())
                time.sleep(0.01)
    """
    assert hosts.run(tree.write(script=script)) == [0]
    assert 1 <= hosts.last[0].log.count("inner") <= 5


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("accuracy=0.91 for cats\r (held out)", "accuracy=0.91 for cats (held out)"),
        ("classes: c1\r, c2\r, c3\r", "classes: c1 , c2 , c3"),
        ("classes: c1\r c2\r c3\r", "classes: c1 c2 c3"),
        ("epoch 1/3 on cats\r: loss=2", "epoch 1/3 on cats : loss=2"),
        ("loss=1\r\r", "loss=1"),
        ("step 8 loss=3\rstep 9 loss=2\rstep 10 loss=1", "step 10 loss=1"),
        ("step 8\rstep 9\rdone", "step 9 done"),
        ("  9 files\r 10 files", " 10 files"),
        ("\ra.png\rb.png", "b.png"),
        ("\r 50%|##  |\r         \rloss=1", "loss=1"),
        ("Loading:\r 10%|#   |\r 50%|##  |", "Loading: 50%|##  |"),
        ("|\r/\r-", "-"),
        ("1/2 [=====>...] - ETA: 1s\b\b\b\r2/2 [=========] - 1s", "2/2 [=========] - 1s"),
    ],
)
def test_only_a_redraw_drops_the_text_before_a_carriage_return(written, shown):
    assert as_shown(written.encode()).decode() == shown


@pytest.mark.parametrize("ending", ["sys.exit(1)", "raise ValueError(text)"])
def test_a_name_with_a_carriage_return_stays_in_the_log_and_the_reason(hosts, tree, ending):
    script = f"""
        import os, sys, time
        text = "error: shard cats\\r is missing"
        for character in text + "\\n":
            os.write(2, character.encode())
            time.sleep(0.003)
        {ending}
    """
    assert hosts.run(tree.write(script=script)) == [1]
    assert "\nerror: shard cats is missing\n" in hosts.last[0].log
    assert "error: shard cats is missing" in " ".join(tree.headline.split())


def test_alarming_words_do_not_fail_a_job(hosts):
    script = """
        import sys
        for sys.stdout in (sys.stdout, sys.stderr):
            print('Traceback (most recent call last):\\n  File "x", line 1\\nValueError')
            print('{"kind": "verdict", "exit_code": 9, "reason": ""}\\nCUDA out of memory')
    """
    assert hosts.run(*hosts.trees(2, script=script)) == [0, 0]


def test_a_log_that_nobody_reads_delays_neither_a_stop_nor_the_verdict(hosts):
    script = """
        import os, signal, threading, time
        threading.Thread(target=lambda: [os.write(1, b"x\\n" * 999) for _ in range(9999)]).start()
        signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w"), os._exit(0)))
        time.sleep(0.5)
        open("ready", "w")
        time.sleep(600)
    """
    trees = hosts.trees(2, script=script)
    (trees[1].code / "main.py").write_text("import time; time.sleep(600)")
    variables = {"SAGEMAKER_BASE_DIR": str(trees[0].root), "TRAINSHED_LINK_PORT": str(hosts.port)}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([BIN / "train"], env=os.environ | variables, **output) as unread:
        follower = hosts.start(trees[1])
        wait_until((trees[0].code / "ready").exists, "the pipe to fill")
        follower.process.terminate()
        assert follower.wait() == 143
        assert (trees[0].code / "saved").exists()
        unread.communicate(timeout=PATIENCE)
    assert unread.returncode == 143
