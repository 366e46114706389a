"""Latency, memory and throughput, beside TorchServe and Multi Model Server.

    python benchmarks/serving/against_aws.py TOOLKITS DISTILBERT SST2/dev.tsv

servers.py says what TOOLKITS is. DISTILBERT is a folder of
distilbert-base-uncased-finetuned-sst-2-english. The clients share the machine with the servers.
"""

import argparse
import asyncio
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


def trivial(name, toolkits, requests):
    """The median latency in ms, of the half after the warm-up, and the memory."""
    with model_root(TRIVIAL) as root, running(name, root, toolkits) as server:
        assert first_answer(server, b"[1]") == (200, b"[1]")
        times = []
        # A bare socket, since http.client would add its own tenth of a millisecond.
        with socket.create_connection(("127.0.0.1", server.port), 60) as link:
            for _ in range(requests):
                began, answer = time.perf_counter(), b""
                link.sendall(REQUEST)
                while not answer.endswith(b"\r\n\r\n[1]"):
                    answer += link.recv(4096) or sys.exit(f"{name} closed the connection.")
                times.append(time.perf_counter() - began)
        return 1000 * statistics.median(times[requests // 2 :]), *server.memory()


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

    results = {name: trivial(name, arguments.toolkits, arguments.requests) for name in SERVERS}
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
