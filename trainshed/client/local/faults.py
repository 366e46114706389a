"""The mishaps that `trainshed run --fault` rehearses."""

import contextlib
import enum
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter

from ...contract.errors import JobError
from ...contract.layout import Layout
from ...contract.record import Event
from ..terminal import say
from .engine import RunningHost
from .syncing import Syncing

FAULTS = {
    "stop": "stopping every host, as StopTrainingJob and a time limit do",
    "spot": "a spot interruption: stopping every host, to resume on new ones",
    "spot-kill": "a spot interruption with no warning: killing every host, to resume on new ones",
    "kill-rank": "killing the last rank with SIGKILL",
    "lose-host": "killing the last host",
    "freeze-host": "freezing the last host",
}
SECONDS_WITHOUT_CUE = 20
_EVENT = TypeAdapter(Event)
_TRAINS_OWN = b"trainshed: "


@dataclass(frozen=True)
class Fault:
    kind: str
    after: float
    """Seconds from its cue, which is no sooner than the start of the last host's workers."""
    on_line: str | None = None
    """The cue is a line of any host's log that contains this."""
    on_checkpoint: bool = False
    """The cue is that the store has the first checkpoint."""

    @property
    def resumes(self) -> bool:
        return self.kind in ("spot", "spot-kill")

    @property
    def takes_a_host(self) -> bool:
        return self.kind in ("lose-host", "freeze-host")

    def check(self, hosts: int) -> None:
        if self.takes_a_host and hosts < 2:
            raise JobError(f"--fault {self.kind} needs another host to notice. Add --hosts 2.")


class Phase(enum.Enum):
    WAITING = enum.auto()
    """For the workers' start, and for any cue."""
    COUNTING = enum.auto()
    INFLICTED = enum.auto()
    CALLED_OFF = enum.auto()


class FaultTimer:
    """Decides when a fault is due, and inflicts it. Other threads call only the `hear` methods."""

    def __init__(
        self, fault: Fault, layouts: Mapping[str, Layout], wake: Callable[[], None]
    ) -> None:
        self.fault = fault
        self.phase = Phase.WAITING
        self._layouts, self._wake = layouts, wake
        self._is_cued = not (fault.on_line or fault.on_checkpoint)
        self._starting = set(layouts)
        """The hosts whose logs have not yet reached their workers' start."""
        self._start: Event | None = None
        self._due = 0.0

    def hear_checkpoint(self) -> None:
        if self.fault.on_checkpoint:
            self._cue()

    def hear_line(self, host: str, line: bytes) -> None:
        if self._is_cued or not self.fault.on_line:
            return
        if host in self._starting and line.startswith(_TRAINS_OWN):
            # These repeat the job's arguments, and are no cue. A log may lag behind the events.
            start = _workers_start(self._layouts[host])
            if start and line == _TRAINS_OWN + start.event.encode(errors="replace"):
                self._starting.remove(host)
        elif os.fsencode(self.fault.on_line) in line:
            self._cue()

    def call_off(self) -> None:
        if self.phase is not Phase.INFLICTED:
            self.phase = Phase.CALLED_OFF

    def tick(self, hosts: Mapping[str, RunningHost], syncing: Syncing) -> None:
        if self.phase is Phase.WAITING:
            self._start = self._start or _workers_start(self._layouts[list(hosts)[-1]])
            if self._start and self._is_cued:
                self.phase, self._due = Phase.COUNTING, time.monotonic() + self.fault.after
        if self.phase is Phase.COUNTING and time.monotonic() >= self._due:
            self.phase = Phase.INFLICTED
            say(f"Fault: {FAULTS[self.fault.kind]}.")
            with contextlib.suppress(ProcessLookupError):
                self._inflict(list(hosts.values()), syncing)

    def why_missed(self) -> str:
        if not self._is_cued and self.fault.on_line:
            return f"No line of the log contained {self.fault.on_line!r}."
        if not self._is_cued:
            return "It stored no checkpoint while it ran."
        if not any(map(_workers_start, self._layouts.values())):
            return "No host told of its workers' start. If they ran, rebuild the image."
        if self.fault.on_line or self.fault.on_checkpoint:
            return "Give it more to do after the cue, or lower --fault-after."
        return "Lower --fault-after, or use --fault-on-line or --fault-on-checkpoint."

    def _cue(self) -> None:
        self._is_cued = True
        self._wake()

    def _inflict(self, hosts: list[RunningHost], syncing: Syncing) -> None:
        assert self._start
        match self.fault.kind:
            case "kill-rank":
                hosts[-1].kill_worker(self._start.pids[-1])
            case "lose-host":
                hosts[-1].kill()
            case "freeze-host":
                hosts[-1].freeze()
            case "spot-kill":
                syncing.cut_off()
                # Otherwise one host would see another go, and have time to save.
                for host in hosts:
                    host.freeze()
                for host in hosts:
                    host.kill()
            case _:
                for host in hosts:
                    host.stop()


def _workers_start(layout: Layout) -> Event | None:
    """The host's first such event. Its file may not be there yet, or may end in half a line."""
    with contextlib.suppress(OSError, ValueError), layout.events.open("rb") as lines:
        for event in map(_EVENT.validate_json, lines):
            if event.kind == "started" and event.pids:
                return event
    return None
