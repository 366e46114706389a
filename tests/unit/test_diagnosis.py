"""From how a process ended to the reason. tests/process/ checks that real ones end this way."""

import json
import signal
import traceback
from pathlib import Path

import pytest

from trainshed.contract.efa import SECURITY_GROUP_RULE
from trainshed.contract.verdict import FAILED, MAX_REASON_LENGTH
from trainshed.supervise.diagnose import remedies
from trainshed.supervise.diagnose.explain import diagnose, unreported_failures
from trainshed.supervise.diagnose.remains import ExitReport, Output, Remains

NOW, WORKER = 1000.0, 10
CRASH = """Fatal Python error: Segmentation fault

Stack (most recent call first):
  File "/usr/lib/python3.11/ctypes/__init__.py", line 519 in string_at
  File "/code/main.py", line 3 in step
"""


def traceback_of(source):
    """Python's own, for a main.py with that source."""
    try:
        exec(compile(source, "/code/main.py", "exec"), {})
    except Exception as error:
        return "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))
    raise AssertionError("nothing was raised")


LOAD = "def load():\n {}['label']\n"
KEY_ERROR = traceback_of(f"{LOAD}load()")
LAUNCHERS_ERROR = traceback_of("import subprocess; raise subprocess.CalledProcessError(1, 'x')")
ECHO = traceback_of("raise RuntimeError('gloo: Connection closed by peer')")


def report(text, pid=WORKER, parent=1, code=1, rank=None, ago=0):
    return ExitReport(pid, code, parent, 0, NOW - ago, rank, "main.py", text)


def child(text, pid=11, **facts):
    return report(text, pid, WORKER, **facts)


def ended(status=1, log="", **facts):
    remains = Remains("script", "main.py", status, "algo-1", WORKER, NOW, rank=0)
    return remains._replace(outputs=[Output(log), Output("")], code=Path("/code"), **facts)


def failure_of(*arguments, **facts):
    return diagnose(ended(*arguments, **facts))[0]


def lines_of(*arguments, **facts):
    return failure_of(*arguments, **facts).reason.replace(" [algo-1, rank 0]", "").splitlines()


@pytest.mark.parametrize(
    ("handler", "first_lines"),
    [
        ("raise RuntimeError from error", ["KeyError: 'label'", "It caused RuntimeError"]),
        ("raise OSError('rows') from error", ["KeyError: 'label'", "It caused OSError: rows"]),
        ("raise RuntimeError", ["KeyError: 'label'", "It caused RuntimeError"]),
        ("raise OSError('the fallback broke')", ["OSError: the fallback broke"]),
        ("raise OSError('rows') from None", ["OSError: rows"]),
        ("raise OSError('rows') from TimeoutError()", ["OSError: rows"]),
    ],
)
def test_of_chained_exceptions_the_one_that_explains_leads(handler, first_lines):
    text = traceback_of(f"{LOAD}try: load()\nexcept KeyError as error: {handler}")
    lines = lines_of(reports=[report(text)])
    frame = lines.pop(1)
    assert lines == [*first_lines, "main.py exited with 1."]
    assert frame == ("In load (main.py:2)" if first_lines[1:] else "In <module> (main.py:4)")


@pytest.mark.parametrize(
    "log",
    [
        f"ERROR:root:Failed\n{KEY_ERROR}",
        json.dumps({"error": KEY_ERROR}),
        "".join(f"12:00 \033[31mE\033[0m {line}\n" for line in KEY_ERROR.splitlines()),
        KEY_ERROR + LAUNCHERS_ERROR,
    ],
    ids=["logging", "JSON", "prefixed", "before a launcher's"],
)
def test_an_exception_is_found_in_the_log_alone(log):
    headline, frame, *_ = lines_of(log="ERROR: noise\n" * 50 + log)
    assert (headline, frame) == ("KeyError: 'label'", "In load (main.py:2)")


def test_a_wrong_call_of_epochs_is_placed_in_the_script():
    log = traceback_of("from trainshed.resumable import epochs\nepochs(1, [], step=0)")
    assert lines_of(log=log)[1] == "In <module> (main.py:2)"


