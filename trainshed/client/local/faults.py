"""The mishaps that `trainshed run --fault` rehearses."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...contract.errors import JobError

if TYPE_CHECKING:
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
_HOST_FAULTS = ("lose-host", "freeze-host")
_STARTED = re.compile(rb"trainshed: Started .*rank \d+ as process (\d+)\.")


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
        return self.kind in _HOST_FAULTS

    def check(self, hosts: int) -> None:
        if self.takes_a_host and hosts < 2:
            raise JobError(f"--fault {self.kind} needs another host to notice. Add --hosts 2.")

    def why_missed(self, was_cued: bool) -> str:
        if not was_cued and self.on_line:
            return f"No line of the log contained {self.on_line!r}."
        if not was_cued and self.on_checkpoint:
            return "It stored no checkpoint while it ran."
        if self.on_line or self.on_checkpoint:
            return "Give it more to do after the cue, or lower --fault-after."
        return "Lower --fault-after, or use --fault-on-line or --fault-on-checkpoint."

    def inflict(
        self, hosts: Mapping[str, "RunningHost"], last_worker: int, syncing: "Syncing"
    ) -> None:
        last = list(hosts.values())[-1]
        with contextlib.suppress(ProcessLookupError):
            if self.kind == "kill-rank":
                last.kill_worker(last_worker)
            elif self.kind == "lose-host":
                last.kill()
            elif self.kind == "freeze-host":
                last.freeze()
            elif self.kind == "spot-kill":
                syncing.cut_off()
                # Otherwise one host would see another go, and have time to save.
                for host in hosts.values():
                    host.freeze()
                for host in hosts.values():
                    host.kill()
            else:
                for host in hosts.values():
                    host.stop()


def last_worker_in(line: bytes) -> int | None:
    """Its process id, if this is the line in which `train` lists its workers."""
    started = _STARTED.fullmatch(line)
    return int(started[1]) if started else None
