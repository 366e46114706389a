"""The server's end of one worker process, and of the requests that it answers."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Callable

from .messages import JSON, Frame, error_body, take_frame
from .plan import Plan
from .settings import MB

_MOST_UNREAD = 25 * MB
"""Of a streamed answer whose client is slower than the model."""


class Call:
    """A request, from its arrival to the end of its answer."""

    def __init__(self, headers: dict[str, str]) -> None:
        self.headers, self.body = headers, bytearray()
        self.is_withdrawn = False
        self.may_retry = True
        """Only once, and only before any of its answer has come."""
        self.expiry: asyncio.TimerHandle | None = None
        self.unread = 0
        self._frames: asyncio.Queue[Frame] = asyncio.Queue()

    def deliver(self, frame: Frame) -> None:
        self.may_retry = False
        self.unread += len(frame.body)
        self._frames.put_nowait(frame)

    def fail(self, message: str, status: int) -> None:
        head = {"status": status, "headers": {"Content-Type": JSON}}
        self.deliver(Frame(head, error_body(message)))

    async def receive(self) -> Frame:
        frame = await self._frames.get()
        self.unread -= len(frame.body)
        return frame


class Worker(asyncio.Protocol):
    """Callbacks pass its frames on, since a task would add turns of the loop to each request."""

    transport: asyncio.Transport

    def __init__(
        self, process: asyncio.subprocess.Process, timeout: int, on_free: Callable[[], None]
    ) -> None:
        self.process = process
        self.batch_size = 1
        self.last_batch_size = 0
        self.calls: dict[int, Call] = {}
        """Those of its batch that it has not finished, by their place there."""
        self.died_before_reading = False
        self.overran: int | None = None
        """The limit in seconds, if it was killed for passing that."""
        self._timeout, self._on_free = timeout, on_free
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._greeting: asyncio.Future[Frame | None] = self._loop.create_future()
        self._closed = asyncio.Event()
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def is_free(self) -> bool:
        is_alive = self.process.returncode is None and not self.transport.is_closing()
        return is_alive and not self.calls

    async def load(self, seconds: int) -> str:
        """Waits until it has the model. Returns why it failed, if it did."""
        if not self._greeting.done():
            self._allow(seconds)
        greeting = await self._greeting
        if not greeting:
            return f"The worker {await self.ending()}, while it loaded the model."
        self.batch_size = greeting.head.get("batch_size", 1)
        return str(greeting.head.get("failure", ""))

    def start(self, batch: list[Call]) -> None:
        self.calls, self.last_batch_size = dict(enumerate(batch)), len(batch)
        frames = [
            Frame({"headers": call.headers, "more": call is not batch[-1]}, call.body).pack()
            for call in batch
        ]
        self.transport.writelines(frames)
        self._allow(self._timeout)

    async def ending(self) -> str:
        """Waits until it is lost, and says how that came."""
        await self._closed.wait()
        self._allow(self._timeout)  # A handler may have closed the connection, and live on.
        code = await self.process.wait()
        if self.overran:
            return f"took more than {self.overran} s"
        if code == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        if code < 0:
            return f"ended on a signal: {signal.strsignal(-code)}"
        return f"exited with {code}"

    def kill(self) -> None:
        """With whatever it has started."""
        self._allow(None)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def data_received(self, data: bytes) -> None:
        self._received += data
        while frame := take_frame(self._received):
            self._allow(None)
            if self._greeting.done():
                self._pass_on(frame)
            else:
                self._greeting.set_result(frame)

    def connection_lost(self, error: Exception | None) -> None:
        # A socket that is closed with unread data in it is reset, and not just ended.
        self.died_before_reading = isinstance(error, ConnectionError)
        if not self._greeting.done():
            self._greeting.set_result(None)
        self._closed.set()

    def _pass_on(self, frame: Frame) -> None:
        call = self.calls[frame.head["place"]]
        call.deliver(frame)
        if frame.head.get("more"):
            is_behind = call.unread - len(frame.body) > _MOST_UNREAD
            if is_behind:
                call.fail(f"More than {_MOST_UNREAD // MB} MB of the answer were not read.", 503)
            self.transport.write(Frame({"go_on": not (is_behind or call.is_withdrawn)}).pack())
        else:
            del self.calls[frame.head["place"]]
        if self.calls:
            self._allow(self._timeout)
        else:
            self._on_free()

    def _allow(self, seconds: int | None) -> None:
        """It is killed unless its next frame comes in that time."""
        if self._watchdog:
            self._watchdog.cancel()
        self._watchdog = self._loop.call_later(seconds, self._overrun, seconds) if seconds else None

    def _overrun(self, seconds: int) -> None:
        self.overran = seconds
        self.kill()


@contextlib.asynccontextmanager
async def started(
    plan: Plan, seat: int, timeout: int, on_free: Callable[[], None]
) -> AsyncIterator[Worker]:
    loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *plan.command,
            str(theirs.fileno()),
            env=plan.environments[seat],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    worker = Worker(process, timeout, on_free)
    worker.transport, _ = await loop.create_unix_connection(lambda: worker, sock=ours)

    async def watch() -> None:
        await process.wait()
        # A child that it forked would keep the connection open, and may have left its group.
        worker.kill()
        loop.call_later(1, worker.transport.abort)

    watcher = asyncio.create_task(watch())
    try:
        yield worker
    finally:
        worker.kill()
        worker.transport.abort()
        await watcher
        loop.call_later(1, _reap_group, process.pid)


def _reap_group(group: int) -> None:
    """As a container's first process, the server inherits a dead worker's children."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
