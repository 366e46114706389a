"""The connections between the hosts' `train` processes. Followers dial the leader."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...contract.settings import Settings
from ..diagnose.failure import Failure
from ..log import say
from . import messages
from .messages import Hello, Message, Notice, Refused
from .sockets import address_mismatch, in_background, listen, resolve, serve

_HEARTBEATS_PER_SILENCE = 9
_CONNECT_TIMEOUT = 5.0
_MAX_RETRY_PAUSE = 0.5


class Joined(NamedTuple):
    """A connection to the host is open."""

    host: str


class Received(NamedTuple):
    host: str
    message: Message


class Lost(NamedTuple):
    host: str
    why: str


LinkEvent = Joined | Received | Lost


class Connection:
    def __init__(self, stream: socket.socket, silence_timeout: float) -> None:
        stream.settimeout(silence_timeout)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = stream
        self._reader = stream.makefile("rb")

    def send(self, message: Message) -> None:
        # A peer that is gone is noticed, and named, by the thread that reads from it.
        with contextlib.suppress(OSError):
            self._stream.sendall(messages.encode(message))

    def receive(self) -> Message:
        line = self._reader.readline(messages.MAX_MESSAGE_BYTES + 1)
        if not line:
            raise ConnectionError("the connection closed")
        return messages.decode(line)

    def finish_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._reader.close()
        self._stream.close()


class Link:
    """What a host sends itself is posted like any other message."""

    def __init__(
        self, hosts: Sequence[str], me: str, settings: Settings, post: Callable[[LinkEvent], None]
    ) -> None:
        self.hosts = hosts
        self.me = me
        self.leader = hosts[0]
        self.heartbeat_interval = min(5.0, settings.silence_timeout / _HEARTBEATS_PER_SILENCE)
        self._last_error = "no answer yet"
        self._settings = settings
        self._post = post
        self._connections: dict[str, Connection] = {}
        self._unsent: list[Message] = []
        self._relays: list[threading.Thread] = []
        self._joining = threading.Lock()
        self._refusals: set[str] = set()

    def open(self) -> None:
        if self.me != self.leader:
            in_background(self._dial)
            return
        self._post(Joined(self.me))
        if len(self.hosts) > 1:
            serve(listen(self.me, self._settings.link_port, "trainshed_link_port"), self._admit)

    def send(self, host: str, message: Message) -> None:
        if host == self.me:
            self._post(Received(host, message))
        elif connection := self._connections.get(host):
            connection.send(message)

    def report(self, message: Message) -> None:
        """To the leader, as soon as there is a connection to it."""
        with self._joining:
            if self.me == self.leader or self.leader in self._connections:
                self.send(self.leader, message)
            else:
                self._unsent.append(message)

    def send_heartbeats(self) -> None:
        for host in list(self._connections):
            self.send(host, Notice.HEARTBEAT)

    def leader_unreachable(self) -> Failure:
        return Failure(
            f"Host {self.leader} could not be reached from {self.me} within "
            f"{self._settings.start_timeout:g} s (trainshed_start_timeout): {self._last_error}.\n"
            "Check that the security group lets the job's hosts reach each other, "
            f"here on port {self._settings.link_port}."
        )

    def close(self) -> None:
        """Waits a moment for the peers to hang up: a reset could overtake the last message."""
        for connection in list(self._connections.values()):
            connection.finish_sending()
        deadline = time.monotonic() + 1
        for relay in list(self._relays):
            relay.join(max(0, deadline - time.monotonic()))

    def _admit(self, stream: socket.socket, caller: tuple[str, int]) -> None:
        connection, address = Connection(stream, self._settings.silence_timeout), caller[0]
        try:
            hello = connection.receive()
        except (OSError, ValueError):
            connection.close()
            return
        host = hello.host if isinstance(hello, Hello) else ""
        objection = self._objection(hello, address)
        with self._joining:
            if not objection and host in self._connections:
                objection = f"{host} has already joined"
            if not objection:
                connection.send(Notice.WELCOME)
                self._connections[host] = connection
        if not objection:
            self._relay(host, connection)
            return
        connection.send(Refused(objection))
        connection.close()
        if address not in self._refusals:  # A follower retries, and once in the log is enough.
            self._refusals.add(address)
            say(f"Refused a connection from {address}: {objection}.")

    def _objection(self, hello: Message, address: str) -> str | None:
        if not isinstance(hello, Hello) or hello.protocol != messages.PROTOCOL:
            return "it does not speak this version's protocol"
        host = hello.host
        if host not in self.hosts[1:]:
            return f"{host[:100]!r} is not a follower in this job"
        return address_mismatch(host, address) if self._settings.link_check else None

    def _dial(self) -> None:
        pause = 0.01
        while True:
            # On several networks the leader has several addresses, and may know us by only one.
            if not (addresses := resolve(self.leader)):
                self._last_error = "its name does not resolve"
            for address in addresses:
                if connection := self._try_to_join(address):
                    with self._joining:
                        self._connections[self.leader] = connection
                        for message in self._unsent:
                            connection.send(message)
                    self._relay(self.leader, connection)
                    return
            time.sleep(pause)
            pause = min(2 * pause, _MAX_RETRY_PAUSE)

    def _try_to_join(self, address: str) -> Connection | None:
        connection = None
        try:
            place = (address, self._settings.link_port)
            stream = socket.create_connection(place, _CONNECT_TIMEOUT)
            connection = Connection(stream, self._settings.silence_timeout)
            connection.send(Hello(messages.PROTOCOL, self.me))
            answer = connection.receive()
            if answer is Notice.WELCOME:
                return connection
            why = answer.why if isinstance(answer, Refused) else "it gave no reason"
            self._last_error = f"it refused this host: {why}"
        except (OSError, ValueError) as error:
            self._last_error = str(error)
        if connection:
            connection.close()
        return None

    def _relay(self, host: str, connection: Connection) -> None:
        self._relays.append(threading.current_thread())
        self._post(Joined(host))
        try:
            while True:
                self._post(Received(host, connection.receive()))
        except TimeoutError:
            limit = self._settings.silence_timeout
            why = f"it has been silent for {limit:g} s, so it is frozen or cut off"
        except OSError:
            why = "its connection closed, so its `train` was killed or the machine is gone"
        except ValueError as error:
            why = f"it sent {error}"
        # Nothing more may be sent that way, where it could block.
        connection.finish_sending()
        self._post(Lost(host, why))