@pytest.mark.parametrize(
    ("status", "log", "headline", "exit_code"),
    [
        (3, KEY_ERROR + "fine\n" * 20, "main.py exited with 3. Its last output: fine", 3),
        (1, "fatal: no rows\nbye\n", "main.py exited with 1. Its last output: fatal: no rows", 1),
        (1, "", "main.py exited with 1.", 1),
        (-9, "step 7\n", "main.py was killed by SIGKILL.", 137),
        (134, "step 7\n", "main.py exited with 134, which stands for SIGABRT.", 134),
    ],
)
def test_without_a_report_the_status_and_the_last_output_lead(status, log, headline, exit_code):
    assert lines_of(status, log)[0] == headline
    assert failure_of(status, log).exit_code == exit_code


@pytest.mark.parametrize("status", [-signal.SIGSEGV, 128 + signal.SIGSEGV])
def test_a_native_crash_gives_the_signal_and_the_users_frame(status):
    headline, frame = lines_of(status, crash=CRASH)
    assert (headline.endswith("SIGSEGV."), frame) == (True, "In step (main.py:3)")


@pytest.mark.parametrize(
    ("status", "reports", "expected"),
    [
        (1, [child(KEY_ERROR), report(LAUNCHERS_ERROR)], "KeyError: 'label' [algo-1, rank 0]"),
        (1, [child(KEY_ERROR, rank=1), report(ECHO)], "KeyError: 'label' [algo-1, rank 1]"),
        (-9, [child(KEY_ERROR, rank=1)], "KeyError: 'label' [algo-1, rank 1]"),
        (1, [child(ECHO), child(KEY_ERROR, 12, rank=2)], "KeyError: 'label' [algo-1, rank 2]"),
        (1, [child(KEY_ERROR), report(traceback_of("1 / 0"))], "ZeroDivisionError"),
        (1, [child(KEY_ERROR, ago=60)], "main.py exited with 1."),
        (-9, [child(KEY_ERROR, ago=30)], "main.py was killed by SIGKILL."),
        (1, [child("", code=7), child(ECHO, 12)], "A process under main.py exited with 7."),
        (247, [report("", code=247)], "A process under main.py was killed by SIGKILL"),
        (
            1,
            [child(KEY_ERROR), report(traceback_of("raise OSError('Fold 3 failed')"))],
            "KeyError: 'label' [algo-1, rank 0]\nIn load (main.py:2)\nThen: OSError: Fold 3 failed",
        ),
    ],
)
def test_under_a_launcher_the_failure_that_began_it_leads(status, reports, expected):
    assert failure_of(status, reports=reports).reason.startswith(expected)


@pytest.mark.parametrize(
    ("error", "facts", "remedy"),
    [
        ("ModuleNotFoundError: No module named 'timm'", {}, "add it to a requirements.txt"),
        ("ImportError: No module named 'torch'", {"is_built_in": True}, remedies.NEEDS_IMAGE),
        ("RuntimeError: CUDA out of memory." + " 2 GiB" * 500, {}, "batch size"),
        ("KeyError: 'LOCAL_RANK'", {}, "`distribution: torch`"),
        ("KeyError: 'SM_CHANNEL_TRAIN'", {"channels": ["a", "b"]}, "channel train, or read one"),
        ("KeyError: 'SM_CHANNEL_TRAIN'", {"channels": ["a", "b"]}, "that it has: a, b."),
        ("main.py: error: unrecognized arguments: --rate 1", {}, "Spell it as the script does"),
        ("error: the following arguments are required: --lr", {}, "as a hyperparameter"),
        ("RuntimeError: NCCL error in: x.cpp, unhandled system error", {}, "NCCL_DEBUG=INFO"),
        ("RuntimeError: ncclInternalError", {}, SECURITY_GROUP_RULE),
        ("ncclCommInitRank failed: unhandled system error", {}, SECURITY_GROUP_RULE),
        ("RuntimeError: NCCL error\nDuplicate GPU detected", {}, "a GPU of its own"),
        ("OSError: [Errno 28] No space left on device", {}, "The disk is full. Raise Volume"),
        ("RuntimeError: file write failed", {"full_disks": ["/tmp"]}, "The disk of /tmp is full"),
        ("OSError: No space left on device", {"is_shared_memory_full": True}, "--shm-size"),
        (ECHO, {}, remedies.LEFT_EARLY),
    ],
)
def test_a_known_cause_gets_its_remedy(error, facts, remedy):
    reason = failure_of(reports=[report(error)], **facts).reason
    assert remedy in reason
    assert len(reason) <= MAX_REASON_LENGTH


