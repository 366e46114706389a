"""Latency, memory and throughput, beside TorchServe and Multi Model Server.

    python benchmarks/serving/against_aws.py TOOLKITS DISTILBERT SST2/dev.tsv

servers.py says what TOOLKITS is. DISTILBERT is a folder of
distilbert-base-uncased-finetuned-sst-2-english. The clients share the machine with the servers.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import socket
import statistics
import sys
import time
from pathlib import Path

import aiohttp
from servers import MMS, OURS, TORCHSERVE, first_answer, model_root, running

HEADERS = {"Content-Type": "application/json", "Accept": "application/json"}
SERVERS = (OURS, TORCHSERVE, MMS)
CLIENTS = 16
TURN = 100
REQUEST = (
    b"POST /invocations HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    b"Accept: application/json\r\nContent-Length: 3\r\n\r\n[1]"
)
TRIVIAL = """
def model_fn(model_dir):
    return None

def transform_fn(model, body, content_type, accept):
    return body
"""
CLASSIFIER = """
import json
from transformers import pipeline

def model_fn(model_dir):
    return pipeline("text-classification", model_dir)

def transform_fn(model, body, content_type, accept):
    return json.dumps(model(json.loads(body)["inputs"]))
"""


def trivial(toolkits, requests):
    """Each server's median latency in ms, of the half after the warm-up, and its memory."""
    with contextlib.ExitStack() as stack:
        servers, links, times = {}, {}, {name: [] for name in SERVERS}
        for name in SERVERS:
            root = stack.enter_context(model_root(TRIVIAL))
            servers[name] = stack.enter_context(running(name, root, toolkits))
            assert first_answer(servers[name], b"[1]") == (200, b"[1]")
            # A bare socket, since http.client would add its own tenth of a millisecond.
            address = "127.0.0.1", servers[name].port
            links[name] = stack.enter_context(socket.create_connection(address, 60))
        for _ in range(requests // TURN):  # In turns, since the machine's speed drifts.
            for name, link in links.items():
                times[name] += [round_trip(link) for _ in range(TURN)]
        return {
            name: (1000 * statistics.median(times[name][requests // 2 :]), *server.memory())
            for name, server in servers.items()
        }


def round_trip(link):
    began, answer = time.perf_counter(), b""
    link.sendall(REQUEST)
    while not answer.endswith(b"\r\n\r\n[1]"):
        answer += link.recv(4096) or sys.exit("A server closed the connection.")
    return time.perf_counter() - began


async def load(server, sentences, seconds):
    """Answers a second, their median latency in ms, and each sentence's label."""
    turns, labels, times = itertools.cycle(sentences), {}, []
    url, began = f"http://127.0.0.1:{server.port}/invocations", time.perf_counter()

    async def client(session):
        while (sent := time.perf_counter()) < began + seconds:
            sentence = next(turns)
            async with session.post(url, json={"inputs": sentence}, headers=HEADERS) as response:
                assert response.status == 200, await response.text()
                labels[sentence] = json.loads(await response.read())[0]["label"]
            times.append(time.perf_counter() - sent)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return len(times) / (time.perf_counter() - began), 1000 * statistics.median(times), labels


def classify(name, arguments, sentences, handler, batch_size=1):
    workers = len(os.sched_getaffinity(0))  # Every server's default.
    with (
        model_root(handler, arguments.distilbert) as root,
        running(name, root, arguments.toolkits, workers, batch_size) as server,
    ):
        assert first_answer(server, json.dumps({"inputs": "Good."}))[0] == 200
        asyncio.run(load(server, sentences, arguments.seconds / 3))
        return asyncio.run(load(server, sentences, arguments.seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("toolkits", "distilbert", "sentences"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=12)
    arguments = parser.parse_args()

    results = trivial(arguments.toolkits, arguments.requests)
    for name, figures in results.items():
        shares = [ours / theirs for ours, theirs in zip(results[OURS], figures, strict=True)]
        print(
            "{}: a trivial request takes {:.2f} ms; RSS {:.0f} MiB, PSS {:.0f} MiB. "
            "Ours is {:.2f}, {:.2f} and {:.2f} of that.".format(name, *figures, *shares),
            flush=True,
        )

    rows = arguments.sentences.read_text().splitlines()[1:]
    sentences = [row.split("\t")[0].strip() for row in rows]
    sides = {
        "trainshed, batching": (OURS, None),
        "trainshed, with the others' handler": (OURS, CLASSIFIER),
        TORCHSERVE: (TORCHSERVE, CLASSIFIER),
        "TorchServe, batches of 8": (TORCHSERVE, CLASSIFIER, 8),
        MMS: (MMS, CLASSIFIER),
    }
    ours = None
    for title, (name, *setup) in sides.items():
        rate, latency, labels = classify(name, arguments, sentences, *setup)
        ours = ours or (rate, labels)
        shared = labels.keys() & ours[1].keys()
        equal = sum(labels[sentence] == ours[1][sentence] for sentence in shared)
        print(
            f"{title}: {rate:.1f} answers a second, in {latency:.0f} ms. Ours is "
            f"{ours[0] / rate:.2f} times that. {equal} of {len(shared)} labels are equal.",
            flush=True,
        )


if __name__ == "__main__":
    main()
