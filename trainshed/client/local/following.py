"""Follows a local run's hosts to their end: their logs, Ctrl-C, and any rehearsed fault."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ..terminal import Terminal, say
from .engine import RunningHost
from .faults import FAULTS, Fault, last_worker_in
from .syncing import Syncing

_STRAGGLER_WAIT = 130.0
"""Hosts end together, but for their time to save. One that takes longer is waiting in vain."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Ended(NamedTuple):
    host: str
    exit_code: int


class _Launched(NamedTuple):
    last_worker: int


class _Cued:
    """What the fault was waiting for has happened."""


class Following:
    def __init__(self, fault: Fault | None) -> None:
        self.fault = fault
        self.was_interrupted = self.has_inflicted = False
        self.was_cued = not (fault and (fault.on_line or fault.on_checkpoint))
        self._events: SimpleQueue[_Ended | _Launched | _Cued | None] = SimpleQueue()
        self._terminal = Terminal()

    @contextlib.contextmanager
    def hearing_stops(self) -> Iterator[None]:
        ours = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        if threading.current_thread() is not threading.main_thread():
            ours = []  # Only the main thread can hear them.
        before = {
            number: signal.signal(number, lambda *_: self._events.put(None)) for number in ours
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def hear_of_checkpoint(self) -> None:
        if self.fault and self.fault.on_checkpoint:
            self._events.put(_Cued())

    def to_the_end(
        self, hosts: Mapping[str, RunningHost], logs: Path, syncing: Syncing
    ) -> dict[str, int]:
        """The exit codes, in the order in which the hosts ended. A fault's victim has none."""
        last = list(hosts)[-1]
        for name, host in hosts.items():
            arguments = (name, host, logs / f"{name}.log", len(hosts) > 1, name == last)
            threading.Thread(target=self._relay, args=arguments, daemon=True).start()
        awaited = dict(hosts)
        exit_codes: dict[str, int] = {}
        deadline = fault_at = math.inf
        last_worker = 0
        while awaited:
            try:
                event = self._events.get(timeout=max(0, min(1, fault_at - time.monotonic())))
            except Empty:
                if self.fault and time.monotonic() >= fault_at:
                    say(f"Fault: {FAULTS[self.fault.kind]}.")
                    fault_at, self.has_inflicted = math.inf, True
                    self.fault.inflict(hosts, last_worker, syncing)
                    if self.fault.takes_a_host:
                        awaited.pop(last, None)
                if time.monotonic() < deadline:
                    continue
                event, deadline = None, time.monotonic() + _STRAGGLER_WAIT
            match event:
                case _Launched(last_worker) if self.was_cued and not exit_codes:
                    fault_at = self._time_of_fault()
                case _Cued() if not self.was_cued:
                    self.was_cued = True
                    if last_worker and not exit_codes:
                        fault_at = self._time_of_fault()
                case _Ended(name, exit_code) if awaited.pop(name, None):
                    exit_codes[name], fault_at = exit_code, math.inf
                    deadline = min(deadline, time.monotonic() + _STRAGGLER_WAIT)
                case None:
                    fault_at = math.inf
                    self._interrupt(list(awaited.values()))
        self._terminal.finish()
        return exit_codes

    def _time_of_fault(self) -> float:
        if self.fault and not self.was_interrupted:
            return time.monotonic() + self.fault.after
        return math.inf

    def _interrupt(self, hosts: list[RunningHost]) -> None:
        if self.was_interrupted:
            say("Killing the hosts.")
        else:
            say("Stopping. The job may save its work first; Ctrl-C again kills it.")
        for host in hosts:
            (host.kill if self.was_interrupted else host.stop)()
        self.was_interrupted = True

    def _relay(self, name: str, host: RunningHost, log: Path, tagged: bool, is_last: bool) -> None:
        exit_code, has_launched = 255, False
        cue = os.fsencode(self.fault.on_line or "") if self.fault else b""
        try:
            with log.open("wb", buffering=0) as file:
                unfinished = b""
                for chunk in host.output():
                    file.write(chunk)
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    self._terminal.show(lines, name if tagged else "")
                    for line in lines if self.fault else ():
                        # The lines in which `train` repeats the job's arguments are no cue.
                        is_preamble = not has_launched and line.startswith(b"trainshed: ")
                        if cue and cue in line and not is_preamble:
                            self._events.put(_Cued())
                        if not has_launched and (worker := last_worker_in(line)):
                            has_launched = True
                            if is_last:
                                self._events.put(_Launched(worker))
            exit_code = host.wait()
        finally:
            self._events.put(_Ended(name, exit_code))
