"""Runs jobs with a random fault at a random moment: soak.py [JOBS] [FIRST].

Job number N is the same every time. The hosts are `train` processes on loopback, so run this where
mpirun and torch are, such as in the image. It exits with 1 if any job hung, falsely succeeded,
gave a wrong cause, lost work or left a process behind.
"""

import collections
import contextlib
import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agent import Agent

from trainshed.checkpoints.retention import MOST_KEPT
from trainshed.contract.machine import free_port
from trainshed.supervise.process.tree import is_alive

PATIENCE = 120
FROM_INSIDE = {
    # The exit code, and what the reason's first line must hold.
    "raise": (1, "ValueError: the planted error"),
    "exit": (7, "exited with 7"),
    "segfault": (139, "SIGSEGV"),
    "crash once": (0, None),
    "crash often": (0, None),
    "none": (0, None),
}
SPOT = ("spot with a signal", "spot without one")
FROM_OUTSIDE = ("stop", "crash always", "kill rank", "kill host", "freeze host", *SPOT)
"""A job that always crashes is stopped in the midst of its restarts."""
FAULTS = (*FROM_INSIDE, "hang", *FROM_OUTSIDE, "stop")
RESTARTS = {"crash once": 1, "crash often": 3, "crash always": 1000}
WORKER = 'worker.py "$@"'
WRAPPERS = {
    "a shell": f"set -e\npython {WORKER}",
    "tee": f"set -e\nexec > >(tee -a log) 2>&1\npython {WORKER}",
    "a trap": f"set -e\ntrap 'kill $!; wait; exit 143' TERM\npython {WORKER} &\nwait $!",
    "a launcher": f"set -e\npython launcher.py {WORKER}",
    "torchrun": f"set -e\ntorchrun --master_port 29617 --nproc_per_node 2 {WORKER}",
}
LAUNCHER = "import subprocess, sys\nsubprocess.run([sys.executable, *sys.argv[1:]], check=True)\n"


