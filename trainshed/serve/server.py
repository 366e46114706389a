"""The HTTP side: SageMaker's three paths, and the limits on what they take."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..contract.errors import JobError
from .log import say
from .messages import JSON, Frame, Refusal, error_body
from .pool import Pool
from .process import Call
from .settings import MB, Settings

_MOST_HELD = 1024 * MB
"""Of all the requests' bodies together."""
_TRANSFORM_PAYLOAD_MB = 6
_MOST_TRANSFORM_MB = 100
"""SageMaker's limit for the payload times the concurrency."""


class Server:
    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._settings, self._pool = settings, pool
        self._is_draining = False
        self._open_requests = 0
        self._held_bytes = 0

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/ping", self._ping),
            web.post("/ping", self._ping),
            web.get("/execution-parameters", self._execution_parameters),
            web.post("/invocations", self._invoke),
            web.post("/v1/chat/completions", self._invoke),
        ]

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits for the answers to the others."""
        self._is_draining = True
        say(f"Stopping. Requests still to answer: {self._open_requests}.")
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        while self._open_requests and clock() < deadline:
            await asyncio.sleep(0.02)

    async def _ping(self, _: web.Request) -> web.Response:
        if self._is_draining:
            return _refuse(Refusal("The server is stopping.", 503))
        if not self._pool.is_ready:
            return _refuse(Refusal("The model is loading.", 503))
        return web.json_response({"status": "Healthy"})

    async def _execution_parameters(self, _: web.Request) -> web.Response:
        limit = self._settings.max_body // MB
        is_stated = bool(os.environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB"))
        payload = min(limit, _MOST_TRANSFORM_MB) if is_stated else _TRANSFORM_PAYLOAD_MB
        # Only the SDK's local mode writes True, and it fails on the documented spelling.
        is_local_mode = os.environ.get("SAGEMAKER_BATCH") == "True"
        concurrency = min(self._pool.size, _MOST_TRANSFORM_MB // payload)
        return web.json_response(
            {
                "MaxConcurrentTransforms": max(1, concurrency),
                "BatchStrategy": "MultiRecord" if is_local_mode else "MULTI_RECORD",
                "MaxPayloadInMB": payload,
            }
        )

    async def _invoke(self, request: web.Request) -> web.StreamResponse:
        call = Call(dict(request.headers))
        self._open_requests += 1
        try:
            self._admit(request)
            await self._read(request, call.body)
            self._pool.submit(call)
            first = await call.receive()
            if first.head.get("more"):
                return await _stream(request, call, first)
            return await _send(request, first)
        except Refusal as refusal:
            return _refuse(refusal)
        finally:  # aiohttp cancels this when the client leaves.
            self._pool.withdraw(call)
            self._open_requests -= 1
            self._held_bytes -= len(call.body)

    def _admit(self, request: web.Request) -> None:
        if self._is_draining:
            raise Refusal("The server is stopping.", 503)
        if not self._pool.has_started:
            raise Refusal("The model is loading. Wait until /ping answers 200.", 503)
        self._check_size(request.content_length or 0)

    async def _read(self, request: web.Request, body: bytearray) -> None:
        async def read_all() -> None:
            async for chunk in request.content.iter_any():
                body.extend(chunk)
                self._held_bytes += len(chunk)
                self._check_size(len(body))

        try:
            if request.content.is_eof():  # It has all arrived, which spares a task and a timer.
                await read_all()
            else:
                await asyncio.wait_for(read_all(), self._settings.timeout)
        except asyncio.TimeoutError:
            raise Refusal(f"The body did not arrive in {self._settings.timeout} s.", 408) from None
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise Refusal(f"The body cannot be read: {error}") from None

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_body:
            raise Refusal(
                f"The request is larger than {self._settings.max_body // MB} MB. "
                "Split it, or raise SAGEMAKER_MAX_PAYLOAD_IN_MB.",
                413,
            )
        if self._held_bytes > _MOST_HELD:
            raise Refusal(f"The server already holds {_MOST_HELD // MB} MB of requests.", 503)


@contextlib.asynccontextmanager
async def listening(settings: Settings, pool: Pool) -> AsyncIterator[Server]:
    server, application = Server(settings, pool), web.Application()
    application.add_routes(server.routes())
    runner = web.AppRunner(
        application, access_log=None, handler_cancellation=True, shutdown_timeout=1
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=1024).start()
    except OSError as error:
        raise JobError(f"Port {settings.port} cannot be opened: {error.strerror}.") from None
    try:
        yield server
    finally:
        await runner.cleanup()


async def _send(request: web.Request, frame: Frame) -> web.Response:
    """Here and not after the handler, so that a stop waits for it."""
    status, headers = frame.head["status"], frame.head["headers"]
    response = web.Response(body=frame.body, status=status, headers=headers)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()
    return response


async def _stream(request: web.Request, call: Call, frame: Frame) -> web.StreamResponse:
    response = web.StreamResponse(status=frame.head["status"], headers=frame.head["headers"])
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        while frame.head.get("more"):
            await response.write(frame.body)
            frame = await call.receive()
        if frame.head["status"] >= 400 and request.transport:
            # The status has been sent, so only a missing last chunk can tell of the failure.
            if response.content_type == "text/event-stream":
                await response.write(b"data: " + frame.body + b"\n")
            request.transport.close()
    return response


def _refuse(refusal: Refusal) -> web.Response:
    return web.Response(body=error_body(str(refusal)), status=refusal.status, content_type=JSON)
