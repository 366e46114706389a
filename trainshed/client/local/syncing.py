"""Follows the stand-in agent, which runs beside a local run's hosts."""

import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from ..terminal import say
from .sync_agent import FIRST_CHECKPOINT


class RunningAgent(Protocol):
    def output(self) -> Iterator[bytes]: ...

    def wait(self) -> int: ...

    def kill(self) -> None: ...

    def close_input(self) -> None:
        """The end of this command does that too, so the agent is never left behind."""


class Syncing:
    def __init__(self, agent: RunningAgent, on_first_checkpoint: Callable[[], None]) -> None:
        self.problem = ""
        self.was_cut_off = self._is_finishing = False
        self._agent, self._on_first_checkpoint = agent, on_first_checkpoint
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
                    self._on_first_checkpoint()
                else:
                    last_words = line
        exit_code = self._agent.wait()
        # A lost connection to Docker closes its input too, and it then ends well but too soon.
        if (exit_code or not self._is_finishing) and not self.was_cut_off:
            cause = last_words or f"the agent ended early, with exit code {exit_code}"
            self.problem = f"The checkpoints could not be copied to the store: {cause}"
            say(self.problem)
