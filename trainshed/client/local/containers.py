"""Hosts as Docker containers on a network of their own."""

import contextlib
import inspect
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException
from docker.types import DeviceRequest, Mount

from ...contract.errors import JobError
from ...contract.layout import Layout
from ...contract.machine import count_gpus, visible_gpu
from ..jobfile.job_file import JobFile
from ..jobfile.rehearsal import Rehearsal, container_rehearsal
from . import sync_agent
from .folder import RunFolder
from .lenders import DataMounts, bind

LABEL = "trainshed.run"
# torch looks up names that do not exist, and by default each takes 10 s to fail without a network.
_DNS_OPTIONS = ["timeout:1", "attempts:1"]
_RUN_FOLDER = Path("/run-folder")


class Container:
    def __init__(self, container: Any, its_input: Any = None) -> None:
        self._container, self._input = container, its_input

    def output(self) -> Iterator[bytes]:
        """Both streams, in chunks, until it ends."""
        yield from self._container.logs(stream=True, follow=True)

    def wait(self) -> int:
        return int(self._container.wait()["StatusCode"])

    def stop(self) -> None:
        with contextlib.suppress(APIError):  # It has already ended.
            self._container.kill("SIGTERM")

    def kill(self) -> None:
        with contextlib.suppress(APIError):
            self._container.kill("SIGKILL")

    def freeze(self) -> None:
        with contextlib.suppress(APIError):
            self._container.pause()

    def kill_worker(self, pid: int) -> None:
        """`pid` is as the host itself sees it."""
        with contextlib.suppress(APIError):
            self._container.exec_run(["sh", "-c", f"kill -9 {pid:d}"])

    def close_input(self) -> None:
        """The agent's cue to finish. This command's end gives it too, so none is left behind."""
        connection = socket.socket(fileno=os.dup(self._input.fileno()))
        with connection, contextlib.suppress(OSError):  # It has already ended.
            connection.shutdown(socket.SHUT_RDWR)


class NoEngine(JobError):
    def __init__(self, problem: str, cause: Exception) -> None:
        remedy = "Check that `docker info` works, or run without Docker: --engine processes."
        super().__init__(f"{problem}: {cause}\n{remedy}")
        self.problem = problem


def connect() -> docker.DockerClient:
    try:
        client = docker.from_env()
        client.ping()
    except (DockerException, OSError) as error:
        problem = "No Docker engine answers"
        if "Permission" in str(error):
            problem = "This user may not use the Docker engine"
        raise NoEngine(problem, error) from None
    return client


def find_image(client: docker.DockerClient, name: str) -> str:
    """Its id, which stays the same if the name is given to another meanwhile."""
    try:
        return str(client.images.get(name).id)
    except APIError:
        raise JobError(
            f"The image {name} is not on this machine. "
            "Run `trainshed build`, docker pull it, or name another with --set image=NAME."
        ) from None


