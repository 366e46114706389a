"""Are planted slowdowns named, and are healthy jobs left in peace?

    python benchmarks/goodput/findings.py [--at-once N] [--keep FOLDER] [PART_OF_A_NAME ...]

Each job runs in containers of $TEST_IMAGE, or trainshed:cpu, with ptrace denied and every setting
at its default. A planted job is stopped at its first finding.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.containers import Network, docker

JOBS = Path(__file__).parent / "jobs"


class Job(NamedTuple):
    script: str
    hosts: int
    processes: int
    arguments: dict
    finding: tuple | None = None
    """Its kind, ranks and function."""


def slow_rank(script, hosts, processes, function, rank, by, **more):
    arguments = {"slow": function, "on": rank, "by": by, **more}
    return Job(script, hosts, processes, arguments, ("slow_rank", [rank], function))


PLANTED = {
    "ddp, decoding": slow_rank("ddp.py", 2, 2, "decode_images", 3, 0.12),
    "ddp, decoding in workers": slow_rank("ddp.py", 1, 2, "decode_images", 1, 0.35, workers=1),
    "ddp, forward on rank 0": slow_rank("ddp.py", 1, 3, "forward", 0, 0.13),
    "ddp, Python loop": slow_rank("ddp.py", 1, 2, "augment", 1, 0.1),
    "ddp, a third longer": slow_rank("ddp.py", 1, 2, "update_average", 1, 0.075),
    "ddp, host": Job(
        "ddp.py", 2, 2, {"slow": "everything", "on": "2+3", "by": 0.8},
        ("slow_host", [2, 3], "forward"),
    ),
    "ddp, loader": Job(
        "ddp.py", 1, 2, {"slow": "decode_images", "on": "all", "by": 0.4, "workers": 1},
        ("slow_data", [0, 1], "decode_images"),
    ),
    "ddp, saves": Job(
        "ddp.py", 1, 2, {"slow": "save_checkpoint", "by": 6}, ("slow_saves", [0], "save_checkpoint")
    ),
    "trainer, tokenizing": slow_rank("trainer.py", 2, 1, "tokenize", 1, 0.15),
    "trainer, collator": slow_rank("trainer.py", 1, 2, "pad_batch", 0, 0.15),
    "trainer, callback": slow_rank("trainer.py", 1, 2, "on_step_end", 1, 0.12),
    "trainer, loader": Job(
        "trainer.py", 1, 1, {"slow": "tokenize", "on": "all", "by": 0.2},
        ("slow_data", [0], "tokenize"),
    ),
    "horovod, reading": slow_rank("tape.py", 2, 1, "read_records", 1, 0.15),
    "horovod, cropping": slow_rank("tape.py", 1, 3, "random_crop", 2, 0.15),
    "horovod, eager": slow_rank("tape.py", 1, 2, "read_records", 0, 0.15, eager=1),
}  # fmt: skip
HEALTHY = {
    "ddp, even, with a loader's workers": Job("ddp.py", 2, 1, {"workers": 1}),
    "ddp, rank 0 evaluates for 80 s": Job("ddp.py", 1, 2, {"chore": "long_evaluation"}),
    "ddp, rank 0 evaluates every 3 s": Job("ddp.py", 1, 3, {"chore": "frequent_evaluation"}),
    "ddp, the same inside the loop": Job("ddp.py", 1, 2, {"chore": "inline_evaluation"}),
    "ddp, rank 0 prepares for 75 s": Job("ddp.py", 2, 1, {"chore": "preparation"}),
    "ddp, rank 0 logs each step": Job("ddp.py", 1, 2, {"chore": "summaries"}),
    "ddp, rank 0 saves": Job("ddp.py", 1, 2, {"chore": "saves"}),
    "ddp, uneven batches": Job("ddp.py", 1, 3, {"chore": "lengths"}),
    "ddp, rank 1 is slow for 20 s": Job("ddp.py", 1, 2, {"chore": "hiccup"}),
    "trainer, evaluation and saves": Job("trainer.py", 1, 2, {"chore": "evaluation_and_saves"}),
    "horovod, rank 0 evaluates": Job("tape.py", 1, 2, {"chore": "frequent_evaluation"}),
}


def run(name, job, folder):
    """Prints the outcome, and returns whether it is the right one."""
    engine = "mpi" if job.script == "tape.py" else "torch_distributed"
    sent = {
        "sagemaker_program": job.script,
        f"sagemaker_{engine}_enabled": "true",
        "trainshed_processes_per_host": job.processes,
        **job.arguments,
    }
    folder.mkdir(parents=True)
    network = Network(folder)
    try:
        trees = network.trees(job.hosts, sent)
        for tree in trees:
            shutil.copytree(JOBS, tree.code)
        first, *_ = containers = network.start_all(trees, root=True)
        while first.process.poll() is None and not (job.finding and "Finding: " in first.log):
            time.sleep(1)
        docker("kill", "--signal=TERM", first.name, check=False)
        exit_codes = [container.process.wait() for container in containers]
    finally:
        network.remove()
    record = json.loads(trees[0].record("algo-1").read_text())
    findings, parts = record["findings"], record["account"]["parts"]
    found = [(each["kind"], each["ranks"], each["function"]) for each in findings]
    is_right = found == [job.finding] if job.finding else not found and not any(exit_codes)
    started = next(event["time"] for event in record["timeline"] if event["kind"] == "started")
    lines = [f"{'right' if is_right else 'WRONG'}: {name} ({record['account']['seconds']:.0f} s)"]
    for each in findings:
        delay = each["time"] - started - parts["starting"]
        lines.append(f"    {delay:.0f} s after start-up: {each['text']}")
    print("\n".join(lines), flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        root, results = options.keep or Path(temporary), {"planted": [], "healthy": []}
        with ThreadPoolExecutor(options.at_once) as pool:
            for kind, jobs in (("planted", PLANTED), ("healthy", HEALTHY)):
                for number, (name, job) in enumerate(jobs.items()):
                    if any(part in f"{kind}: {name}" for part in options.names):
                        folder = root / f"{kind}-{number}"
                        results[kind].append(pool.submit(run, f"{kind}: {name}", job, folder))
    for kind, own in results.items():
        print(f"{kind}: {sum(each.result() for each in own)} of {len(own)} right")


if __name__ == "__main__":
    main()
