"""What this host has, as the machine itself reports it."""

import math
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .efa import find_efa_devices
from .errors import JobError
from .gpus import Gpus, find_gpus


class Machine(NamedTuple):
    cpus: int
    gpus: int
    interfaces: tuple[str, ...]
    python: str
    """The dispatcher's own Python, which also runs the workers where there is no other."""
    frameworks: Mapping[str, Path] = {}
    """The environment of each framework that has its own."""
    gpu_details: Gpus = Gpus()
    efa_devices: tuple[Path, ...] = ()
    compatibility_folder: Path = Path(sys.prefix, "cuda-compat")
    """Where the GPU image has a newer libcuda, for hosts whose driver is too old."""

    @property
    def has_separate_frameworks(self) -> bool:
        return len(set(self.frameworks.values())) > 1

    def python_for(self, framework: str | None) -> str:
        if not self.frameworks:
            return self.python
        framework = framework or ("torch" if "torch" in self.frameworks else min(self.frameworks))
        if framework not in self.frameworks:
            raise JobError(
                f"This job needs {framework}, but the image has only {', '.join(self.frameworks)}. "
                "Build it without --framework."
            )
        return str(self.frameworks[framework] / "bin" / "python")


def detect_machine(environment: Mapping[str, str]) -> Machine:
    links, gpus = Path(sys.prefix, "frameworks"), find_gpus(environment)
    return Machine(
        cpus=count_cpus(),
        gpus=len(gpus.visible),
        interfaces=tuple(name for _, name in socket.if_nameindex()),
        python=sys.executable,
        frameworks={link.name: link.resolve() for link in sorted(links.glob("*"))},
        gpu_details=gpus,
        efa_devices=find_efa_devices(),
    )


def installed_versions(python: str) -> dict[str, str]:
    """Read from folder names, since asking that Python would cost a process."""
    folders = Path(python).parent.parent.glob("lib/python3*/*-packages")
    names = (name.lower() for folder in folders for name in os.listdir(folder))
    releases = (name.removesuffix(".dist-info") for name in names if name.endswith(".dist-info"))
    return dict(release.partition("-")[::2] for release in releases)


def count_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
        except (OSError, ValueError):  # The other cgroup version, or a quota of "max".
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def count_gpus(environment: Mapping[str, str]) -> int:
    return len(find_gpus(environment).visible)


def visible_gpu(index: int, environment: Mapping[str, str]) -> str:
    """The driver's name for the GPU that CUDA numbers `index`."""
    chosen = environment.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[index].strip() if chosen else str(index)


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        try:
            probe.bind(("", preferred))
        except OSError:
            probe.bind(("", 0))
        return int(probe.getsockname()[1])
