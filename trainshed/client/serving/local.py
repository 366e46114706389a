"""Runs `serve` on this machine, in a container or as a process, for loopback only."""

import contextlib
import http.client
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from docker import DockerClient
from docker.errors import APIError, DockerException
from docker.types import DeviceRequest

from ...contract.archives import extract, is_archive
from ...contract.errors import JobError
from ...contract.layout import ROOT_VARIABLE, Layout
from ...contract.machine import count_gpus, visible_gpu
from ..handle import JobHandle
from ..jobfile.schema import DEFAULT_IMAGE
from ..local.containers import Container, NoEngine, connect, find_image
from ..local.lenders import bind
from ..terminal import say
from .trained import inherited_variables

HOST = "127.0.0.1"
_PORT_INSIDE = 8080
_STOP_SECONDS = 30
_LAST_LINES = 30


class Model(NamedTuple):
    layout: Layout
    image: str | None
    """The one that it was trained with, if that is known."""
    variables: Mapping[str, str]


class Server:
    def __init__(self, port: int, output: Iterable[bytes], show: Callable[[bytes], None]) -> None:
        self.port = port
        self._last_lines: deque[bytes] = deque(maxlen=_LAST_LINES)
        self._is_ready = threading.Event()
        self._reader = threading.Thread(target=self._read, args=(output, show), daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        """By its log, since another program on the port could answer a /ping."""
        while not self._is_ready.wait(0.05):
            if not self._reader.is_alive():
                raise self.ending()

    def wait(self) -> None:
        while self._reader.is_alive():
            time.sleep(0.2)

    def ending(self) -> JobError:
        lines = b"".join(self._last_lines).decode(errors="replace").splitlines() or ["no log"]
        return JobError(f"The server has ended. {lines[-1].removeprefix('trainshed: ')}")

    def post(self, body: bytes, headers: Mapping[str, str]) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection(HOST, self.port)
        connection.request("POST", "/invocations", body, dict(headers))
        return connection.getresponse()

    def _read(self, output: Iterable[bytes], show: Callable[[bytes], None]) -> None:
        with contextlib.suppress(DockerException, OSError, ValueError):  # It has been removed.
            for chunk in output:
                self._last_lines.append(chunk)
                show(chunk)
                if b"trainshed: Ready on port" in chunk:
                    self._is_ready.set()


@contextlib.contextmanager
def opened_model(text: str, find_job: Callable[[str], JobHandle]) -> Iterator[Model]:
    """From a run's folder, a job's name, a model's folder or its archive."""
    path = Path(text)
    with tempfile.TemporaryDirectory(prefix="trainshed-") as temporary:
        layout = Layout(Path(temporary))
        if path.is_file() and is_archive(path):
            extract(path, layout.model)
        elif path.is_dir() and not (path / "run.json").exists():
            if any(each.is_symlink() for each in path.rglob("*")):
                # As in the Hub's cache. In a container, the links would lead nowhere.
                shutil.copytree(path, layout.model, ignore_dangling_symlinks=True)
            else:
                layout.model.symlink_to(path.resolve())
        else:
            job = find_job(text)
            job.extract_model(layout.model)
            details = job.details()
            image = details.hardware.get("Image") or details.description.get("image")
            yield Model(layout, image, inherited_variables(job))
            return
        yield Model(layout, None, {})


@contextlib.contextmanager
def running(
    model: Model,
    engine: str,
    image: str | None,
    port: int,
    variables: Mapping[str, str],
    show: Callable[[bytes], None],
) -> Iterator[Server]:
    """It is ready on entering. `show` gets its log."""
    variables, client = {**model.variables, **variables}, None
    try:
        client = None if engine == "processes" else connect()
    except NoEngine as error:
        if engine == "docker" or image:
            raise
        say(f"{error.problem}, so the server is a local process.")
    if client:
        started = _container(client, model, image or _usual_image(client, model), port, variables)
    else:
        started = _process(model, port, variables)
    with started as output:
        server = Server(port, output, show)
        server.wait_until_ready()
        yield server


def _usual_image(client: DockerClient, model: Model) -> str:
    try:
        find_image(client, model.image or DEFAULT_IMAGE)
    except JobError:
        if model.image not in (None, DEFAULT_IMAGE):
            say(f"The job's image is not on this machine, so {DEFAULT_IMAGE} serves the model.")
        return DEFAULT_IMAGE
    return model.image or DEFAULT_IMAGE


@contextlib.contextmanager
def _container(
    client: DockerClient, model: Model, image: str, port: int, variables: Mapping[str, str]
) -> Iterator[Iterable[bytes]]:
    try:
        image_id = find_image(client, image)
    except JobError:
        raise JobError(
            f"The image {image} is not on this machine. Run `trainshed build`, docker pull it, "
            "or name another with --image."
        ) from None
    name = f"trainshed-serve-{secrets.token_hex(4)}"
    gpus = [visible_gpu(index, os.environ) for index in range(count_gpus(os.environ))]
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(client.networks.create(name).remove)
            container = client.containers.create(
                image_id,
                ["serve"],
                name=name,
                environment={**variables, "SAGEMAKER_BIND_TO_PORT": str(_PORT_INSIDE)},
                mounts=[bind(model.layout.model.resolve(), Layout().model, read_only=True)],
                network=name,
                ports={f"{_PORT_INSIDE}/tcp": (HOST, port)},
                device_requests=[DeviceRequest(device_ids=gpus, capabilities=[["gpu"]])]
                if gpus
                else None,
            )
            stack.callback(container.remove, force=True, v=True)
            container.start()
        except APIError as error:
            if "executable file not found" in str(error.explanation):
                raise JobError(
                    f"The image {image} has no `serve`. Build it again, or give --image."
                ) from None
            raise JobError(f"Docker could not start the server: {error.explanation}") from None
        stack.callback(container.stop, timeout=_STOP_SECONDS)
        yield Container(container).output()


@contextlib.contextmanager
def _process(model: Model, port: int, variables: Mapping[str, str]) -> Iterator[Iterable[bytes]]:
    environment = {
        **os.environ,
        **variables,
        ROOT_VARIABLE: str(model.layout.root),
        "SAGEMAKER_BIND_TO_PORT": str(port),
        "TRAINSHED_BIND_TO_HOST": HOST,
        # A model's requirements must not change the Python that this command is installed in.
        "PIP_TARGET": str(model.layout.root / "packages"),
    }
    path = [environment["PIP_TARGET"], environment.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    with subprocess.Popen(
        [sys.executable, "-m", "trainshed.serve.main"],
        cwd=model.layout.root,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            yield process.stdout or ()
        finally:
            process.terminate()
            process.wait()