def test_the_remedy_for_efa_fits_after_a_long_reason():
    reason = remedies.with_efa_remedy("Watchdog caught collective operation timeout" + "." * 2000)
    assert (len(reason), reason.endswith(SECURITY_GROUP_RULE)) == (MAX_REASON_LENGTH, True)


@pytest.mark.parametrize(
    ("status", "has_oom_kill", "headline"),
    [
        (-9, True, "Out of memory: main.py was killed by SIGKILL"),
        (-9, False, "main.py was killed by SIGKILL."),
        (1, True, "main.py exited with 1."),
    ],
)
def test_memory_is_blamed_only_for_a_kill_that_the_kernel_counted(status, has_oom_kill, headline):
    assert lines_of(status, has_oom_kill=has_oom_kill)[0] == headline


def test_a_scripts_long_text_stays_in_front_and_leaves_room_for_the_exception():
    own, text = "Mine:\n" + "key: value\n" * 500, traceback_of("import nothing_like_it")
    failure, detail = diagnose(ended(own_account=own, reports=[report(text)]))
    assert failure.reason.startswith("Mine: [algo-1, rank 0]\nkey: value")
    assert "No module named 'nothing_like_it'\nIn <module> (main.py:1)\n" in failure.reason
    assert "beside the script." in failure.reason
    assert len(failure.reason) <= MAX_REASON_LENGTH
    assert detail == f"{own}\n{text}"


def test_a_models_own_reason_is_the_whole_reason():
    facts = {"kind": "model", "step": 40, "reports": [report(KEY_ERROR)]}
    failure = failure_of(own_account="The loss is nan.", **facts)
    assert failure.reason == "The loss is nan. [algo-1, rank 0, after step 40]"
    assert failure.exit_code == FAILED


@pytest.mark.parametrize(
    ("status", "facts", "can_retry", "is_echo"),
    [
        (1, {"reports": [report(KEY_ERROR)]}, True, False),
        (1, {"reports": [report(ECHO)]}, True, True),
        (-9, {"log": ECHO}, True, False),
        (1, {"reports": [report(traceback_of("import nothing_like_it"))]}, False, False),
        (1, {"reports": [child("", code=2)]}, False, False),
        (127, {}, False, False),
        (255, {"kind": "model", "own_account": "No rows.", "is_refusal": True}, False, False),
        (1, {"kind": "mpirun"}, True, True),
        (1, {"kind": "mpirun", "awaits_ranks": True, "log": "unknown option -q"}, False, False),
    ],
)
def test_what_is_retried_and_what_only_echoes(status, facts, can_retry, is_echo):
    failure = failure_of(status, **facts)
    assert (failure.can_retry, failure.is_echo) == (can_retry, is_echo)


@pytest.mark.parametrize(
    ("reports", "since", "count"),
    [
        ([child(KEY_ERROR), child(KEY_ERROR, 12), report(LAUNCHERS_ERROR)], 0, 1),
        ([child(KEY_ERROR)._replace(program="-c")], 0, 0),
        ([child(KEY_ERROR, ago=5)], NOW - 1, 0),
    ],
    ids=["once, without its launcher's", "a mere question", "before the stop"],
)
def test_a_swallowed_failure_is_told(reports, since, count):
    found = unreported_failures(ended(0, reports=reports), since)
    assert found == ["main.py failed in load (main.py:2): KeyError: 'label'"] * count
