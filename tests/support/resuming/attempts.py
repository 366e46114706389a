"""Runs each of a script's cases unbroken, and then with a stop after every few steps.

Each attempt is a fork, so that the framework is imported only once. It begins with empty model and
output folders, as on new hosts. The findings go to results.json.
"""

import importlib
import json
import os
import pickle
import shutil
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

MODEL = Path(os.environ["SM_MODEL_DIR"])
OUTPUT = Path(os.environ["SM_OUTPUT_DATA_DIR"])
PREFIX = Path(os.environ["PYTHON_PROBE_PREFIX"])
IS_LAST = os.environ["SM_CURRENT_HOST"] == json.loads(os.environ["SM_HOSTS"])[-1]
CHECKPOINTS = MODEL.with_name("checkpoints")
NOTES = OUTPUT.parent / "notes"
steps_to_stop = 0


def step_taken():
    global steps_to_stop
    with (NOTES / "steps").open("a") as file:
        file.write(".")
    steps_to_stop -= 1
    if steps_to_stop == 0 and IS_LAST:
        os.kill(os.getpid(), signal.SIGTERM)


def attempt(case, stop_after=0, is_resumed=True):
    """Its exit code, the steps that it took, and what it returned."""
    global steps_to_stop
    for folder in (MODEL, OUTPUT, NOTES):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
    for claim in PREFIX.parent.glob(f"{PREFIX.name}.fit-*"):
        claim.unlink()
    (NOTES / "steps").touch()
    if not (child := os.fork()):
        steps_to_stop = stop_after
        if not is_resumed:
            del os.environ["JOB_AUTO_RESUME"]
        try:
            (NOTES / "result").write_bytes(pickle.dumps(case()))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    result = pickle.loads((NOTES / "result").read_bytes()) if code == 0 else None
    return code, len((NOTES / "steps").read_text()), result


def differences(expected, found):
    def differs(one, other):
        if isinstance(one, np.ndarray | float):
            return np.shape(one) != np.shape(other) or not np.allclose(one, other, 0, 1e-6)
        return one != other

    return [
        f"{key}: {found[key]} for {value}"[:300]
        for key, value in expected.items()
        if differs(value, found[key])
    ]


def try_case(case, stride):
    code, unbroken, expected = attempt(case, is_resumed=False)
    assert code == 0
    codes, steps, found = [], 0, []
    # Once it has finished, it is run again. A fit is known by the lines that lead to it.
    while codes.count(0) < 2:
        code, taken, result = attempt(case, stop_after=stride)
        assert code in (0, 143) and len(codes) < 2 * unbroken + 2
        codes.append(code)
        steps += taken
        found += differences(expected, result) if code == 0 else []
    return {
        "was_stopped": codes.count(143) >= 2,
        "repeated": steps - unbroken,
        "differences": found,
    }


def go_on(case):
    """The steps of a stopped attempt, of one to the end, and of one more."""
    return [attempt(case, stop_after)[:2] for stop_after in (3, 0, 0)]


def main(cases):
    if "torch" in sys.modules:  # Or each fork would import them.
        for name in ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"):
            importlib.import_module(name)
    results = {}
    for name in os.environ["CASES"].split():
        name, _, stride = name.partition(":")
        print(f"Case {name}", file=sys.stderr)
        is_own = name.startswith("own_")
        results[name] = go_on(cases[name]) if is_own else try_case(cases[name], int(stride or 1))
    (OUTPUT / "results.json").write_text(json.dumps(results))
