"""With default settings, are hung jobs ended with the right reason, and silent healthy ones spared?

    python benchmarks/goodput/hangs.py [--quick] [--at-once N] [PART_OF_A_NAME ...]

A healthy job is stopped once it has been silent for longer than every limit, which takes over an
hour. --quick shortens the three limits, and changes nothing else.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.containers import Network, docker

QUICK = """
import trainshed.supervise.monitor.hangs as hangs, trainshed.train as train
hangs.DEADLOCK_TIMEOUT, hangs.ABSENCE_TIMEOUT, hangs.DEFAULT_TIMEOUT = 9, 20, 40
raise SystemExit(train.main())
"""
IMPORTS = "import hashlib, os, queue, socket, subprocess, threading, time\n"
ENGINES = {
    "none": ({}, "rank = 0\n"),
    "torch": (
        {"sagemaker_torch_distributed_enabled": "true", "trainshed_processes_per_host": 2},
        "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
        "rank, other = dist.get_rank(), dist.new_group()\ndist.barrier()\n",
    ),
    "mpi": (
        {"sagemaker_mpi_enabled": "true", "trainshed_processes_per_host": 2},
        "from mpi4py import MPI\ncomm = MPI.COMM_WORLD\nrank = comm.rank\n",
    ),
    "horovod": (
        {"sagemaker_mpi_enabled": "true", "trainshed_processes_per_host": 2},
        "import horovod.tensorflow as hvd, tensorflow as tf\nhvd.init()\nrank = hvd.rank()\n",
    ),
}
NATIVE = "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1, 6400)"
ALL_REDUCE, ALLREDUCE = "dist.all_reduce(torch.ones(1))", "hvd.allreduce(tf.ones(1))"
COUNTING = "for batch in range(10**9): time.sleep(1)"
POLLING = "while not os.path.exists('prepared'): time.sleep(5)"
IN_A_DAEMON = "t = threading.Thread(target={}, daemon=True); t.start(); t.join()"
DOWNLOAD = (
    "def download():\n with open('/dev/null', 'wb', 0) as f:\n"
    "  while True: f.write(bytes(99999)); time.sleep(0.5)\n"
)
HEALTHY = {
    "one long native call": ("none", NATIVE),
    "one that keeps the GIL": ("none", "sum(range(10**15))"),
    "a loop without a counter": ("none", "x = 0.5\nwhile x: x = 3.9 * x * (1 - x)"),
    "computing in a daemon thread": ("none", IN_A_DAEMON.format(f"lambda: {NATIVE}")),
    "downloading in a daemon thread": ("none", DOWNLOAD + IN_A_DAEMON.format("download")),
    "another program": ("none", "subprocess.run(['sha1sum', '/dev/zero'])"),
    "one long sleep": ("none", "time.sleep(10**6)"),
    "sleep infinity": ("none", "subprocess.run(['sleep', 'infinity'])"),
    "polling for a file": ("none", POLLING),
    "rank 0 evaluates, torch": ("torch", f"if rank == 0:\n {COUNTING}\ndist.barrier()"),
    "rank 0 in a native call, torch": ("torch", f"if rank == 0: {NATIVE}\ndist.barrier()"),
    "rank 1 in a native call, torch": ("torch", f"if rank: {NATIVE}\n{ALL_REDUCE}"),
    "rank 0 polls, torch": ("torch", f"if rank == 0:\n {POLLING}\ndist.barrier()"),
    "rank 0 in a native call, mpi": ("mpi", f"if rank == 0: {NATIVE}\ncomm.Barrier()"),
    "rank 0 in a native call, horovod": ("horovod", f"if rank == 0: {NATIVE}\n{ALLREDUCE}"),
}  # fmt: skip
HUNG = {
    "different collectives": (
        "torch", "dist.broadcast(torch.ones(4), 0) if rank else dist.barrier()",
        "rank 0 called barrier; rank 1 called broadcast on Float[4]",
    ),
    "different groups": (
        "torch", "dist.all_reduce(torch.ones(4), group=other if rank else None)", "never arrived",
    ),
    "a rank that never arrives": (
        "torch", "if rank: queue.Queue().get()\ndist.all_reduce(torch.ones(4))",
        "Rank 1 on algo-1 never arrived at all_reduce",
    ),
    "a lock, alone": ("none", "threading.Event().wait()", "Rank 0 on algo-1 is in <module>"),
    "a rank that never arrives, mpi": (
        "mpi", "if rank: queue.Queue().get()\ncomm.Barrier()", "Rank 1 on algo-1 is in",
    ),
    "a rank that never arrives, horovod": (
        "horovod", f"if rank: queue.Queue().get()\n{ALLREDUCE}", "Rank 1 on algo-1 is in",
    ),
}  # fmt: skip


def run(name, folder, is_quick, engine, script, wanted=None):
    """Prints the outcome, and returns whether it is the right one."""
    sent, joining = ENGINES[engine]
    # torch itself gives up on a collective after half an hour.
    patience = (150 if wanted else 60) if is_quick else 1500 if engine == "torch" else 3750
    folder.mkdir()
    network = Network(folder)
    try:
        (tree,) = network.trees(1, sent, script=f"{IMPORTS}{joining}print('silent')\n{script}\n")
        command = ["/opt/trainshed/dispatcher/bin/python", "-Ic", QUICK] if is_quick else ["train"]
        job = network.start(tree, "algo-1", command=command, root=True)
        job.wait_for("silent")
        began = time.monotonic()
        docker("update", "--cpus=0.3", job.name)  # So that many can spin side by side.
        try:
            job.process.wait(patience)
        except subprocess.TimeoutExpired:
            docker("kill", "--signal=TERM", job.name)
        seconds, exit_code = time.monotonic() - began, job.process.wait()
    finally:
        network.remove()
    reason = tree.headline if tree.failure.exists() else ""
    is_right = wanted in reason if wanted else exit_code == 143
    outcome = f"ended after {seconds:.0f} s: {reason}" if reason else f"alive after {seconds:.0f} s"
    print(f"{'right' if is_right else 'WRONG'}: {name}, {outcome}", flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--at-once", type=int, default=4)
    options = parser.parse_args()
    results = {"healthy": [], "hung": []}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root,
        ThreadPoolExecutor(options.at_once) as pool,
    ):
        for kind, jobs in (("healthy", HEALTHY), ("hung", HUNG)):
            for number, (name, job) in enumerate(jobs.items()):
                if any(part in f"{kind}: {name}" for part in options.names):
                    about = f"{kind}: {name}", Path(root, f"{kind}-{number}"), options.quick
                    results[kind].append(pool.submit(run, *about, *job))
    for kind, own in results.items():
        print(f"{kind}: {sum(each.result() for each in own)} of {len(own)} right")


if __name__ == "__main__":
    main()
