"""Starts our server or one of AWS's on loopback, for the folder ROOT/model.

AWS's need Java, and a folder made by

    pip install --no-deps --target TOOLKITS torchserve multi-model-server future \\
        sagemaker-inference sagemaker-pytorch-inference sagemaker-huggingface-inference-toolkit

They get the configuration that their toolkits write, but for the addresses. The toolkits' own
start-up process is left out, so their memory is a little less here than in AWS's images.
"""

import contextlib
import http.client
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from trainshed.contract.machine import free_port

OURS, TORCHSERVE, MMS, HUGGING_FACE = "trainshed", "TorchServe", "Multi Model Server", "HF toolkit"
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "unused",
    "AWS_SECRET_ACCESS_KEY": "unused",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "HF_HUB_OFFLINE": "1",
}
HANDLER_SERVICES = {
    TORCHSERVE: "{toolkits}/sagemaker_pytorch_serving_container/handler_service.py:handle",
    MMS: "sagemaker_inference.default_handler_service",
    HUGGING_FACE: "sagemaker_huggingface_inference_toolkit.handler_service",
}


class Server(NamedTuple):
    port: int
    process: subprocess.Popen
    log: Path

    def post(self, body, content_type="application/json", accept="application/json"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 180)) as link:
            link.request(
                "POST", "/invocations", body, {"Content-Type": content_type, "Accept": accept}
            )
            response = link.getresponse()
            return response.status, response.read()

    def memory(self):
        """In MiB: the sums of its processes' resident and proportional sizes."""
        sizes = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if self.process.pid in (os.getpgid(process.pid), process.ppid()):
                    sizes.append(process.memory_full_info())
        return sum(each.rss for each in sizes) / 2**20, sum(each.pss for each in sizes) / 2**20


@contextlib.contextmanager
def model_root(handler, weights=None):
    with tempfile.TemporaryDirectory() as root:
        model = Path(root, "model")
        shutil.copytree(weights, model) if weights else model.mkdir()
        if handler:
            (model / "code").mkdir()
            (model / "code" / "inference.py").write_text(handler)
        yield Path(root)


@contextlib.contextmanager
def running(name, root, toolkits=None, workers=1, batch_size=1, libraries=None):
    """`batch_size` is for TorchServe. `libraries` come before the environment's own."""
    port = free_port(random.randrange(20_000, 30_000))  # Multi Model Server takes none past 32,767.
    with tempfile.TemporaryDirectory() as scratch:
        path = [libraries] if name == OURS else [libraries, root / "model" / "code", toolkits]
        environment = {
            **os.environ,
            **OFFLINE,
            "SAGEMAKER_BASE_DIR": str(root),
            "SAGEMAKER_BIND_TO_PORT": str(port),
            "SAGEMAKER_MODEL_SERVER_WORKERS": str(workers),
            "TRAINSHED_BIND_TO_HOST": "127.0.0.1",
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // workers)),
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            **dict.fromkeys(("TMPDIR", "TEMP"), scratch),
        }
        command = [sys.executable, "-m", "trainshed.serve.main"]
        if name != OURS:
            command = _command(name, root, toolkits, Path(scratch), port, workers, batch_size)
        log = root / f"{name}.log"
        with log.open("wb") as file:
            options = {"stdout": file, "stderr": file, "cwd": scratch, "start_new_session": True}
            process = subprocess.Popen(command, env=environment, **options)
        try:
            yield Server(port, process, log)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM if name == OURS else signal.SIGKILL)
            process.wait()


def first_answer(server, *request):
    """AWS's servers answer /ping before the model has loaded, so this waits for a prediction."""
    deadline, answer = time.monotonic() + 180, None
    while time.monotonic() < deadline and server.process.poll() is None:
        with contextlib.suppress(ConnectionError):
            answer = server.post(*request)
            if answer[0] not in (404, 503):
                return answer
        time.sleep(0.2)
    raise SystemExit(f"No answer but {answer}:\n{server.log.read_text()[-3000:]}")


def _command(name, root, toolkits, scratch, port, workers, batch_size):
    is_torchserve = name == TORCHSERVE
    package = "sagemaker_pytorch_serving_container" if is_torchserve else "sagemaker_inference"
    defaults = toolkits / package / "etc"
    properties = {
        "default_workers_per_model": workers,
        "default_response_timeout": 60,
        "default_service_handler": HANDLER_SERVICES[name].format(toolkits=toolkits),
        "inference_address": f"http://127.0.0.1:{port}",
        "management_address": f"http://127.0.0.1:{port}",
        "vmargs": "-XX:-UseContainerSupport",
    }
    if is_torchserve:
        properties["metrics_address"] = f"http://127.0.0.1:{free_port()}"
        properties |= {"grpc_inference_port": free_port(), "grpc_management_port": free_port()}
    if batch_size > 1:
        properties["models"] = (
            f'{{"model": {{"1.0": {{"defaultVersion": true, "marName": "model.mar", '
            f'"minWorkers": {workers}, "maxWorkers": {workers}, "batchSize": {batch_size}, '
            f'"maxBatchDelay": 5, "responseTimeout": 60}}}}}}'
        )
    config = scratch / "config.properties"
    given = next(defaults.glob("default-*.properties")).read_text()
    config.write_text(given + "".join(f"\n{key}={value}" for key, value in properties.items()))
    module, flag = ("ts", "--ts-config") if is_torchserve else ("mms", "--mms-config")
    store = scratch / "store" if is_torchserve else Path("/")
    store.mkdir(exist_ok=True)
    return [
        *(sys.executable, "-m", f"{module}.model_server", "--start", "--foreground"),
        *("--model-store", store, flag, config, "--log-config", defaults / "log4j2.xml"),
        *("--models", f"model={root / 'model'}"),
    ]
