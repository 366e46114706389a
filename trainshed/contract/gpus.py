"""The host's GPUs and their driver, and what a framework's CUDA build asks of them."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from .errors import JobError

_DRIVER_TIMEOUT = 120
_NO_DEVICES = 6
"""nvidia-smi's exit code."""
_START_CUDA = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"

T = TypeVar("T")


class Gpu(NamedTuple):
    name: str
    capability: int | None
    """As in sm_80. Drivers before 510 do not say."""


class Gpus(NamedTuple):
    visible: tuple[Gpu, ...] = ()
    """In the order in which CUDA numbers them."""
    driver: str = ""
    problem: str = ""
    """What nvidia-smi said instead of answering."""
    are_missing: bool = False
    """Whether the driver works, but finds no GPU. That is in order on a host that never had one."""


class CudaBuild(NamedTuple):
    """The cuda.json that the image's build leaves in each environment."""

    framework: str
    cuda: int
    binaries: list[int]
    ptx: list[int]

    def runs_on(self, capability: int) -> bool:
        """A binary serves the later GPUs of its generation, and PTX all later ones."""
        first_of_generation = capability // 10 * 10
        return any(first_of_generation <= each <= capability for each in self.binaries) or any(
            each <= capability for each in self.ptx
        )


def find_gpus(environment: Mapping[str, str]) -> Gpus:
    places = (os.path.join(folder, "nvidia-smi") for folder in os.get_exec_path(environment))
    nvidia_smi = next((place for place in places if os.access(place, os.X_OK)), None)
    if nvidia_smi is None:
        return Gpus()
    for fields in ("uuid,driver_version,compute_cap,name", "uuid,driver_version,index,name"):
        answer = _ask([nvidia_smi, f"--query-gpu={fields}", "--format=csv,noheader"], environment)
        if "not a valid field" not in answer.stdout:
            break
    if answer.returncode:
        problem = answer.stdout.strip().partition("\n")[0] or f"exit code {answer.returncode}"
        return Gpus(problem=problem[:300], are_missing=answer.returncode == _NO_DEVICES)
    present, driver = {}, ""
    for row in (line.split(", ", 3) for line in answer.stdout.splitlines()):
        if len(row) == 4:
            uuid, driver, capability, name = row
            digits = capability.replace(".", "") if "." in capability else ""
            present[uuid] = Gpu(name, int(digits) if digits.isdecimal() else None)
    if not present:
        return Gpus(problem="No devices were found", are_missing=True)
    return Gpus(visible_among(present, environment.get("CUDA_VISIBLE_DEVICES")), driver)


def read_cuda_build(python: str) -> CudaBuild | None:
    path = Path(python).parent.parent / "cuda.json"
    if not path.exists():
        return None
    stored = json.loads(path.read_text())
    return CudaBuild(*(stored[name] for name in CudaBuild._fields))


@functools.cache
def forward_compatibility_problem(folder: Path) -> str:
    """Why that folder's newer libcuda cannot stand in for the host's, or nothing if it can.

    That depends on the driver's branch and on the GPU, so the library itself is asked.
    """
    if not (folder / "libcuda.so.1").exists():
        return "the image has no forward-compatibility libraries"
    search_path = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(search_path)}
    result = _ask([sys.executable, "-I", "-c", _START_CUDA], environment).stdout.strip()
    last_line = result.rpartition("\n")[2]
    return "" if result == "0" else f"forward compatibility fails here (cuInit: {last_line})"


def visible_among(present: Mapping[str, T], chosen: str | None) -> tuple[T, ...]:
    """`present` is by UUID, and `chosen` is CUDA_VISIBLE_DEVICES."""
    if chosen is None:
        return tuple(present.values())
    in_order, visible = list(present.values()), []
    for device in map(str.strip, chosen.split(",")):
        if device.isdecimal():
            named = in_order[int(device) :]
        elif device.startswith("MIG-"):  # A slice is not listed, but is of a listed GPU's kind.
            named = in_order
        else:
            named = [gpu for uuid, gpu in present.items() if device and uuid.startswith(device)]
        if not named:  # CUDA stops reading the list at the first entry that names no device.
            break
        visible.append(named[0])
    return tuple(visible)


def _ask(command: list[str], environment: Mapping[str, str]) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_DRIVER_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise JobError(
            f"The GPU driver gave no answer in {_DRIVER_TIMEOUT} s: it is stuck."
        ) from None
