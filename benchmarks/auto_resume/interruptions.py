"""Interrupts a job at random moments, in containers, and compares it with an unbroken run.

    interruptions.py JOB.yaml --count 10 [options of `trainshed run`]

In turn, the last host is told to stop, or all hosts get SIGKILL. The job then runs again on new
hosts. It must print one line that matches --step for each step, and export .npz or .safetensors.
"""

import argparse
import io
import random
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import docker
import numpy as np
import safetensors.numpy

TRAINSHED = Path(sys.executable).with_name("trainshed")
PATIENCE = 600
BEGINS = re.compile(
    r"auto_resume: .* (?:starts from the beginning|(?:resumes|finished) at step (\d+))"
)
SAVED = re.compile(r"auto_resume: .* saved step (\d+)")


class Run:
    def __init__(self, options, folder, *settings):
        self.folder, self._log = folder, folder.with_suffix(".log")
        command = [TRAINSHED, "run", options.job, "--engine=docker", "--output", folder]
        command += [*options.rest, *settings]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def await_line(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not re.search(pattern, self._log.read_text()):
            assert self.process.poll() is None and time.monotonic() < deadline, f"See {self._log}"
            time.sleep(0.02)

    def hosts(self, client):
        """This run's containers, in the order of their hosts."""
        found = {}
        for container in client.containers.list(ignore_removed=True):
            for mount in container.attrs["Mounts"]:
                is_ours = Path(mount.get("Source", "")).parent == self.folder / "hosts"
                if is_ours and mount["Destination"] == "/opt/ml":
                    found[mount["Source"]] = container
        return [found[source] for source in sorted(found)]

    def end(self):
        """Its exit code, and the first host's log. A hang raises TimeoutExpired."""
        try:
            code = self.process.wait(PATIENCE)
        finally:
            self.process.terminate()
        return code, (self.folder / "logs/algo-1.log").read_text()


def weights_of(folder):
    if not (folder / "model.tar.gz").exists():
        return {}
    with tarfile.open(folder / "model.tar.gz") as archive:
        for name in archive.getnames():
            if name.endswith(".npz"):
                return dict(np.load(io.BytesIO(archive.extractfile(name).read())))
            if name.endswith(".safetensors") and "/" not in name:
                return safetensors.numpy.load(archive.extractfile(name).read())
    return {}


def interrupt(run, kind, cue, delay, client):
    run.await_line(BEGINS)
    hosts = run.hosts(client)
    run.await_line(cue)
    time.sleep(delay)
    if kind == "stop":
        hosts[-1].kill("SIGTERM")
    else:
        # Frozen first, or one host would see another go.
        for signal in ("pause", "kill"):
            for host in hosts:
                getattr(host, signal)()


def main(options):
    output, draw, client = options.output.resolve(), random.Random(options.seed), docker.from_env()
    code, log = Run(options, output / "unbroken", "--set=settings.auto_resume=false").end()
    expected, total = weights_of(output / "unbroken"), len(re.findall(options.step, log))
    assert code == 0 and expected and total, f"See {output}/unbroken.log"

    kinds = [("stop", "kill")[number % 2] for number in range(options.count)]
    saved = reached = 0
    for previous, kind in zip([None, *kinds], [*kinds, None], strict=True):
        run = Run(options, output / "broken", "--set=settings.checkpoint_every=0.3")
        if kind:
            # Some come while the fit is still being restored.
            cue = BEGINS if draw.random() < options.early else options.step
            interrupt(run, kind, cue, delay := draw.uniform(0, options.within), client)
        code, log = run.end()
        start = int(BEGINS.search(log)[1] or 0)
        assert start >= saved, f"Step {saved} was saved, but it resumed at {start}."
        assert previous != "stop" or start == reached, f"It stopped at {reached}, not at {start}."
        saved = max([start, *map(int, SAVED.findall(log))])
        reached = start + len(re.findall(options.step, log))
        if kind == "stop":
            assert code == 143 and not weights_of(run.folder), f"A stop ended with {code}."
        if kind:
            assert reached < total, "The job is too short for so many interruptions."
            print(
                f"{kind} after {delay:.2f} s: steps {start} to {reached}, saved {saved}", flush=True
            )
    assert code == 0 and reached == total, f"It ended with {code}, at step {reached} of {total}."
    found = weights_of(run.folder)
    difference = max(np.abs(found[name] - each).max() for name, each in expected.items())
    print(f"{options.count} interruptions in {total} steps. The weights differ by {difference:g}.")
    assert difference <= 1e-6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("job")
    parser.add_argument("--count", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--within", type=float, default=1.5, help="seconds after the first step")
    parser.add_argument("--early", type=float, default=0.15, help="the share that comes before it")
    parser.add_argument("--step", default=r"took a step|\{'loss': ")
    options, rest = parser.parse_known_args()
    options.rest, options.output = rest, Path(tempfile.mkdtemp(prefix="interruptions-"))
    print(f"The runs are in {options.output}")
    main(options)
