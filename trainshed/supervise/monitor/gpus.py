"""What NVML's readings mean: GPUs that are idle, slowed down or broken."""

import json
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from ..diagnose.failure import name_ranks
from ..link.messages import Finding
from ..process.tree import read_text
from .account import duration

OFF_THE_BUS = 79
IN_USE = 0.02
SATURATED = 0.9
_IDLE = 0.1
_STALE_AFTER = 15.0

# From NVIDIA's catalogue of Xids. For others, such as NVLink's, the driver's own word decides.
_NEED_A_RESET = {46, 48, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
_HARMLESS = {43, 45, 63, 92}
_RESETTING_ACTIONS = {1, 2, 4, 6, 7}
"""NVML's recovery actions that reset the GPU or its bus, or reboot."""
_MEANINGS = {
    13: "an exception in a kernel",
    31: "a page fault",
    48: "a double-bit memory error",
    64: "memory that could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its firmware does not answer",
    120: "an error in its firmware",
}
_POWER_CAP = 0x4
_FAULTS = {
    0x60: "it is too hot",
    0x80: "its power supply is braking it",
    0x8: "a hardware slowdown",
}


class GpuState(NamedTuple):
    gpu: int
    busy: float | None
    """The share of the time in which a kernel ran. A GPU that is split up does not say."""
    memory: int
    watts: float
    clock: int
    top_clock: int
    slowed_by: int
    """NVML's bits for the reasons."""


class GpuError(NamedTuple):
    gpu: int
    xid: int
    recovery_action: int

    @property
    def needs_reset(self) -> bool:
        return self.xid in _NEED_A_RESET or self.recovery_action in _RESETTING_ACTIONS

    @property
    def is_harmless(self) -> bool:
        return self.xid in _HARMLESS and not self.needs_reset

    def describe(self, host: str) -> str:
        meaning = f" ({_MEANINGS[self.xid]})" if self.xid in _MEANINGS else ""
        text = f"GPU {self.gpu} on {host} reported Xid {self.xid}{meaning}."
        if self.needs_reset:
            text += (
                " It needs a reset or a reboot, so the job is not restarted on this host. "
                "SageMaker checks the GPUs of a failed job, and repairs or replaces the instance."
            )
        return text


Readings = Sequence[Sequence[GpuState]]
"""Of all GPUs, oldest first."""


def read_gpus(path: Path) -> tuple[list[GpuState], list[GpuError]]:
    """What nvml.py wrote last."""
    try:
        content = json.loads(read_text(path))
    except ValueError:
        return [], []
    is_fresh = time.time() - content["time"] < _STALE_AFTER
    states = [GpuState(*row) for row in content["gpus"] if is_fresh]
    return states, [GpuError(*row) for row in content["errors"]]


def find_unused(host: str, minute: Readings, used: Collection[int], ranks: int) -> Finding | None:
    """For a minute in which all the host's ranks trained. `used` have ever been busy."""
    loads = _loads(minute)
    unused = [index for index in loads if index not in used]
    if not unused or not used:
        return None
    if ranks < len(loads):
        advice = (
            f"The host runs {ranks} training process{'es' if ranks > 1 else ''}. Start one for "
            "each GPU, with a distribution, or choose an instance with fewer GPUs."
        )
    else:
        advice = "Have each process use the GPU of its LOCAL_RANK."
    text = f"Only {len(loads) - len(unused)} of the {len(loads)} GPUs on {host} "
    text += f"{'has' if len(loads) - len(unused) == 1 else 'have'} been used: "
    return Finding("unused_gpus", f"{text}{_name(unused)} never ran anything. {advice}", host)


def find_idle(host: str, minute: Readings, used: Collection[int]) -> Finding | None:
    """For such a minute too, if no slow loader explains it."""
    loads = _loads(minute)
    if not loads or max(loads.values()) >= _IDLE:
        return None
    if not used:
        text = (
            f"Training on {host} uses no GPU, though the host has {len(loads)}. Move the model and "
            "its batches to the GPU, or choose an instance without one."
        )
        return Finding("unused_gpus", text, host)
    text = (
        f"No GPU on {host} is busy more than {max(loads.values()):.0%} of the time, while training "
        "runs. Try larger batches, and see what the host is doing in the report's flame graph."
    )
    return Finding("idle_gpus", text, host)


def never_used(host: str, count: int, seconds: float) -> Finding:
    text = (
        f"Nothing has run on a GPU on {host} in {duration(seconds)}, though the host has {count}. "
        "Do work that needs no GPU, such as preparing data, on an instance without one."
    )
    return Finding("unused_gpus", text, host)


def find_throttled(host: str, minute: Readings) -> Finding | None:
    """A GPU under full load runs at its power cap by design, so that counts only if it is alone."""
    clocks = {
        states[0].gpu: fmean(state.clock for state in states)
        for states in zip(*minute, strict=True)
        if all((state.busy or 0) >= _IDLE for state in states)
    }
    for states in zip(*minute, strict=True):
        index, top = states[0].gpu, states[0].top_clock
        if not clocks.get(index):
            continue
        peers = [clock for other, clock in clocks.items() if other != index]
        faults = _FAULTS if clocks[index] < 0.8 * top else {}
        causes = [text for bits, text in faults.items() if _is_lasting(states, bits)]
        if peers and clocks[index] < 0.7 * median(peers) and _is_lasting(states, _POWER_CAP):
            causes.append(f"it is at its power cap, and the others run at {median(peers):.0f} MHz")
        if causes:
            text = (
                f"GPU {index} on {host} is throttled to {clocks[index]:.0f} of {top} MHz: "
                f"{causes[0]}. Stop the job and resume it, to get another machine."
            )
            return Finding("throttled_gpu", text, host)
    return None


def _is_lasting(states: Sequence[GpuState], bits: int) -> bool:
    return fmean(bool(state.slowed_by & bits) for state in states) >= 0.75


def _loads(readings: Readings) -> dict[int, float]:
    return {
        states[0].gpu: fmean(state.busy or 0 for state in states)
        for states in zip(*readings, strict=True)
        if all(state.busy is not None for state in states)
    }


def _name(indexes: Collection[int]) -> str:
    return name_ranks(indexes).replace("Rank", "GPU")
