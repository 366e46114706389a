"""What watching costs a step, the dispatcher's memory and an empty job.

    python benchmarks/goodput/cost.py [--seconds N] [--against OTHER_CHECKOUT]

A machine's speed drifts by more than the cost. So one process trains throughout, and its sampling
is switched on and off four times a second.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROJECT = Path(__file__).parents[2]
sys.path.append(str(PROJECT / "tests"))
from support.trees import Tree  # noqa: E402

# The worst case: a step that is all Python and small operations, 60 frames deep.
TRAINING = """
import math, os, pathlib, statistics, sys, time, torch

TURN, samples = 0.25, sys.modules["_trainshed_samples"]
usual_pause = samples.pause

def pause():
    now, wanted = time.monotonic(), usual_pause()
    return wanted + TURN * ((now + wanted) // TURN % 2)  # It skips every other turn.

def probe_seconds():
    for task in pathlib.Path("/proc/self/task").iterdir():
        if (task / "comm").read_text() == "trainshed-probe\\n":
            return int((task / "schedstat").read_text().split()[0]) / 1e9

def train(seconds, depth=50):
    if depth:
        return train(seconds, depth - 1)
    steps, end = {}, time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.setdefault(int(began // TURN), []).append(time.monotonic() - began)
    return {turn: statistics.fmean(own) for turn, own in steps.items()}

model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(8)))
batch, optimizer = torch.ones(8, 32), torch.optim.SGD(model.parameters(), 1e-9)
before = probe_seconds()
train(5)
print(f"The probe's thread uses {(probe_seconds() - before) / 5:.2%} of a core.")
samples.pause = pause
turns = train(float(os.environ["SECONDS_TO_TRAIN"]))
costs = [
    2 * turns[n] / (turns[n - 1] + turns[n + 1]) - 1
    for n in turns if n % 2 == 0 and n - 1 in turns and n + 1 in turns
]
error = 1.25 * statistics.stdev(costs) / math.sqrt(len(costs))
step = 1000 * statistics.median(turns.values())
print(f"A step of {step:.2f} ms takes {statistics.median(costs):+.2%} longer (error {error:.2%}).")
"""
EIGHT_RANKS = """
import time
def descend(depth, turn):
    return time.sleep(0.01) if not depth else descend(depth - 1, turn)
end = time.time() + {seconds}
while time.time() < end:
    descend(time.time_ns() % 61, 0)
"""


def train(checkout, root, **variables):
    environment = os.environ | {"SAGEMAKER_BASE_DIR": str(root), "OMP_NUM_THREADS": "1"}
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(root / "bytecode")}
    command = [sys.executable, "-m", "trainshed.train"]
    began = time.perf_counter()
    ended = subprocess.run(
        command, cwd=checkout, env=environment | variables, capture_output=True, check=True
    )
    return time.perf_counter() - began, ended.stdout.decode()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--against", type=Path, action="append", default=[])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tree = Tree(Path(folder)).write(script=TRAINING)
        print(train(PROJECT, tree.root, SECONDS_TO_TRAIN=str(options.seconds))[1], end="")

        script = EIGHT_RANKS.format(seconds=options.seconds / 2)
        train(PROJECT, tree.write({"trainshed_processes_per_host": 8}, script=script).root)
        peak = tree.job_record["peak_memory_kib"]["dispatcher"] / 1024
        print(f"The dispatcher peaks at {peak:.1f} MiB with eight ranks.")

        tree.write(script="")
        times = {checkout: [] for checkout in (PROJECT, *options.against)}
        for _ in range(round(options.seconds / 2) + 1):
            for checkout, own in times.items():
                own.append(train(checkout, tree.root)[0])
        for checkout, own in times.items():
            print(f"An empty job takes {1000 * statistics.median(own[1:]):.0f} ms in {checkout}.")


if __name__ == "__main__":
    main()
