"""What each host of a local run is told, and the plan that it will make from that."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...contract.channels import parse_channels
from ...contract.cluster import parse_cluster
from ...contract.errors import JobError
from ...contract.hyperparameters import check_hyperparameters
from ...contract.job import Job
from ...contract.layout import Layout
from ...contract.machine import Machine
from ...contract.settings import read_settings
from ...dispatch.plan import Plan, make_plan
from ...dispatch.resume import VARIABLE
from .job_file import JobFile
from .schema import ChannelSource

_ONE_GROUP = "homogeneousCluster"


@dataclass(frozen=True)
class Rehearsal:
    file: JobFile
    hosts: Sequence[str]
    machine: Machine
    """As one host sees it: all the cores, which the hosts share, and its own part of the GPUs."""
    copies_channels: bool = False
    """Whether each host gets a copy of every file, however large."""

    @property
    def groups(self) -> dict[str, list[str]]:
        """Each instance group's hosts."""
        hosts, groups = iter(self.hosts), self.file.sagemaker.instance_groups.items()
        listed = {name: list(itertools.islice(hosts, group.hosts)) for name, group in groups}
        return listed or {_ONE_GROUP: list(self.hosts)}

    def group_of(self, host: str) -> str:
        return next(name for name, hosts in self.groups.items() if host in hosts)

    def channels_of(self, host: str) -> dict[str, ChannelSource]:
        group, channels = self.group_of(host), self.file.channels.items()
        return {name: each for name, each in channels if not each.groups or group in each.groups}

    def read_only_channels(self, host: str) -> list[str]:
        return [name for name, channel in self.channels_of(host).items() if channel.is_read_only]

    def share_of(self, host: str, channel: str, files: Mapping[str, Path]) -> Mapping[str, Path]:
        if not self.file.channels[channel].sharded:
            return files
        readers = [each for each in self.hosts if channel in self.channels_of(each)]
        return dict(list(files.items())[readers.index(host) :: len(readers)])

    def resource_config(self, host: str) -> dict[str, Any]:
        instance_type = "local_gpu" if self.machine.gpus else "local"
        return {
            "current_host": host,
            "hosts": list(self.hosts),
            "network_interface_name": self.machine.interfaces[-1],
            "current_instance_type": instance_type,
            "current_group_name": self.group_of(host),
            "instance_groups": [
                {"instance_group_name": name, "instance_type": instance_type, "hosts": hosts}
                for name, hosts in self.groups.items()
            ],
        }

    def input_data_config(self, host: str) -> dict[str, Any]:
        return {
            name: {
                "TrainingInputMode": channel.mode,
                "S3DistributionType": channel.distribution_type,
                "RecordWrapperType": channel.record_wrapper,
                **({"ContentType": channel.content_type} if channel.content_type else {}),
            }
            for name, channel in self.channels_of(host).items()
        }

    def environment(self) -> dict[str, str]:
        variables = {"TRAINING_JOB_NAME": self.file.name}
        # A rehearsal always has the checkpoint folder, which SageMaker would not make.
        lacks_folder = self.file.script and not self.file.sagemaker.checkpoints
        if lacks_folder and VARIABLE not in self._plan(self.hosts[0], {}).variables:
            variables["TRAINSHED_AUTO_RESUME"] = "false"
        if len(self.hosts) > 1:
            # Each host believes that it has all the cores, and more threads than cores is slow.
            world_size = self._plan(self.hosts[0], {}).world_size
            variables["OMP_NUM_THREADS"] = str(max(1, self.machine.cpus // world_size))
            variables["OMPI_MCA_mpi_yield_when_idle"] = str(int(world_size > self.machine.cpus))
        return variables | dict(self.file.environment)

    def plan(self, host: str) -> Plan:
        return self._plan(host, self.environment())

    def check(self) -> Plan:
        """Refuses what any host's `train` would, and returns the plan of a host that trains."""
        plans = [self.plan(hosts[0]) for hosts in self.groups.values()]
        return next(plan for plan in plans if plan.trains)

    def gpus_of(self, host: str) -> range:
        first = self.hosts.index(host) * self.machine.gpus
        return range(first, first + self.machine.gpus)

    def _plan(self, host: str, variables: dict[str, str]) -> Plan:
        layout, origin = Layout(), self.file.path
        environment = {"PATH": os.defpath, **self.file.environment, **variables}
        try:
            hyperparameters = check_hyperparameters(self.file.hyperparameters, origin)
            job = Job(
                layout=layout,
                cluster=parse_cluster(self.resource_config(host), origin),
                hyperparameters=hyperparameters,
                channels=parse_channels(self.input_data_config(host), layout, origin),
                settings=read_settings(hyperparameters, environment),
                checkpoints=layout.checkpoints,
                environment=environment,
                keeps_checkpoints=bool(self.file.sagemaker.checkpoints),
            )
            return make_plan(job, self.machine, self.file.entry)
        except JobError as error:
            raise self.file.locate(error) from None


def container_rehearsal(file: JobFile, cpus: int, gpus: int) -> Rehearsal:
    hosts = [f"algo-{number}" for number in range(1, file.hosts + 1)]
    # NCCL refuses two ranks on one GPU, so the hosts divide them.
    return Rehearsal(file, hosts, Machine(cpus, gpus // file.hosts, ("lo", "eth0"), "python"))
