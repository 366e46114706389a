"""Requests and answers, and the frames in which they pass between the server and a worker.

A frame is two lengths, a JSON object and a body. The server sends a batch of requests, in which
each but the last says that there is `more`. The worker answers each. After a part of a streamed
answer, which says so too, it waits to be told whether to go on.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

LENGTHS = struct.Struct("!IQ")
JSON = "application/json"

_LONGEST_MESSAGE = 1500
"""SageMaker passes on 2,048 characters of an error's body."""


class Request(NamedTuple):
    headers: Mapping[str, str]
    body: bytes

    def header(self, name: str) -> str:
        found = (value for key, value in self.headers.items() if key.lower() == name.lower())
        return next(found, "")


class Response(NamedTuple):
    body: bytes | Iterator[bytes]
    headers: Mapping[str, str]
    status: int = 200


class Frame(NamedTuple):
    head: dict[str, Any]
    body: bytes | bytearray = b""

    def pack(self) -> bytes:
        head = json.dumps(self.head).encode()
        return b"".join([LENGTHS.pack(len(head), len(self.body)), head, self.body])


def take_frame(received: bytearray) -> Frame | None:
    """Removes the first frame, if all of it has arrived."""
    if len(received) < LENGTHS.size:
        return None
    head_size, body_size = LENGTHS.unpack_from(received)
    middle = LENGTHS.size + head_size
    end = middle + body_size
    if len(received) < end:
        return None
    frame = Frame(json.loads(received[LENGTHS.size : middle].decode()), received[middle:end])
    del received[:end]
    return frame


class Refusal(Exception):
    """A request is not answered, for a reason that its sender is meant to read."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def error_body(message: str) -> bytes:
    """In OpenAI's shape, which its clients show."""
    return json.dumps({"error": {"message": message[:_LONGEST_MESSAGE]}}).encode() + b"\n"
