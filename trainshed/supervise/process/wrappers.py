"""Carries a stop down through a script's shells and launchers, to the processes that train.

A wrapper that heard of the stop at once would die, clean up, or kill its workers on a timer of its
own, while they are saving. One that never heard would go on to its next line. So each wrapper is
held still while anything below it runs, and gets its SIGTERM after that.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ...contract.builtin_protocol import ABORT_SIGNAL
from . import programs
from .rank_files import ASK, HOLD, RankFiles, signal_probe
from .tree import (
    ProcessTree,
    command_line,
    handles,
    ignores,
    is_for_writing,
    is_python,
    is_shell,
    link,
    open_files,
    send,
)

_ANSWER_TIMEOUT = 2.0
_READER_GRACE = 5.0
"""For a reader such as tee to end by itself, once nothing writes to it any more."""


class WrappedStop:
    def __init__(
        self, files: RankFiles, relay: Callable[[IO[bytes]], None], is_abort: bool
    ) -> None:
        """`relay` passes a pipe on to the log."""
        self._files = files
        self._is_abort = is_abort
        self._relay = relay
        self._told: set[int] = set()
        self._held: set[int] = set()
        self._asked: dict[int, tuple[str, float]] = {}
        self._last_fed: dict[int, float] = {}
        self._relayed: set[str] = set()

    def advance(self, tree: ProcessTree, roots: list[int]) -> None:
        """Call it until nothing is left. Each process gets at most one SIGTERM."""
        outputs = programs.outputs_of(tree.members(roots))
        for pid in roots:
            self._visit(pid, tree, outputs)

    def _visit(self, pid: int, tree: ProcessTree, outputs: set[str]) -> None:
        if pid in self._told:
            return  # What is below it is its own business for as long as it lives.
        if pid not in self._held and programs.is_log_reader(pid, tree, outputs):
            if link(pid, "fd/0") in outputs or pid not in self._last_fed:
                self._last_fed[pid] = time.monotonic()
            if time.monotonic() < self._last_fed[pid] + _READER_GRACE:
                return
        children = [
            child
            for child in tree.children(pid)
            if not programs.is_attendant(child) and not programs.is_log_reader(child, tree, outputs)
        ]
        if children and pid not in self._held:
            if self._awaits_stack(pid):
                return
            if self._is_wrapper(pid, children, tree):
                self._hold(pid, tree)
        if children and pid in self._held:
            for child in children:
                self._visit(child, tree, outputs)
        else:
            self._tell(pid)

    def _awaits_stack(self, pid: int) -> bool:
        """Only its stack shows whether a Python that handles SIGTERM trains or launches."""
        serial = self._files.position(pid).serial
        if pid not in self._asked:
            if not handles(pid, signal.SIGTERM) or not signal_probe(pid, ASK):
                return False
            self._asked[pid] = serial, time.monotonic() + _ANSWER_TIMEOUT
        earlier, deadline = self._asked[pid]
        return serial == earlier and time.monotonic() < deadline

    def _is_wrapper(self, pid: int, children: list[int], tree: ProcessTree) -> bool:
        if not handles(pid, signal.SIGTERM):
            return True  # It has nothing to save.
        below = tree.members(children)
        listeners = [each for each in below if handles(each, signal.SIGTERM)]
        if is_shell(pid):
            # With only background jobs, which ignore SIGQUIT, it is in `wait`: its trap runs at
            # once, and may be how those jobs are told to save.
            return bool(listeners) or not all(ignores(each, signal.SIGQUIT) for each in children)
        if not is_python(pid):
            return any(map(is_python, below))
        stack = self._files.position(pid).stack
        if programs.is_launcher_stack(stack) or programs.is_launcher_command(pid):
            return True
        if not programs.waits_for_child(pid, stack):
            return False
        # A trainer may be waiting for `aws s3 cp`, with its data loaders as its forks.
        own = command_line(pid)
        return any(is_python(each) and command_line(each) != own for each in listeners)

    def _hold(self, pid: int, tree: ProcessTree) -> None:
        self._held.add(pid)
        files = open_files(pid)
        if any(name.endswith("/ptmx") for name in files.values()):
            return  # It is their terminal, as mpirun is, and they would block without it.
        outputs = programs.outputs_of(tree.below(pid))
        pipes = {
            name: descriptor
            for descriptor, name in files.items()
            if name.startswith("pipe:") and name in outputs and not is_for_writing(descriptor)
        }
        with contextlib.suppress(OSError):  # On a full disk, it is stopped like any other.
            # Its other threads may serve the workers, as torchrun's store does.
            if not pipes and is_python(pid) and handles(pid, HOLD):
                self._files.hold_file(pid).touch()
                send(pid, HOLD)
                return
        if not pipes and programs.is_launcher_command(pid):
            return  # Without the probe, it is better left running than have its store stopped.
        send(pid, signal.SIGSTOP)
        for name in pipes.keys() - self._relayed:
            self._take_over(name, pipes[name])

    def _take_over(self, name: str, descriptor: Path) -> None:
        """With nobody reading their output, the workers would block."""
        self._relayed.add(name)
        with contextlib.suppress(OSError):
            self._relay(os.fdopen(os.open(descriptor, os.O_RDONLY | os.O_NONBLOCK), "rb"))

    def _tell(self, pid: int) -> None:
        self._told.add(pid)
        # One that saves only together with its peers would wait in vain for the one that failed.
        cannot_save = self._is_abort and pid in self._files.agreeing()
        send(pid, ABORT_SIGNAL if cannot_save else signal.SIGTERM)
        if pid in self._held:
            self._files.hold_file(pid).unlink(missing_ok=True)
            send(pid, signal.SIGCONT)
