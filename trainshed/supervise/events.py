"""What a host's loop hears. Threads and signal handlers only ever post these."""

import signal
import socket
from queue import SimpleQueue
from typing import NamedTuple

from .link.connection import LinkEvent
from .link.messages import Sampled


class Signalled(NamedTuple):
    number: int


class NamesAwaited(NamedTuple):
    unresolved: str | None


class RankOffered(NamedTuple):
    """mpirun has made room for a rank on this host."""

    variables: dict[str, str]
    cpus: list[int]


class SshCalled(NamedTuple):
    connection: socket.socket


LaunchEvent = RankOffered | SshCalled
Event = Signalled | LinkEvent | Sampled | NamesAwaited | LaunchEvent
Inbox = SimpleQueue[Event]

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def open_inbox() -> Inbox:
    """Call this first: the kernel drops a signal to PID 1 for which it has no handler."""
    inbox = Inbox()
    for number in (*STOP_SIGNALS, signal.SIGCHLD):
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # Started by nohup.
        signal.signal(number, lambda number, _frame: inbox.put(Signalled(number)))
    # The image's `train` blocks these from its first line, until they can be heard.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return inbox
