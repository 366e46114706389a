"""Start and teardown as the hosts grow. All the hosts share this machine, on loopback."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stage import write_job

from trainshed.contract.machine import free_port
from trainshed.contract.verdict import Verdict
from trainshed.supervise.diagnose.failure import Failure
from trainshed.supervise.link import messages

SCRIPT = "open('running', 'w'); open('gate').read(); raise ValueError"


def start(folder, host, hosts, port):
    root = Path(folder, host)
    write_job(root, host, hosts, {"trainshed_link_port": port}, SCRIPT, "lo")
    os.mkfifo(root / "code" / "gate")
    environment = os.environ | {"SAGEMAKER_BASE_DIR": str(root)}
    train = Path(sys.executable).with_name("train")
    return subprocess.Popen([train], env=environment, stderr=subprocess.DEVNULL)


def names(count):
    return [f"127.0.{number // 250}.{number % 250 + 1}" for number in range(count)]


def real_hosts(folder, count):
    """Until every worker runs, and from one worker's failure until every `train` has exited."""
    hosts, port, began = names(count), free_port(), time.monotonic()
    trains = [start(folder, host, hosts, port) for host in hosts]
    for host in hosts:
        while not Path(folder, host, "code", "running").exists():
            time.sleep(0.005)
    running = time.monotonic()
    Path(folder, hosts[-1], "code", "gate").write_text("")
    assert {train.wait() for train in trains} == {1}
    return running - began, time.monotonic() - running


def link_alone(folder, count):
    """One real leader. The followers are sockets that answer at once."""
    hosts, port = names(count), free_port()
    leader = start(folder, hosts[0], hosts, port)
    while socket.socket().connect_ex((hosts[0], port)):
        time.sleep(0.01)

    def send(peer, message):
        peer.write(messages.encode(message))
        peer.flush()

    def expect(peer, kind):
        while (message := messages.decode(peer.readline())) != kind and type(message) is not kind:
            pass

    began = time.monotonic()
    peers = [socket.create_connection((hosts[0], port)).makefile("rwb") for _ in hosts[1:]]
    for peer, host in zip(peers, hosts[1:], strict=True):
        send(peer, messages.Hello(messages.PROTOCOL, host))
        # A script without a distribution does not care how many GPUs its peers have.
        send(peer, messages.Ready(team=hosts[0], processes=1, gpus=-1, port=0, key=""))
    for peer in peers:
        expect(peer, messages.Start)
    running = time.monotonic()
    send(peers[-1], Failure("planted", exit_code=1))
    for peer in peers:
        expect(peer, messages.Notice.ABORT)
        send(peer, messages.Finished(has_model=False))
    for peer in peers:
        expect(peer, Verdict)
        peer.close()
    ended = time.monotonic()
    assert leader.wait() == 1
    return running - began, ended - running


for measure, counts in ((real_hosts, (4, 16, 64)), (link_alone, (64, 512))):
    for count in counts:
        results = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                results.append(measure(folder, count))
        up, down = map(statistics.median, zip(*results, strict=True))
        each = f"{1000 * up / count:.2f} and {1000 * down / count:.2f} ms a host"
        print(f"{measure.__name__}, {count}: start {up:.3f} s, teardown {down:.3f} s; {each}")
