"""Feeds a local run's Pipe channels through FIFOs, as SageMaker would."""

import contextlib
import errno
import gzip
import itertools
import os
import shutil
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from ...contract.layout import Layout
from ..jobfile.rehearsal import Rehearsal
from ..jobfile.schema import ChannelSource
from ..source.files import Files
from ..terminal import say

_RECORDIO_MAGIC = 0xCED7230A


@contextlib.contextmanager
def feeding(
    rehearsal: Rehearsal,
    host: str,
    layout: Layout,
    listings: Mapping[str, Files],
    problems: list[str],
) -> Iterator[None]:
    """Feeds the host's pipes until the block ends.

    A pipe that could not be given all of its data adds to `problems`.
    """
    ended = threading.Event()
    for name, channel in rehearsal.channels_of(host).items():
        if channel.mode == "Pipe":
            os.mkfifo(layout.data / f"{name}_0")
            files = rehearsal.share_of(host, name, listings[name])
            arguments = (layout.data / name, files, channel, ended, problems)
            threading.Thread(target=_feed, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _feed(
    base: Path, files: Files, channel: ChannelSource, ended: threading.Event, problems: list[str]
) -> None:
    for epoch in itertools.count():
        descriptor = _await_reader(f"{base}_{epoch}", ended)
        if descriptor is None:
            return
        # A reader may close an epoch early.
        with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
            path = Path(f"{base}_{epoch + 1}")
            try:
                os.mkfifo(path)
                for path in files.values():
                    _send(path, pipe, channel)
            except BrokenPipeError:
                raise
            except (OSError, EOFError, zlib.error) as error:
                # Before the pipe closes, which the job takes for the end of its data.
                problems.append(f"The pipe of channel {base.name} ended early, at {path}: {error}")
                say(problems[-1])


def _await_reader(pipe: str, ended: threading.Event) -> int | None:
    while not ended.is_set():
        try:
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                return None  # The job has removed it.
            ended.wait(0.05)
        else:
            os.set_blocking(descriptor, True)
            return descriptor
    return None


def _send(path: Path, pipe: BinaryIO, channel: ChannelSource) -> None:
    with gzip.open(path) if channel.compression == "Gzip" else path.open("rb") as content:
        if channel.record_wrapper == "RecordIO":
            record = content.read()
            pipe.write(struct.pack("<II", _RECORDIO_MAGIC, len(record)))
            pipe.write(record + bytes(-len(record) % 4))
        else:
            shutil.copyfileobj(content, pipe)
