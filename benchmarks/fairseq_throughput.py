"""Our training speed against plain fairseq-train's: fairseq_throughput.py MULTI30K_FOLDER [ROUNDS].

Both sides run in the image, on one data-bin with the same flags, so they make the same updates.
The clock runs between the log lines of two steps. An epoch ends between them, so a validation
and a checkpoint are included. The sides take turns to go first. `train` tunes glibc's allocator,
so a third side, "tuned", gives fairseq-train the same settings: against it, only the loops differ.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from multi30k import FLAGS, IMAGE, TEXT_OPTIONS, job_command

from trainshed.dispatch.defaults import KEEP_FREED_MEMORY

TARGET = 0.98
FIRST_STEP = 10
LAST_STEPS = {1: 300, 2: 150}
"""By the number of processes."""
PREPARE = """
for split in train valid; do for side in de en; do
    sacremoses -q -l $side tokenize -a </text/$split.$side >/tmp/$split.tok.$side
done; done
cat /tmp/train.tok.* | subword-nmt learn-bpe -s {bpe-operations} >/tmp/codes
for split in train valid; do for side in de en; do
    subword-nmt apply-bpe -c /tmp/codes </tmp/$split.tok.$side >/tmp/$split.$side
done; done
fairseq-preprocess -s de -t en --joined-dictionary --trainpref /tmp/train --validpref /tmp/valid \\
    --destdir /data
""".format_map(TEXT_OPTIONS)


def in_image(mounts: dict, *command, **variables) -> list:
    options = [f"--volume={source.resolve()}:{target}" for target, source in mounts.items()]
    options += [f"--env={name}={value}" for name, value in variables.items()]
    options += ["--network=none", "--shm-size=2g", "--env=OMP_NUM_THREADS=1"]
    options += ["--hostname=localhost"]  # torchrun waits for ever for its own name to resolve.
    return ["docker", "run", "--rm", *options, "--env=GLOO_SOCKET_IFNAME=lo", IMAGE, *command]


def plain_command(data: Path, flags: dict, processes: int, **variables) -> list:
    arguments = [
        f"--{key}" if value is True else f"--{key}={value}" for key, value in flags.items()
    ]
    command = ["fairseq-train", "/data", "--cpu", "--log-format=simple", *arguments]
    if processes > 1:
        launcher = ["torchrun", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"]
        command = [*launcher, "--no-python", *command, "--distributed-backend=gloo"]
    return in_image({"/data": data}, *command, **variables)


def measure(command: list, last_step: int) -> tuple[float, float]:
    """Updates a second, and the last loss, which shows whether the work was the same."""
    reached = {}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **output) as process:
        for line in process.stdout:
            step = re.search(r"metrics: step=(\d+)|train_inner.*num_updates=(\d+)", line)
            if step and (loss := re.search(r" loss=([\d.]+)", line)):
                reached[int(step[1] or step[2])] = time.monotonic(), float(loss[1])
    if process.returncode:
        sys.exit(f"{command} failed with {process.returncode}: {line}")
    (start, _), (end, loss) = reached[FIRST_STEP], reached[last_step]
    return (last_step - FIRST_STEP) / (end - start), loss


def compare(folder: Path, data: Path, processes: int, rounds: int) -> float:
    last_step = LAST_STEPS[processes]
    flags = FLAGS | {"max-update": last_step, "log-interval": FIRST_STEP}
    flags["distributed-world-size"] = processes
    speeds = {"ours": [], "plain": [], "tuned": []}
    for number in range(rounds):
        commands = {
            "plain": plain_command(data, flags, processes),
            "tuned": plain_command(data, flags, processes, **KEEP_FREED_MEMORY),
            "ours": job_command(folder / f"{processes}-{number}", data, flags | {"max-len-b": 2}),
        }
        for side in sorted(commands, reverse=number % 2):
            speed, loss = measure(commands[side], last_step)
            speeds[side].append(speed)
            print(
                f"{processes} processes, {side}: {speed:.3f} updates/s, loss {loss:.3f}", flush=True
            )
    ours, plain, tuned = map(statistics.median, speeds.values())
    print(f"{processes} processes, medians: ours {ours:.3f}, plain {plain:.3f}, tuned {tuned:.3f}")
    print(f"Ours / plain {ours / plain:.3f} (target {TARGET}), ours / tuned {ours / tuned:.3f}")
    return ours / plain


if __name__ == "__main__":
    rounds = int(sys.argv[2]) if sys.argv[2:] else 3
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data-bin")
        data.mkdir()
        mounts = {"/text": Path(sys.argv[1]), "/data": data}
        script = f"{PREPARE}chown -R {os.getuid()} /data"
        subprocess.run(in_image(mounts, "bash", "-ec", script), check=True, capture_output=True)
        ratios = [compare(Path(folder), data, processes, rounds) for processes in LAST_STEPS]
    sys.exit(min(ratios) < TARGET)
