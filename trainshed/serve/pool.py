"""The queue of requests, and the workers that take batches from it and are replaced if they die."""

import asyncio
import math
from collections import deque

from ..contract.errors import JobError
from .log import say
from .messages import Refusal
from .plan import Plan
from .process import Call, Worker, started
from .settings import MB, Settings

_MOST_FAILED_LOADS = 5
_MOST_BATCH_BYTES = MB // 4
"""A larger request is a batch of its own, so that small ones do not wait inside its worker."""


class Pool:
    def __init__(self, settings: Settings) -> None:
        self.size = 0
        self.has_started = False
        """Whether every worker has loaded the model. Until then, one that fails ends the server."""
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._ready: list[Worker] = []
        self._waiting: deque[Call] = deque()
        self._delay: asyncio.TimerHandle | None = None
        """It runs while a free worker waits for a fuller batch."""

    @property
    def is_ready(self) -> bool:
        return self.has_started and bool(self._ready)

    def submit(self, call: Call) -> None:
        if len(self._waiting) >= self._settings.max_queue:
            raise Refusal(
                f"The queue is full, with {len(self._waiting)} requests. Try again later.", 503
            )
        self._waiting.append(call)
        self._hand_out()
        if self._waiting:
            self._limit_wait(call)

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
            async with started(plan, seat, self._settings.timeout, self._hand_out) as worker:
                failure = await worker.load(self._settings.startup_timeout)
                if not failure:
                    failed_loads = 0
                    await self._employ(worker, seat)
                    continue
            failed_loads += 1
            if not self.has_started or (failed_loads >= _MOST_FAILED_LOADS and not self._ready):
                raise JobError(failure)
            say(f"Worker {seat} could not load the model, and tries again: {failure}")
            await asyncio.sleep(min(0.1 * 2 ** min(failed_loads, 10), 30))

    async def _employ(self, worker: Worker, seat: int) -> None:
        """Until it is lost."""
        self._ready.append(worker)
        say(f"Worker {seat} has loaded the model, as process {worker.process.pid}.")
        if not self.has_started and len(self._ready) == self.size:
            self.has_started = True
            say(f"Ready on port {self._settings.port}.")
        message, status = "The server has stopped.", 503
        try:
            self._hand_out()
            ending = await worker.ending()
            say(f"Worker {seat} {ending}, and is replaced.")
            message = f"The worker that had this request {ending}."
            status = 504 if worker.overran else 500
        finally:
            self._ready.remove(worker)
            for call in reversed(worker.calls.values()):
                if worker.died_before_reading and call.may_retry and not worker.overran:
                    self._retry(call)
                else:
                    call.fail(message, status)

    def _retry(self, call: Call) -> None:
        call.may_retry = False
        if not call.is_withdrawn:
            self._waiting.appendleft(call)
            self._limit_wait(call)
            self._loop.call_soon(self._hand_out)

    def _hand_out(self, has_waited: bool = False) -> None:
        """Gives the free workers their batches."""
        for worker in self._ready:
            # The last batch's clients are about to ask again. A lone client never waits.
            enough = 1 if has_waited else max(1, worker.last_batch_size)
            if len(self._waiting) >= enough and worker.is_free:
                worker.start(self._take_batch(worker.batch_size))
        is_delayed = bool(self._waiting) and any(worker.is_free for worker in self._ready)
        if is_delayed and not self._delay:
            self._delay = self._loop.call_later(self._settings.batch_delay, self._end_delay)
        elif self._delay and not is_delayed:
            self._delay.cancel()
            self._delay = None

    def _end_delay(self) -> None:
        self._delay = None
        self._hand_out(has_waited=True)

    def _take_batch(self, most: int) -> list[Call]:
        """At most a worker's even share of all that is unanswered."""
        everything = len(self._waiting) + sum(len(worker.calls) for worker in self._ready)
        share = min(most, math.ceil(everything / len(self._ready)))
        batch = [self._waiting.popleft()]
        size = len(batch[0].body)
        while self._waiting and len(batch) < share:
            size += len(self._waiting[0].body)
            if size > _MOST_BATCH_BYTES:
                break
            batch.append(self._waiting.popleft())
        return batch

    def _limit_wait(self, call: Call) -> None:
        if call.expiry:
            call.expiry.cancel()
        call.expiry = self._loop.call_later(self._settings.timeout, self._expire, call)

    def _expire(self, call: Call) -> None:
        if call in self._waiting:
            self._waiting.remove(call)
            call.fail(f"No worker was free for {self._settings.timeout} s. Try again later.", 503)
