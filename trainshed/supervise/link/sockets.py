"""Names, addresses and listening sockets, for the link and for MPI."""

import contextlib
import fcntl
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ...contract.errors import JobError

_GET_INTERFACE_ADDRESS = 0x8915


def resolve(host: str) -> list[str]:
    try:
        return socket.gethostbyname_ex(host)[2]
    except OSError:
        return []


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def address_mismatch(host: str, address: str) -> str | None:
    """Looks the name up anew each time, since it may begin to resolve after its host starts."""
    expected = resolve(host)
    if address in expected or (is_loopback(address) and any(map(is_loopback, expected))):
        return None
    return (
        f"{host} resolves to {', '.join(expected) or 'nothing'}, not to {address} "
        "(trainshed_link_check=false turns this check off)"
    )


def listen(host: str, port: int, setting: str) -> socket.socket:
    try:
        return socket.create_server((host if is_loopback(host) else "", port), backlog=1024)
    except OSError as error:
        raise JobError(f"{setting}: port {port} cannot be opened: {error.strerror}.") from None


def serve(server: socket.socket, handle: Callable[[socket.socket, Any], None]) -> None:
    """Gives each caller's connection and address to `handle`, in a thread of its own."""

    def accept() -> None:
        while True:
            try:
                in_background(handle, *server.accept())
            except OSError:  # Out of descriptors for now, or the caller has already left.
                time.sleep(0.1)

    in_background(accept)


def usable_interfaces(configured: str, me: str) -> tuple[str, ...]:
    """All of them or, without the configured one, those at which this host's name is reached."""
    names = tuple(name for _, name in socket.if_nameindex())
    if configured in names:
        return names
    addresses, own = resolve(me), []
    for name in names:
        with contextlib.suppress(OSError), socket.socket() as probe:
            answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, name.encode().ljust(256, b"\0"))
            own += [name] if socket.inet_ntoa(answer[20:24]) in addresses else []
    return tuple(own) or names


def wait_for_names(hosts: Sequence[str], timeout: float) -> str | None:
    """Returns the first that never resolved, if any."""
    deadline = time.monotonic() + timeout
    for host in hosts:
        while not resolve(host):
            if time.monotonic() >= deadline:
                return host
            time.sleep(0.2)
    return None


def find_own_name(hosts: Sequence[str], timeout: float = 3.0) -> str | None:
    """The one host whose address is this machine's, for when the configuration does not say."""
    mine = []

    def check(host: str) -> None:
        for address in resolve(host):
            with contextlib.suppress(OSError), socket.socket() as probe:
                probe.bind((address, 0))
                mine.append(host)
                return

    deadline = time.monotonic() + timeout
    for lookup in [in_background(check, host) for host in hosts]:
        lookup.join(max(0, deadline - time.monotonic()))
    return mine[0] if len(mine) == 1 else None


def in_background(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
