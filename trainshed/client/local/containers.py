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
from .channel_folders import read_only_folders
from .data_mounts import DataMounts, bind
from .folder import RunFolder

LABEL = "trainshed.run"
# torch looks up names that do not exist, and by default each takes 10 s to fail without a network.
_DNS_OPTIONS = ["timeout:1", "attempts:1"]
_RUN_FOLDER = Path("/run-folder")


class Container:
    def __init__(self, container: Any) -> None:
        self._container = container

    def output(self) -> Iterator[bytes]:
        yield from self._container.logs(stream=True, follow=True)

    def wait(self) -> int:
        return int(self._container.wait()["StatusCode"])

    def stop(self) -> None:
        self._signal("SIGTERM")

    def kill(self) -> None:
        self._signal("SIGKILL")

    def freeze(self) -> None:
        with contextlib.suppress(APIError):
            self._container.pause()

    def kill_worker(self, pid: int) -> None:
        with contextlib.suppress(APIError):
            self._container.exec_run(["sh", "-c", f"kill -9 {pid:d}"])

    def _signal(self, name: str) -> None:
        with contextlib.suppress(APIError):  # It has already ended.
            self._container.kill(name)


class AgentContainer(Container):
    def __init__(self, container: Any) -> None:
        super().__init__(container)
        self._input = container.attach_socket(params={"stdin": 1, "stream": 1})
        container.start()

    def close_input(self) -> None:
        connection = socket.socket(fileno=os.dup(self._input.fileno()))
        with connection, contextlib.suppress(OSError):  # It has already ended.
            connection.shutdown(socket.SHUT_RDWR)


class NoEngine(JobError):
    def __init__(self, problem: str, cause: Exception) -> None:
        super().__init__(f"{problem}: {cause}")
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
            "Build it with ./build.sh, docker pull it, or name another with --set image=NAME."
        ) from None


class Containers:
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
        labelled: dict[str, Any] = {"label": f"{LABEL}={folder.path}"}
        if left := self._client.containers.list(filters=labelled, sparse=True):
            raise folder.in_use("stop it: docker stop " + " ".join(each.short_id for each in left))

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

    def start_agent(self, rehearsal: Rehearsal, folder: RunFolder) -> AgentContainer:
        """In a container, since this user may not touch the files and folders that root makes."""
        synced = (path.relative_to(folder.path) for path in folder.synced(rehearsal.hosts))
        try:
            container = self._client.containers.create(
                self._image,
                ["-I", "-c", inspect.getsource(sync_agent), *map(str, synced)],
                entrypoint="python3",
                name=f"{self._name}-agent",
                labels={LABEL: str(folder.path)},
                mounts=[bind(folder.path, _RUN_FOLDER)],
                working_dir=str(_RUN_FOLDER),
                user="0",
                network_mode="none",
                stdin_open=True,
            )
            self._containers.append(container)
            return AgentContainer(container)
        except APIError as error:
            raise JobError(
                f"Docker could not start the checkpoints' agent: {error.explanation}"
            ) from None

    def start(self, rehearsal: Rehearsal, folder: RunFolder, host: str) -> Container:
        inside, outside = Layout(), folder.layout(host)
        mounts = [bind(outside.root, inside.root), bind(outside.checkpoints, inside.checkpoints)]
        assert self._data
        mounts += self._data.for_host_with(rehearsal.channels_of(host))
        for channel in read_only_folders(rehearsal, host, outside):
            if channel.name not in self._data.channels:
                mounts.append(bind(channel, inside.data / channel.name, read_only=True))
        gpus = [visible_gpu(index, os.environ) for index in rehearsal.gpus_of(host)]
        try:
            self._network = self._network or self._client.networks.create(
                self._name, labels={LABEL: str(folder.path)}
            )
            container = self._client.containers.create(
                self._image,
                ["train"],
                name=f"{self._name}-{host}",
                hostname=host,
                labels={LABEL: str(folder.path)},
                environment=rehearsal.environment(),
                mounts=mounts,
                network=self._name,
                networking_config={
                    self._name: self._client.api.create_endpoint_config(aliases=[host])
                },
                dns_opt=_DNS_OPTIONS,
                # Only a ceiling. Docker's 64 MB kills data loaders.
                shm_size=self._info["MemTotal"] // 2,
                device_requests=[DeviceRequest(device_ids=gpus, capabilities=[["gpu"]])]
                if gpus
                else None,
            )
            self._containers.append(container)
            container.start()
        except APIError as error:
            hint = "\nTo run without GPUs, set CUDA_VISIBLE_DEVICES to nothing." if gpus else ""
            raise JobError(f"Docker could not start {host}: {error.explanation}{hint}") from None
        return Container(container)

    def clean_up(self, folder: RunFolder) -> None:
        containers, network = self._containers, self._network
        self._containers, self._network = [], None
        for container in containers:
            with contextlib.suppress(DockerException):
                container.remove(force=True, v=True)
        if network:
            with contextlib.suppress(DockerException):
                network.remove()
        # The job ran as root, as on SageMaker. A rootless engine has already mapped that to us.
        if _has_foreign_files(folder.path):
            self._client.containers.run(
                self._image,
                ["-hR", f"{os.getuid()}:{os.getgid()}", str(_RUN_FOLDER)],
                entrypoint="chown",
                user="0",
                mounts=[bind(folder.path, _RUN_FOLDER)],
                network_mode="none",
                remove=True,
            )


def _has_foreign_files(folder: Path) -> bool:
    return any(
        Path(parent, name).lstat().st_uid != os.getuid()
        for parent, folders, files in os.walk(folder)
        for name in folders + files
    )
