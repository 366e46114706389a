"""The soak's script. It steps through collectives, and fails where its arguments tell it to."""

import ctypes
import fcntl
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

options = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
notes = Path(options["--notes"])
rank = os.environ.get("RANK") or os.environ["SM_CURRENT_HOST_RANK"]


def save(*_):
    with (notes / f"{rank}.stops").open("a") as file:
        file.write("x")
    time.sleep(0.2 * int(rank))
    (notes / f"{rank}.saved").touch()
    os._exit(0)


def join():
    """Returns the collective."""
    if options["--engine"] == "mpi":
        from mpi4py import MPI

        return MPI.COMM_WORLD.Barrier
    if options["--engine"] == "torch":
        import torch.distributed as dist

        dist.init_process_group("gloo")
        return dist.barrier
    return lambda: None


def crash_awkwardly(moment):
    """In three attempts: before joining, with all others at once, and after the last step."""
    is_victim = rank == options["--victim"]
    if options["--fault"] == "crash always" and is_victim and moment == "step":
        raise OSError("the planted error")
    if options["--fault"] == "crash often" and (is_victim or moment == "step"):
        planted = notes / f"{moment}.crashed"
        if not planted.exists() or (moment == "step" and planted.stat().st_mtime > started):
            planted.touch()
            raise OSError("the planted error")


def resume():
    """Returns what takes and saves a step. Each checkpoint holds the sum of the steps so far."""
    from trainshed.checkpoints.recipes import Recipe
    from trainshed.checkpoints.store import Checkpoints

    checkpoints = Checkpoints(Path("../checkpoints"), Recipe({"model": "soak"}))
    step = total = 0
    if resumed := checkpoints.resume():
        step, total = (int((resumed.folder / name).read_text()) for name in ("step", "total"))
        (notes / "resumed").write_text(f"{step} {total}")

    def write(folder):
        (folder / "step").write_text(str(step))
        (folder / "total").write_text(str(total))

    def save_next():
        nonlocal step, total
        step += 1
        total += step
        assert checkpoints.save(step, write)

    return save_next


def misbehave(fault):
    if fault == "crash once" and not (notes / "crashed").exists():
        (notes / "crashed").touch()
        raise OSError("the planted error")
    if fault == "raise":
        raise ValueError("the planted error")
    if fault == "exit":
        sys.exit(7)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "hang":
        time.sleep(3600)


started = time.time()
lock = (notes / f"{rank}.lock").open("w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    (notes / f"{rank}.twice").touch()
with (notes / f"{rank}.starts").open("a") as file:
    file.write("x")
crash_awkwardly("start")
subprocess.Popen(["sleep", "3600"], start_new_session=int(rank) % 2 == 0)  # A stray.
collective = join()
if options["--fault"] == "stop":
    # A handler would not run inside a collective, so the ranks then only compute.
    signal.signal(signal.SIGTERM, save)
    (notes / f"{rank}.listening").touch()
    collective = lambda: None  # noqa: E731
save_next = resume() if options["--fault"].startswith("spot") and rank == "0" else lambda: None
steps = int(options["--steps"])
for step in range(steps) if steps else itertools.count():
    if rank == options["--victim"] and step == int(options["--at"]):
        misbehave(options["--fault"])
    if step == int(options["--at"]):
        crash_awkwardly("step")
    collective()
    save_next()
    time.sleep(0.01)
crash_awkwardly("end")
(notes / f"{rank}.done").touch()
if options["--engine"] == "torch":
    sys.modules["torch.distributed"].destroy_process_group()
