"""A minute of load, with killed workers and malformed requests. It counts what is lost.

    python benchmarks/serving/chaos.py [SECONDS]

The handler copies all that its worker is about to read, so a failed request can be traced there.
"""

import asyncio
import collections
import itertools
import json
import os
import random
import re
import signal
import sys
import time

import aiohttp
from servers import OURS, first_answer, model_root, running

CLIENTS, WORKERS = 16, 3
HANDLER = """
import json, os, socket, time

def model_fn(model_dir):
    copy = open(f"{model_dir}/read-{os.getpid()}", "wb", buffering=0)

    # A note made after the read would miss a request whose worker is killed between the two.
    def readinto(self, buffer):
        size = copy.write(self._sock.recv(len(buffer), socket.MSG_PEEK))
        return size and self._sock.recv_into(buffer, size)

    socket.SocketIO.readinto = readinto
    return "model"

def input_fn(body, content_type):
    return json.loads(body)["id"]

def predict_fn(number, model):
    busy_until = time.process_time() + 0.005
    while time.process_time() < busy_until:
        pass
    return {"id": number}

def output_fn(prediction, accept):
    return prediction
"""
BAD_BODIES = (b"", b"{", b"\xff\xfe", b"[" * 100_000, b'{"other": 1}')
BAD_HTTP = (
    b"\x00\x01 garbage\r\n\r\n",
    b"POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\n{",
    b"POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999999\r\n\r\n",
    b"POST /invocations HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
)


async def storm(server, seconds):
    url, end = f"http://127.0.0.1:{server.port}", time.monotonic() + seconds
    numbers, dice = itertools.count(1), random.Random(0)
    counts, failed, killed, pings = collections.Counter(), [], [], []

    def post(session, number, **body):
        return session.post(f"{url}/invocations", headers={"X-Id": f"request-{number}"}, **body)

    async def ask(session):
        number = next(numbers)
        async with post(session, number, json={"id": number}) as response:
            if response.status == 200:
                assert await response.json() == {"id": number}
                counts["answered"] += 1
            else:
                failed.append(number)

    async def misbehave(session):
        number = next(numbers)
        async with post(session, number, data=dice.choice(BAD_BODIES)) as response:
            if 400 <= response.status < 500:
                counts["bad bodies refused"] += 1
            else:
                failed.append(number)
        _, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(dice.choice(BAD_HTTP))
        await asyncio.sleep(0.05)
        writer.close()
        counts["broken connections"] += 1

    async def ping(session):
        began = time.monotonic()
        async with session.get(f"{url}/ping") as response:
            counts[f"pings that got {response.status}"] += 1
        pings.append(time.monotonic() - began)
        await asyncio.sleep(0.1)

    async def kill(_session):
        await asyncio.sleep(dice.uniform(1, 3))
        loaded = map(int, re.findall(r"as process (\d+)", server.log.read_text()))
        if alive := [pid for pid in loaded if pid not in killed]:
            killed.append(dice.choice(alive))
            os.kill(killed[-1], signal.SIGKILL)

    async def repeat(action, session):
        while time.monotonic() < end:
            await action(session)

    async with aiohttp.ClientSession() as session:
        actions = [*[ask] * CLIENTS, misbehave, ping, kill]
        await asyncio.gather(*(repeat(action, session) for action in actions))
    return counts, failed, killed, max(pings)


def main(seconds=60):
    with model_root(HANDLER) as root, running(OURS, root, workers=WORKERS) as server:
        first_answer(server, json.dumps({"id": 0}))
        counts, failed, killed, slowest_ping = asyncio.run(storm(server, float(seconds)))
        copies = [(root / "model" / f"read-{pid}").read_bytes() for pid in killed]
    read = [re.findall(rb"request-(\d+)", copy) for copy in copies]
    last_read = {int(numbers[-1]) for numbers in read if numbers}
    others = [number for number in failed if number not in last_read]
    print(", ".join(f"{count:,} {what}" for what, count in sorted(counts.items())) + ".")
    print(f"The slowest /ping took {1000 * slowest_ping:.0f} ms.")
    print(
        f"{len(killed)} workers were killed, and {len(failed)} requests failed. "
        f"{len(others)} of those were not the last that a killed worker had read."
    )
    return bool(others) or slowest_ping > 2


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
