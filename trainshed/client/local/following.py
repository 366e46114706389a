"""Follows a local run's hosts to their end: their logs, any stop, and any rehearsed fault."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple

from ...contract.verdict import FAILED
from ..terminal import Terminal, say
from .engine import Running
from .faults import Fault, FaultTimer, Phase
from .folder import RunFolder
from .sync_agent import FIRST_CHECKPOINT

_STRAGGLER_WAIT = 130.0
"""Hosts end together, but for their time to save. One that takes longer is waiting in vain."""
_POLL_SECONDS = 0.02
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Ended(NamedTuple):
    host: str
    exit_code: int


class Syncing:
    """Follows the stand-in agent, which runs beside the hosts."""

    def __init__(self, agent: Running) -> None:
        self.problem = ""
        self.has_checkpoint = self.was_cut_off = self._is_finishing = False
        self._agent = agent
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def cut_off(self) -> None:
        """The uploads that are under way are lost."""
        self.was_cut_off = True
        self._agent.kill()

    def finish(self) -> None:
        """Returns once the store has all that the hosts wrote."""
        self._is_finishing = True
        self._agent.close_input()
        self._listener.join()

    def _listen(self) -> None:
        last_words = ""
        for chunk in self._agent.output():
            for line in chunk.decode(errors="replace").splitlines():
                if line == FIRST_CHECKPOINT:
                    self.has_checkpoint = True
                else:
                    last_words = line
        exit_code = self._agent.wait()
        # A lost connection to Docker closes its input too, and it then ends well but too soon.
        if (exit_code or not self._is_finishing) and not self.was_cut_off:
            cause = last_words or f"the agent ended early, with exit code {exit_code}"
            self.problem = f"The checkpoints could not be copied to the store: {cause}"
            say(self.problem)


class Following:
    def __init__(self, folder: RunFolder, hosts: Sequence[str], fault: Fault | None) -> None:
        self.was_interrupted = False
        self.timer = FaultTimer(fault, folder, hosts) if fault else None
        self._folder = folder
        self._inbox: SimpleQueue[_Ended | Literal["signal"]] = SimpleQueue()
        self._terminal = Terminal()

    @contextlib.contextmanager
    def hearing_stops(self) -> Iterator[None]:
        ours = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        if threading.current_thread() is not threading.main_thread():
            ours = []  # Only the main thread can hear them.
        before = {each: signal.signal(each, lambda *_: self._inbox.put("signal")) for each in ours}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def to_the_end(self, hosts: Mapping[str, Running], syncing: Syncing) -> dict[str, int]:
        """The exit codes, in the order in which the hosts ended. A fault's victim has none."""
        for name, host in hosts.items():
            arguments = (name, host, len(hosts) > 1)
            threading.Thread(target=self._relay, args=arguments, daemon=True).start()
        awaited = dict(hosts)
        exit_codes: dict[str, int] = {}
        deadline = math.inf
        while awaited:
            try:
                message = self._inbox.get(timeout=_POLL_SECONDS)
            except Empty:
                message = None
            now = time.monotonic()
            is_asked_to_stop = not self.was_interrupted and self._folder.is_asked_to_stop()
            if isinstance(message, _Ended):
                if awaited.pop(message.host, None):
                    exit_codes[message.host] = message.exit_code
                    deadline = min(deadline, now + _STRAGGLER_WAIT)
            elif now >= deadline:
                deadline = now + _STRAGGLER_WAIT
                self._interrupt(list(awaited.values()))
            elif message == "signal" or is_asked_to_stop:
                self._interrupt(list(awaited.values()))
            if self.timer and not exit_codes and not self.was_interrupted:
                self.timer.tick(list(hosts.values()), syncing.has_checkpoint, syncing.cut_off)
                if self.timer.phase is Phase.INFLICTED and self.timer.fault.takes_a_host:
                    awaited.pop(list(hosts)[-1], None)
        self._terminal.finish()
        return exit_codes

    def _interrupt(self, hosts: list[Running]) -> None:
        if self.was_interrupted:
            say("Killing the hosts.")
        else:
            say("Stopping. The job may save its work first; Ctrl-C again kills it.")
        for host in hosts:
            (host.kill if self.was_interrupted else host.stop)()
        self.was_interrupted = True

    def _relay(self, name: str, host: Running, is_tagged: bool) -> None:
        exit_code = FAILED
        try:
            with self._folder.log(name).open("wb", buffering=0) as file:
                unfinished = b""
                for chunk in host.output():
                    file.write(chunk)
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    self._terminal.show(lines, name if is_tagged else "")
                    if self.timer:
                        for line in lines:
                            self.timer.hear_line(name, line)
            exit_code = host.wait()
        finally:
            self._inbox.put(_Ended(name, exit_code))