class Containers:
    name = "docker"

    def __init__(self) -> None:
        self._client = connect()
        self._info = self._client.info()
        self._name = f"trainshed-{secrets.token_hex(4)}"
        self._network: Any = None
        self._containers: list[Any] = []
        self._image = ""
        self._data: DataMounts | None = None

    def rehearse(self, file: JobFile) -> Rehearsal:
        self._image = find_image(self._client, file.image)
        return container_rehearsal(file, self._info["NCPU"], count_gpus(os.environ))

    def check_idle(self, folder: RunFolder) -> None:
        """Refuses a folder whose hosts have outlived the command that started them."""
        if left := self.running_in(folder).values():
            raise folder.in_use("stop it: docker stop " + " ".join(left))

    def running_in(self, folder: RunFolder) -> dict[str, str]:
        """The ids of the run's containers, by their names, which end in their hosts'."""
        labelled: dict[str, Any] = {"label": f"{LABEL}={folder.path}"}
        found = self._client.containers.list(filters=labelled, sparse=True)
        return {each.attrs["Names"][0]: each.short_id for each in found}

    def lender(self, folder: RunFolder) -> DataMounts:
        self._data = DataMounts(folder.channel_changes, self._can_mount)
        return self._data

    def _can_mount(self, mounts: list[Mount]) -> bool:
        try:
            with contextlib.ExitStack() as stack:
                trial = self._client.containers.create(
                    self._image, entrypoint="true", mounts=mounts, network_mode="none"
                )
                stack.callback(trial.remove, force=True, v=True)
                trial.start()
        except APIError:
            return False
        return True

    def start_agent(self, rehearsal: Rehearsal, folder: RunFolder) -> Container:
        """In a container, since this user may not touch the files and folders that root makes."""
        synced = (path.relative_to(folder.path) for path in folder.synced(rehearsal.hosts))
        with _starting("the checkpoints' agent"):
            container = self._create(
                "agent",
                folder,
                command=["-I", "-c", inspect.getsource(sync_agent), *map(str, synced)],
                stdin_open=True,
                **_as_root_in(folder, "python3"),
            )
            its_input = container.attach_socket(params={"stdin": 1, "stream": 1})
            container.start()
        return Container(container, its_input)

    def start(self, rehearsal: Rehearsal, folder: RunFolder, host: str) -> Container:
        job = {"command": ["train"], "environment": rehearsal.environment()}
        container = self.create_host(rehearsal, folder, host, **job)
        hint = "\nTo run without GPUs, set CUDA_VISIBLE_DEVICES to nothing."
        with _starting(host, hint if rehearsal.gpus_of(host) else ""):
            container.start()
        return Container(container)

    def create_host(self, rehearsal: Rehearsal, folder: RunFolder, host: str, **job: Any) -> Any:
        """`job` has Docker's options for what the host is to run."""
        inside, outside = Layout(), folder.layout(host)
        mounts = [bind(outside.root, inside.root), bind(outside.checkpoints, inside.checkpoints)]
        assert self._data
        mounts += self._data.for_host_with(rehearsal.channels_of(host))
        for name in rehearsal.read_only_channels(host):
            if name not in self._data.channels:
                mounts.append(bind(outside.data / name, inside.data / name, read_only=True))
        gpus = [visible_gpu(index, os.environ) for index in rehearsal.gpus_of(host)]
        devices = [DeviceRequest(device_ids=gpus, capabilities=[["gpu"]])] if gpus else None
        endpoint = self._client.api.create_endpoint_config(aliases=[host])
        with _starting(host):
            if not self._network:
                labels = {LABEL: str(folder.path)}
                self._network = self._client.networks.create(self._name, labels=labels)
            return self._create(
                host,
                folder,
                hostname=host,
                mounts=mounts,
                network=self._name,
                networking_config={self._name: endpoint},
                dns_opt=_DNS_OPTIONS,
                # Only a ceiling. Docker's 64 MB kills data loaders.
                shm_size=self._info["MemTotal"] // 2,
                device_requests=devices,
                **job,
            )

    def clean_up(self, folder: RunFolder) -> None:
        """Ends and removes all that was started, and gives the run's files to the caller."""
        containers, network = self._containers, self._network
        self._containers, self._network = [], None
        for container in containers:
            with contextlib.suppress(DockerException):
                container.remove(force=True, v=True)
        if network:
            with contextlib.suppress(DockerException):
                network.remove()
        # The job ran as root, as on SageMaker. A rootless engine has already mapped that to us.
        if any(path.lstat().st_uid != os.getuid() for path in folder.path.rglob("*")):
            arguments = ["-hR", f"{os.getuid()}:{os.getgid()}", str(_RUN_FOLDER)]
            options = _as_root_in(folder, "chown")
            self._client.containers.run(self._image, arguments, remove=True, **options)

    def _create(self, role: str, folder: RunFolder, **options: Any) -> Any:
        name, labels = f"{self._name}-{role}", {LABEL: str(folder.path)}
        container = self._client.containers.create(self._image, name=name, labels=labels, **options)
        self._containers.append(container)
        return container


def _as_root_in(folder: RunFolder, program: str) -> dict[str, Any]:
    place = {"mounts": [bind(folder.path, _RUN_FOLDER)], "working_dir": str(_RUN_FOLDER)}
    return {"entrypoint": program, "user": "0", "network_mode": "none", **place}


@contextlib.contextmanager
def _starting(what: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise JobError(f"Docker could not start {what}: {error.explanation}{hint}") from None