class Broken(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Broken(problem)


def wait_until(condition, what, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        require(time.monotonic() < deadline, what)
        time.sleep(0.005)


class Job:
    def __init__(self, number, folder):
        dice = random.Random(number)
        self.number, self.folder = number, folder
        self.fault = FAULTS[number % len(FAULTS)]
        has_peers = self.fault in ("hang", "kill host", "freeze host")
        engines = ["mpi", "mpi", "torch"] + ["none"] * (self.fault != "hang")
        self.engine = dice.choice(engines)
        self.hosts = [f"127.0.0.{n + 1}" for n in range(dice.randint(1 + has_peers, 3))]
        self.each = 1 if self.engine == "none" or len(self.hosts) == 3 else dice.randint(1, 2)
        self.wrapper = dice.choice([*WRAPPERS, None, None])
        if self.wrapper == "torchrun" and (has_peers or self.fault == "kill rank"):
            self.wrapper = "a launcher"
        if self.wrapper == "torchrun":
            self.engine, self.hosts, self.each = "torch", self.hosts[:1], 2
        self.ranks = range(len(self.hosts) * self.each)
        self.victim = dice.choice(self.ranks)
        self.victims_host = self.victim // self.each
        self.step = dice.randrange(20)
        # From before the hosts have met to well into the steps.
        self.moment = dice.random() ** 2 * (6 if self.engine == "torch" else 1.5)
        self.trains = []

    def __str__(self):
        shape = f"{self.engine}, {len(self.hosts)}x{self.each}, under {self.wrapper or 'nothing'}"
        return f"{self.fault} at rank {self.victim} ({shape})"

    def start(self, is_second_life=False):
        has_own_launcher = self.wrapper == "torchrun"
        sent = {
            "sagemaker_program": "run.sh" if self.wrapper else "worker.py",
            "sagemaker_mpi_enabled": self.engine == "mpi",
            "sagemaker_torch_distributed_enabled": self.engine == "torch" and not has_own_launcher,
            "trainshed_processes_per_host": 1 if has_own_launcher else self.each,
            "trainshed_link_port": free_port(),
            "trainshed_start_timeout": 5,
            "trainshed_silence_timeout": 4,
            "trainshed_hang_timeout": 3,
            "trainshed_max_restarts": RESTARTS.get(self.fault, 0),
            "engine": self.engine,
            "fault": self.fault,
            "notes": str(self.folder),
            "victim": self.victim,
            "at": self.step,
            "steps": 0 if self.fault in FROM_OUTSIDE and not is_second_life else 20,
        }
        for host in self.hosts:
            config, code = self.folder / host / "input" / "config", self.folder / host / "code"
            config.mkdir(parents=True)
            code.mkdir()
            shutil.copy(Path(__file__).with_name("worker.py"), code)
            (code / "launcher.py").write_text(LAUNCHER)
            if self.wrapper:
                went_on = shlex.quote(str(self.folder / "went-on"))
                script = f"#!/bin/bash\n{WRAPPERS[self.wrapper]}\ntouch {went_on}\n"
                (code / "run.sh").write_text(script)
            resource = {"current_host": host, "hosts": self.hosts, "network_interface_name": "lo"}
            (config / "resourceconfig.json").write_text(json.dumps(resource))
            (config / "hyperparameters.json").write_text(json.dumps(sent))
            (config / "inputdataconfig.json").write_text("{}")
            variables = {
                "SAGEMAKER_BASE_DIR": str(code.parent),
                "OMPI_MCA_mpi_yield_when_idle": "1",
            }
            with (self.folder / f"{host}.log").open("w") as log:
                train = subprocess.Popen(
                    ["train"], env=os.environ | variables, stdout=log, stderr=log
                )
            self.trains.append(train)

    def log(self, index):
        return (self.folder / f"{self.hosts[index]}.log").read_text(errors="replace")

    def inflict(self):
        wait_until(lambda: all(map(self.log, range(len(self.hosts)))), "a host did not start")
        train = self.trains[self.victims_host]
        if self.fault == "kill rank":
            pattern = rf"rank {self.victim} as process (\d+)"
            wait_until(lambda: re.search(pattern, self.log(self.victims_host)), "no rank started")
        time.sleep(self.moment)
        self.listening = [path.stem for path in self.folder.glob("*.listening")]
        if self.fault == "kill rank":
            os.kill(int(re.search(pattern, self.log(self.victims_host))[1]), signal.SIGKILL)
        elif self.fault in ("stop", "crash always"):
            train.terminate()
        else:
            train.send_signal(signal.SIGKILL if self.fault == "kill host" else signal.SIGSTOP)

    def interrupt(self):
        """Takes all hosts away under a live sync agent, and starts new ones from what it saved."""
        bucket, disk = self.folder / "bucket", self.folder / self.hosts[0] / "checkpoints"
        agent = Agent(disk, bucket, self.number)
        try:
            wait_until(lambda: agent.newest_whole, "no checkpoint reached the bucket")
            time.sleep(self.moment)
            for train in self.trains:
                train.terminate() if self.fault == "spot with a signal" else train.kill()
            wait_until(lambda: not self.leftovers(), "the interrupted job hung")
        finally:
            agent.end()
        require(not agent.has_lost_all, "the bucket was left without a whole checkpoint")
        require(agent.most_on_disk <= MOST_KEPT + 2, "checkpoints piled up on the disk")
        self.end()
        self.trains = []
        for note in (*self.folder.glob("*.starts"), self.folder / "went-on"):
            note.unlink(missing_ok=True)
        for host in self.hosts:
            shutil.rmtree(self.folder / host)
            shutil.copytree(bucket, self.folder / host / "checkpoints")
        self.start(is_second_life=True)
        resumed = self.folder / "resumed"
        wait_until(lambda: self.trains[0].poll() is not None, "it hung")
        require(resumed.exists(), "it did not resume")
        step, total = map(int, resumed.read_text().split())
        require(step == agent.newest_whole and total == sum(range(step + 1)), "it resumed wrongly")

    def check(self):
        takes_host = self.fault in ("kill host", "freeze host")
        living = [i for i in range(len(self.hosts)) if not (takes_host and i == self.victims_host)]
        wait_until(lambda: all(self.trains[i].poll() is not None for i in living), "it hung")
        self.end()
        host = self.hosts[self.victims_host]
        place = f"{host}, rank {self.victim}]"
        exit_code, *words = {
            **{fault: (code, word, place) for fault, (code, word) in FROM_INSIDE.items()},
            "hang": (255, f"Rank {self.victim} on {host} is in misbehave"),
            "stop": (143,),
            **dict.fromkeys(SPOT, (0,)),
            "crash always": (1, "OSError: the planted error", place),
            "kill rank": (137, "SIGKILL", place),
        }.get(self.fault, (255, f"Host {host} "))
        if self.fault == "crash always" and self.trains[0].returncode == 143:
            exit_code = 143  # Unless the stop came after a crash, which is then the verdict.
        if self.wrapper in ("a launcher", "torchrun") and self.fault in ("exit", "segfault"):
            exit_code = 1  # The launcher's own.
        for index in living:
            output, code = self.folder / self.hosts[index] / "output", self.trains[index].returncode
            require(code == exit_code, f"exit code {code}")
            require((output / "success").exists() == (code == 0), "the success file is wrong")
            require(
                (output / "failure").exists() == (code not in (0, 143)), "the failure file is wrong"
            )
            if code not in (0, 143):
                headline = (output / "failure").read_text().splitlines()[0]
                require(all(word in headline for word in words), f"wrong cause: {headline}")
        if exit_code == 0:
            require(len(list(self.folder.glob("*.done"))) == len(self.ranks), "false success")
        require(not list(self.folder.glob("*.twice")), "a rank ran twice at once")
        starts = [len(path.read_text()) for path in self.folder.glob("*.starts")]
        require(max(starts, default=0) <= RESTARTS.get(self.fault, 0) + 1, "too many starts")
        if self.fault == "stop":
            require(not (self.folder / "went-on").exists(), "the shell went on after the stop")
        for rank in self.listening if self.fault == "stop" else []:
            require((self.folder / f"{rank}.saved").exists(), f"rank {rank} did not save")
            require((self.folder / f"{rank}.stops").read_text() == "x", "two signals")
        wait_until(lambda: not self.leftovers(), "a process was left behind", patience=5)

    def leftovers(self):
        mark, found = f"SAGEMAKER_BASE_DIR={self.folder}/".encode(), []
        for file in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if mark in file.read_bytes() and is_alive(int(file.parent.name)):
                    found.append(int(file.parent.name))
        return found

    def end(self):
        for train in self.trains:
            train.kill()
            train.wait()


def run(number):
    with tempfile.TemporaryDirectory() as folder:
        job, began, problem = Job(number, Path(folder)), time.monotonic(), None
        try:
            job.start()
            if job.fault in SPOT:
                job.interrupt()
            elif job.fault in FROM_OUTSIDE:
                job.inflict()
            job.check()
        except Broken as error:
            problem = str(error)
            for index in range(len(job.hosts)):
                print(f"--- {job.hosts[index]}\n{job.log(index)[-3000:]}")
        finally:
            job.end()
            for pid in job.leftovers():  # Only this job's own processes carry its folder's name.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    print(
        f"{number}: {job}: {problem or 'as promised'}, {time.monotonic() - began:.1f} s", flush=True
    )
    return problem


if __name__ == "__main__":
    jobs, first = (int(word) for word in [*sys.argv[1:], *["200", "0"][len(sys.argv) - 1 :]])
    problems = collections.Counter(filter(None, map(run, range(first, first + jobs))))
    print(f"{jobs - problems.total()} of {jobs} jobs ended as promised. {dict(problems) or ''}")
    sys.exit(bool(problems))
