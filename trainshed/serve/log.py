"""The server's log, and the words for an error. Neither shows a secret."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator

from ..contract.errors import JobError
from ..contract.hyperparameters import Hyperparameters
from ..contract.secrets import Masker, find_secrets
from .messages import Refusal

_LONGEST_LINE = 2**16
_LONGEST_CAUSE = 1000


def say(text: str) -> None:
    print(f"trainshed: {masked(text)}", flush=True)


def masked(text: str) -> str:
    """Without the environment's secrets, and without those that the text itself shows to be."""
    text = _secrets().text(text)
    return find_secrets(Hyperparameters({}), {"": text}).text(text)


def describe(error: BaseException) -> str:
    """In one line."""
    message = " ".join(masked(str(error)[:_LONGEST_LINE]).split())[:_LONGEST_CAUSE]
    if isinstance(error, JobError | Refusal):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


@contextlib.contextmanager
def masking_output() -> Iterator[None]:
    """Inside, all that this process and its children print passes through one thread."""
    source, sink = os.pipe()
    outputs = {stream: os.dup(stream) for stream in (1, 2)}
    relay = threading.Thread(target=_relay, args=(source, outputs[1]), daemon=True)
    relay.start()
    for stream in outputs:
        os.dup2(sink, stream)
    os.close(sink)
    try:
        yield
    finally:
        sys.stdout.flush()
        for stream, original in outputs.items():
            os.dup2(original, stream)
        relay.join(timeout=1)  # A process that a handler left behind may hold the pipe open.


def _relay(source: int, output: int) -> None:
    with open(source, "rb") as lines, open(output, "wb", buffering=0, closefd=False) as log:
        while line := lines.readline(_LONGEST_LINE):
            with contextlib.suppress(OSError):  # The server outlives its log's reader.
                log.write(_secrets().bytes(line))


@functools.cache
def _secrets() -> Masker:
    return find_secrets(Hyperparameters({}), os.environ)
