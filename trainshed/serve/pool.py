"""The queue of requests, and the workers that take batches from it and are replaced if they die."""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from ..contract.errors import JobError
from .log import say
from .messages import JSON, LENGTHS, Frame, Refusal, error_body
from .plan import Plan
from .settings import MB, Settings

_MOST_FAILED_LOADS = 5
_MOST_BATCH_BYTES = MB // 4
"""A larger request is a batch of its own, so that small ones do not wait inside its worker."""
_MOST_UNREAD = 25 * MB
"""Of a streamed answer whose client is slower than the model."""


@dataclass(eq=False)
class Call:
    """A request, from its arrival to the end of its answer."""

    headers: dict[str, str]
    body: bytearray = field(default_factory=bytearray)
    is_withdrawn: bool = False
    may_retry: bool = True
    """Only once, and only before any of its answer has come."""
    expiry: asyncio.TimerHandle | None = None
    unread: int = 0
    _frames: asyncio.Queue[Frame] = field(default_factory=asyncio.Queue)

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


class WorkerLost(Exception):
    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


@dataclass(eq=False)
class Worker:
    """The server's end of one worker process."""

    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    batch_size: int = 1
    calls: dict[int, Call] = field(default_factory=dict)
    """Those of its batch that it has not finished, by their place there."""
    died_before_reading: bool = False
    has_overrun: bool = False

    def send(self, *frames: Frame) -> None:
        self.died_before_reading = self.reader.at_eof()
        self.writer.write(b"".join(frame.pack() for frame in frames))

    async def receive(self, seconds: int) -> Frame:
        watchdog = asyncio.get_running_loop().call_later(seconds, self._overrun)
        try:
            head, body = LENGTHS.unpack(await self.reader.readexactly(LENGTHS.size))
            return Frame(
                json.loads(await self.reader.readexactly(head)), await self.reader.readexactly(body)
            )
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            # A socket that is closed with unread data in it is reset, and not just ended.
            self.died_before_reading |= isinstance(error, ConnectionError)
            await self.process.wait()
            if self.has_overrun:
                raise WorkerLost(f"took more than {seconds} s", 504) from None
            raise WorkerLost(self.ending()) from None
        finally:
            watchdog.cancel()

    def kill(self) -> None:
        """With whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def ending(self) -> str:
        code = self.process.returncode or 0
        if code == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        return (
            f"ended on a signal: {signal.strsignal(-code)}" if code < 0 else f"exited with {code}"
        )

    def _overrun(self) -> None:
        self.has_overrun = True
        self.kill()


class Pool:
    def __init__(self, settings: Settings) -> None:
        self.size = 0
        self.has_started = False
        """Whether every worker has loaded the model. Until then, one that fails ends the server."""
        self._settings = settings
        self._ready: set[Worker] = set()
        self._waiting: deque[Call] = deque()
        self._news = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self.has_started and bool(self._ready)

    def submit(self, call: Call) -> None:
        if len(self._waiting) >= self._settings.max_queue:
            raise Refusal(
                f"The queue is full, with {len(self._waiting)} requests. Try again later.", 503
            )
        loop = asyncio.get_running_loop()
        call.expiry = loop.call_later(self._settings.timeout, self._expire, call)
        self._waiting.append(call)
        self._news.set()

    def withdraw(self, call: Call) -> None:
        """Nobody waits for its answer any longer."""
        call.is_withdrawn = True
        if call.expiry:
            call.expiry.cancel()
        if call in self._waiting:
            self._waiting.remove(call)

    async def run(self, plan: Plan) -> None:
        """Until it is cancelled, or the model cannot be loaded."""
        self.size = len(plan.environments)
        seats = [asyncio.create_task(self._keep_seat(plan, seat)) for seat in range(self.size)]
        try:
            await asyncio.gather(*seats)
        finally:
            for seat in seats:
                seat.cancel()
            await asyncio.gather(*seats, return_exceptions=True)
            for call in self._waiting:
                call.fail("The server has stopped.", 503)

    async def _keep_seat(self, plan: Plan, seat: int) -> None:
        failed_loads = 0
        while True:
            async with _started(plan, seat, self._news.set) as worker:
                failure = await self._load(worker)
                if not failure:
                    failed_loads = 0
                    await self._employ(worker, seat)
                    continue
            failed_loads += 1
            if not self.has_started or (failed_loads >= _MOST_FAILED_LOADS and not self._ready):
                raise JobError(failure)
            say(f"Worker {seat} could not load the model, and tries again: {failure}")
            await asyncio.sleep(min(0.1 * 2 ** min(failed_loads, 10), 30))

    async def _load(self, worker: Worker) -> str:
        """Why it failed, if it did."""
        try:
            greeting = (await worker.receive(self._settings.startup_timeout)).head
        except WorkerLost as loss:
            return f"The worker {loss}, while it loaded the model."
        worker.batch_size = greeting.get("batch_size", 1)
        return str(greeting.get("failure", ""))

    async def _employ(self, worker: Worker, seat: int) -> None:
        """Until it is lost."""
        self._ready.add(worker)
        say(f"Worker {seat} has loaded the model, as process {worker.process.pid}.")
        if not self.has_started and len(self._ready) == self.size:
            self.has_started = True
            say(f"Ready on port {self._settings.port}.")
        message, status = "The server has stopped.", 503
        try:
            size = 0
            while True:
                await self._take_batch(worker, size)
                size = len(worker.calls)
                await self._run_batch(worker)
        except WorkerLost as loss:
            say(f"Worker {seat} {loss}, and is replaced.")
            message, status = f"The worker that had this request {loss}.", loss.status
        finally:
            self._ready.remove(worker)
            for call in reversed(worker.calls.values()):
                if worker.died_before_reading and call.may_retry and not worker.has_overrun:
                    call.may_retry = False
                    self._waiting.appendleft(call)
                    self._news.set()
                else:
                    call.fail(message, status)

    async def _take_batch(self, worker: Worker, last_size: int) -> None:
        while not worker.calls:
            await self._wait_for(1, worker)
            if len(self._waiting) < last_size:
                # The last batch's clients are about to ask again. A lone client never waits.
                with contextlib.suppress(asyncio.TimeoutError):
                    more = self._wait_for(last_size, worker)
                    await asyncio.wait_for(more, self._settings.batch_delay)
            everything = len(self._waiting) + sum(len(each.calls) for each in self._ready)
            share = min(worker.batch_size, math.ceil(everything / len(self._ready)))
            size = 0
            while self._waiting and len(worker.calls) < share:
                size += len(self._waiting[0].body)
                if worker.calls and size > _MOST_BATCH_BYTES:
                    break
                worker.calls[len(worker.calls)] = self._waiting.popleft()

    async def _wait_for(self, count: int, worker: Worker) -> None:
        while worker.process.returncode is None:
            if len(self._waiting) >= count:
                return
            self._news.clear()
            await self._news.wait()
        raise WorkerLost(worker.ending())

    async def _run_batch(self, worker: Worker) -> None:
        calls, timeout = worker.calls, self._settings.timeout
        frames = [
            Frame({"headers": call.headers, "more": place + 1 < len(calls)}, bytes(call.body))
            for place, call in calls.items()
        ]
        worker.send(*frames)
        while calls:
            frame = await worker.receive(timeout)
            call = calls[frame.head["place"]]
            call.deliver(frame)
            if not frame.head.get("more"):
                del calls[frame.head["place"]]
                continue
            is_behind = call.unread - len(frame.body) > _MOST_UNREAD
            if is_behind:
                call.fail(f"More than {_MOST_UNREAD // MB} MB of the answer were not read.", 503)
            worker.send(Frame({"go_on": not (is_behind or call.is_withdrawn)}))

    def _expire(self, call: Call) -> None:
        if call in self._waiting:
            self._waiting.remove(call)
            call.fail(f"No worker was free for {self._settings.timeout} s. Try again later.", 503)


@contextlib.asynccontextmanager
async def _started(plan: Plan, seat: int, on_exit: Callable[[], None]) -> AsyncIterator[Worker]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *plan.command,
            str(theirs.fileno()),
            env=plan.environments[seat],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    worker = Worker(process, *await asyncio.open_connection(sock=ours, limit=MB))

    async def watch() -> None:
        await process.wait()
        # A child that it forked would keep the connection open, and may have left its group.
        worker.kill()
        asyncio.get_running_loop().call_later(1, worker.writer.transport.abort)
        on_exit()

    watcher = asyncio.create_task(watch())
    try:
        yield worker
    finally:
        worker.kill()
        worker.writer.close()
        await watcher
        asyncio.get_running_loop().call_later(1, _reap_group, process.pid)


def _reap_group(group: int) -> None:
    """As a container's first process, the server inherits a dead worker's children."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
