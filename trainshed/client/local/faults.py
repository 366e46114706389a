"""The mishaps that `trainshed run --fault` rehearses."""

import contextlib
import enum
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from ...contract.layout import Layout
from ...contract.record import Event
from ..terminal import say
from .engine import Running
from .folder import RunFolder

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


class Phase(enum.Enum):
    WAITING = enum.auto()
    """For the workers' start, and for any cue."""
    COUNTING = enum.auto()
    INFLICTED = enum.auto()


class FaultTimer:
    """Decides when a fault is due, and inflicts it. Other threads call only `hear_line`."""

    def __init__(self, fault: Fault, folder: RunFolder, hosts: Sequence[str]) -> None:
        self.fault = fault
        self.phase = Phase.WAITING
        self._folder, self._last_host = folder, hosts[-1]
        self._is_cued = not (fault.on_line or fault.on_checkpoint)
        self._starting = set(hosts)
        """The hosts whose logs have not yet reached their workers' start."""
        self._start: Event | None = None
        self._due = 0.0

    def hear_line(self, host: str, line: bytes) -> None:
        if self._is_cued or not self.fault.on_line:
            return
        if host in self._starting and line.startswith(_TRAINS_OWN):
            # These repeat the job's arguments, and are no cue. A log may lag behind the events.
            start = _workers_start(self._folder.layout(host))
            if start and line == _TRAINS_OWN + start.event.encode(errors="replace"):
                self._starting.remove(host)
        elif os.fsencode(self.fault.on_line) in line:
            self._is_cued = True

    def tick(self, hosts: list[Running], has_checkpoint: bool, cut_off: Callable[[], None]) -> None:
        """`cut_off` loses the uploads that are under way."""
        if self.fault.on_checkpoint and has_checkpoint:
            self._is_cued = True
        if self.phase is Phase.WAITING:
            self._start = self._start or _workers_start(self._folder.layout(self._last_host))
            if self._start and self._is_cued:
                self.phase, self._due = Phase.COUNTING, time.monotonic() + self.fault.after
        if self.phase is Phase.COUNTING and time.monotonic() >= self._due:
            self.phase = Phase.INFLICTED
            say(f"Fault: {FAULTS[self.fault.kind]}.")
            with contextlib.suppress(ProcessLookupError):
                self._inflict(hosts, cut_off)

    def why_missed(self) -> str:
        if not self._is_cued and self.fault.on_line:
            return f"No line of the log contained {self.fault.on_line!r}."
        if not self._is_cued:
            return "It stored no checkpoint while it ran."
        if not _workers_start(self._folder.layout(self._last_host)):
            return "The last host told of no workers. If it had some, rebuild the image."
        if self.fault.on_line or self.fault.on_checkpoint:
            return "Give it more to do after the cue, or lower --fault-after."
        return "Lower --fault-after, or use --fault-on-line or --fault-on-checkpoint."

    def _inflict(self, hosts: list[Running], cut_off: Callable[[], None]) -> None:
        assert self._start
        match self.fault.kind:
            case "kill-rank":
                hosts[-1].kill_worker(self._start.pids[-1])
            case "lose-host":
                hosts[-1].kill()
            case "freeze-host":
                hosts[-1].freeze()
            case "spot-kill":
                cut_off()
                # Otherwise one host would see another go, and have time to save.
                for host in hosts:
                    host.freeze()
                for host in hosts:
                    host.kill()
            case _:
                for host in hosts:
                    host.stop()


def workers_starts(layout: Layout) -> list[Event]:
    """One for each attempt. The file may not be there yet, or may end in half a line."""
    starts = []
    with contextlib.suppress(OSError, ValueError), layout.events.open("rb") as lines:
        for event in map(_EVENT.validate_json, lines):
            if event.kind == "started" and event.pids:
                starts.append(event)
    return starts


def _workers_start(layout: Layout) -> Event | None:
    return next(iter(workers_starts(layout)), None)
