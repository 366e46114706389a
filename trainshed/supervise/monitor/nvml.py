"""Keeps the GPUs' state in a file, for gpus.py: python -m trainshed.supervise.monitor.nvml FILE

It is a process of its own, since NVML is large, and can block for ever on a broken driver.
"""

import contextlib
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import pynvml

from ...contract.gpus import visible_among
from .gpus import OFF_THE_BUS, GpuError, GpuState

_INTERVAL = 1.0
_AVERAGED = 5
"""NVML's figure covers a second at most, and `train` looks every five."""
_MOST_ERRORS = 100


class _Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.is_lost = False
        self._busy: deque[float] = deque(maxlen=_AVERAGED)

    def state(self) -> GpuState:
        rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        if rates:
            self._busy.append(rates.gpu / 100)
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        milliwatts = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        return GpuState(
            gpu=self.index,
            busy=fmean(self._busy) if rates else None,
            memory=memory.used if memory else 0,
            watts=(milliwatts or 0) / 1000,
            clock=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM) or 0,
            top_clock=self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM) or 0,
            slowed_by=self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0,
        )

    def recovery_action(self) -> int:
        """What the driver says that the GPU needs. Older drivers do not say."""
        field = pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
        values = self._ask(pynvml.nvmlDeviceGetFieldValues, [field])
        return values[0].value.uiVal if values and not values[0].nvmlReturn else 0

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """None where this GPU has no such figure."""
        try:
            return function(self.handle, *arguments)
        except pynvml.NVMLError as error:
            self.is_lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
            return None


def watch(path: Path) -> None:
    pynvml.nvmlInit()
    present = map(_Gpu, range(pynvml.nvmlDeviceGetCount()))
    by_uuid = {pynvml.nvmlDeviceGetUUID(gpu.handle): gpu for gpu in present}
    gpus = visible_among(by_uuid, os.environ.get("CUDA_VISIBLE_DEVICES"))
    events = pynvml.nvmlEventSetCreate()
    for gpu in gpus:
        with contextlib.suppress(pynvml.NVMLError):  # The other figures are still of use.
            pynvml.nvmlDeviceRegisterEvents(
                gpu.handle, pynvml.nvmlEventTypeXidCriticalError, events
            )
    errors: dict[GpuError, None] = {}
    while True:
        states = [gpu.state() for gpu in gpus]
        errors |= {GpuError(gpu.index, OFF_THE_BUS, 0): None for gpu in gpus if gpu.is_lost}
        with contextlib.suppress(OSError):  # The disk may be full.
            content = {"time": time.time(), "gpus": states, "errors": list(errors)[-_MOST_ERRORS:]}
            path.with_suffix(".new").write_text(json.dumps(content))
            path.with_suffix(".new").replace(path)
        try:
            event = pynvml.nvmlEventSetWait_v2(events, int(1000 * _INTERVAL))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                time.sleep(_INTERVAL)
            continue
        for gpu in gpus:
            if bytes(gpu.handle) == bytes(event.device):
                errors[GpuError(gpu.index, event.eventData, gpu.recovery_action())] = None


if __name__ == "__main__":
    try:
        watch(Path(sys.argv[1]))
    except pynvml.NVMLError as error:
        print(f"The GPUs' use and health are not watched. NVML says: {error}.", file=sys.stderr)
