"""Containers that wait, idle, so that Docker's own start is not in any figure."""

import contextlib
import json
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.aws import OFFLINE

OURS = "trainshed:cpu-torch"
TOOLKIT = "trainshed-benchmark:toolkit"
# It waits for the common start, and reports the end, the exit code and the largest process.
STOPWATCH = """
import json, os, subprocess, sys, time
time.sleep(max(0, float(sys.argv[1]) - time.time()))
with open("/opt/ml/log", "wb") as log:
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[2:], stdout=log, stderr=log).pid, 0)
print(json.dumps([time.time(), os.waitstatus_to_exitcode(status), usage.ru_maxrss / 1024]))
"""


def docker(*arguments):
    command = ["docker", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def write_job(root, host, hosts, hyperparameters, script, interface="eth0"):
    config = root / "input" / "config"
    config.mkdir(parents=True, exist_ok=True)
    resource = {"current_host": host, "hosts": hosts, "network_interface_name": interface}
    sent = {"sagemaker_program": "main.py", **hyperparameters}
    (config / "resourceconfig.json").write_text(json.dumps(resource))
    (config / "hyperparameters.json").write_text(
        json.dumps({k: json.dumps(v) for k, v in sent.items()})
    )
    (config / "inputdataconfig.json").write_text("{}")
    for name in ("code", "model", "output"):
        (root / name).mkdir(exist_ok=True)
    if script is not None:
        (root / "code" / "main.py").write_text(script)


class Stage:
    def __init__(self, containers, roots):
        self.containers, self.roots = containers, roots

    def begin(self, commands):
        self.began = time.time() + 0.7
        stopwatch = ["python", "-S", "-c", STOPWATCH, str(self.began)]
        self._running = [
            subprocess.Popen(["docker", "exec", name, *stopwatch, *command], stdout=subprocess.PIPE)
            for name, command in zip(self.containers, commands, strict=True)
        ]

    def end_of(self, index, exit_code=0):
        """When the host's command ended, and its peak memory in MiB."""
        moment, code, memory = json.loads(self._running[index].communicate(timeout=300)[0])
        assert code == exit_code, (code, (self.roots[index] / "log").read_text()[-3000:])
        return moment, memory

    def time(self, *commands):
        self.begin(commands)
        moments, memories = zip(*map(self.end_of, range(len(commands))), strict=True)
        return max(moments) - self.began, max(memories)


@contextlib.contextmanager
def stage(image, count, hyperparameters, script, variables=None):
    """With `variables`, the one container is on this machine's loopback."""
    network, containers = f"trainshed-benchmark-{secrets.token_hex(4)}", []
    hosts = [f"algo-{number + 1}" for number in range(count)] if not variables else ["localhost"]
    docker("network", "create", "--internal", network)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for host in hosts:
                write_job(Path(folder, host), host, hosts, hyperparameters, script)
                options = (
                    ["--network=host"]
                    if variables
                    else [f"--network={network}", f"--network-alias={host}"]
                )
                options += ["--dns-opt=timeout:1", "--dns-opt=attempts:1", "--init", "--detach"]
                options += [f"--env={k}={v}" for k, v in (OFFLINE | (variables or {})).items()]
                options += [f"--volume={Path(folder, host)}:/opt/ml"]
                containers.append(docker("run", *options, image, "sleep", "3600"))
            yield Stage(containers, [Path(folder, host) for host in hosts])
        finally:
            for container in containers:
                docker("rm", "--force", container)
            docker("network", "rm", network)
