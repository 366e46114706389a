"""The real server and its workers, with handlers that need no framework."""

import http.client
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.processes import is_alive, wait_until
from support.serving import Served

OBEDIENT = """
    import json, os, pathlib, subprocess, time

    ROOT = pathlib.Path(os.environ["SAGEMAKER_BASE_DIR"])
    SERVER = int(pathlib.Path("/proc/self/cmdline").read_text().split("\\0")[-2])

    def wait_for(name):
        (ROOT / f"at-{name}").touch()
        while not (ROOT / name).exists():
            time.sleep(0.01)

    def model_fn(model_dir):
        if (ROOT / "broken").exists():
            raise OSError("the weights are gone")
        if os.environ.get("SLOW_LOAD"):
            wait_for("loaded")

    def input_fn(body, content_type):
        return json.loads(body)

    def parts(order):
        try:
            yield "first\\n"
            wait_for(order["stream"])
            while order.get("endless"):
                yield "more\\n"
            yield order["last"]
        finally:
            (ROOT / "closed").touch()

    def predict_fn(order, model):
        if "wait" in order:
            wait_for(order["wait"])
        if "die" in order:
            (ROOT / "child").write_text(str(os.fork() or time.sleep(1000)))
            os.kill(os.getpid(), order["die"])
        if "escape" in order:
            child = subprocess.Popen(["sleep", "1000"], pass_fds=[SERVER], start_new_session=True)
            (ROOT / "child").write_text(str(child.pid))
            os._exit(7)
        if "raise" in order:
            print("The key is", os.environ["SERVICE_API_KEY"])
            raise RuntimeError(order["raise"] + " " + os.environ["SERVICE_API_KEY"])
        return parts(order) if "stream" in order else {"pid": os.getpid(), **order}

    def output_fn(prediction, accept):
        return prediction
"""
KEY = "k3y-0f-the-service"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("ml")
    server = Served(root, OBEDIENT, SERVICE_API_KEY=KEY, SAGEMAKER_MAX_PAYLOAD_IN_MB=1)
    server.root = root
    yield server.ready()
    server.end()


@pytest.fixture
def aside():
    threads = ThreadPoolExecutor(8)
    yield threads.submit
    threads.shutdown(wait=False)


def test_nothing_is_healthy_until_the_model_has_loaded(serve, tmp_path):
    server = serve(OBEDIENT, SLOW_LOAD=1)
    wait_until((tmp_path / "at-loaded").exists, "model_fn")
    assert server.ping() == 503
    assert server.post({}).error == (503, "The model is loading. Wait until /ping answers 200.")
    (tmp_path / "loaded").touch()
    assert server.ready().send("POST", "/ping").status == 200


@pytest.mark.parametrize(
    ("handler", "variables", "cause"),
    [
        (
            "def model_fn(d): raise OSError('no\\nweights')",
            {},
            "model_fn failed: OSError: no weights",
        ),
        ("import no_such_module", {}, "ModuleNotFoundError: No module named 'no_such_module'"),
        ("import os; os.abort()", {}, "ended on a signal: Aborted, while it loaded the model"),
        ("import sys; sys.exit(3)", {}, "SystemExit: 3"),
        ("import time; time.sleep(999)", {"SAGEMAKER_STARTUP_TIMEOUT": 1}, "took more than 1 s"),
        ("def handle(data, context): pass", {}, "defines none of"),
        ("def model_fn(): pass", {}, "model_fn() must take (model_dir)"),
        ("transform_fn = input_fn = print", {}, "both transform_fn and input_fn"),
        ("", {"SAGEMAKER_PROGRAM": "inferense.py"}, "no such file. Did you mean 'inference.py'?"),
        (None, {}, "It holds nothing."),
        ("", {"SAGEMAKER_MODEL_SERVER_WORKERS": "two"}, "a whole number from 1 to 256"),
    ],
)
def test_a_failed_start_ends_with_its_cause_in_one_line(serve, handler, variables, cause):
    server = serve(handler, **variables)
    assert server.wait() == 255
    last = server.log.splitlines()[-1]
    assert last.startswith("trainshed: The model cannot be served: ") and cause in last


def test_a_stop_during_the_load_ends_the_server(serve, tmp_path):
    server = serve(OBEDIENT, SLOW_LOAD=1)
    wait_until((tmp_path / "at-loaded").exists, "model_fn")
    server.process.terminate()
    assert server.wait() == 0


def test_a_stop_answers_what_has_arrived_and_refuses_the_rest(serve, tmp_path, aside):
    server = serve(OBEDIENT, TRAINSHED_MAX_QUEUE=1).ready()
    running = aside(server.post, {"wait": "go"})
    wait_until((tmp_path / "at-go").exists, "the first request")
    others = [aside(server.post, {"number": number}) for number in range(2)]
    wait_until(lambda: any(each.done() for each in others), "the queue to fill")
    assert server.ping() == 200
    server.process.terminate()
    server.wait_for("Requests still to answer: 2.")
    assert server.ping() == 503
    assert server.post({}).error == (503, "The server is stopping.")
    (tmp_path / "go").touch()
    assert running.result().json["wait"] == "go"
    queued, refused = sorted((each.result() for each in others), key=lambda reply: reply.status)
    assert "number" in queued.json
    assert refused.error == (503, "The queue is full, with 1 requests. Try again later.")
    assert server.wait() == 0
    assert not is_alive(*server.workers)


def test_a_dead_worker_fails_only_its_own_request(serve, tmp_path, aside):
    server = serve(OBEDIENT, SAGEMAKER_MODEL_SERVER_WORKERS=2).ready()
    running = aside(server.post, {"wait": "go"})
    wait_until((tmp_path / "at-go").exists, "the first request")
    assert server.post({"die": signal.SIGKILL}).error == (
        500,
        "The worker that had this request was killed, perhaps for lack of memory.",
    )
    wait_until(lambda: not is_alive((tmp_path / "child").read_text()), "its child's end")
    replacement = server.post({}).json["pid"]
    (tmp_path / "go").touch()
    assert running.result().json["pid"] in server.workers[:2]
    assert replacement not in server.workers[:2]


def test_a_death_is_noticed_though_a_daemon_holds_the_workers_connection(serve, tmp_path):
    server = serve(OBEDIENT).ready()
    try:
        reply = server.post({"escape": True})
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)
    assert reply.error == (500, "The worker that had this request exited with 7.")


def test_a_request_that_its_worker_never_read_goes_to_the_next(serve, aside):
    server = serve(OBEDIENT, TRAINSHED_MAX_QUEUE=1).ready()
    wait_until(lambda: server.workers, "the log")
    os.kill(server.workers[0], signal.SIGSTOP)
    replies = [aside(server.post, {}) for _ in range(3)]
    wait_until(lambda: any(each.done() for each in replies), "the queue to fill")
    os.kill(server.workers[0], signal.SIGKILL)
    statuses = {each.result().status for each in replies}
    assert statuses == {200, 503}


def test_a_worker_that_overruns_is_replaced(serve):
    server = serve(OBEDIENT, SAGEMAKER_MODEL_SERVER_TIMEOUT=2).ready()
    reply = server.post({"wait": "never"})
    assert reply.error == (504, "The worker that had this request took more than 2 s.")
    wait_until(lambda: len(server.workers) == 2, "the replacement")
    assert not is_alive(server.workers[0])


def test_the_server_ends_when_no_worker_can_load_again(serve, tmp_path):
    server = serve(OBEDIENT).ready()
    (tmp_path / "broken").touch()
    assert server.post({"die": signal.SIGSEGV}).status == 500
    assert server.ping() != 200
    assert server.wait() == 255
    assert server.log.splitlines()[-1].endswith("model_fn failed: OSError: the weights are gone")


def test_workers_end_with_a_killed_server(serve):
    server = serve(OBEDIENT).ready()
    worker = server.post({}).json["pid"]
    server.process.kill()
    wait_until(lambda: not is_alive(worker), "the worker's end")


def test_a_handlers_error_shows_no_secret(shared):
    reply = shared.post({"raise": "postgres://me:hunter22x@db refused"})
    assert reply.error == (
        500,
        "predict_fn failed: RuntimeError: postgres://me:******@db refused ******",
    )
    shared.wait_for("in predict_fn")
    assert "The key is ******" in shared.log
    assert KEY not in shared.log and "hunter22x" not in shared.log


def test_bad_requests_are_refused_with_the_reason(shared):
    status, message = shared.post("{oops").error
    assert status == 400 and message.startswith("input_fn failed: JSONDecodeError")
    assert shared.post(b"\xff{}").error[0] == 400
    assert shared.post(" " * 2**20 + "{}").error == (
        413,
        "The request is larger than 1 MB. Split it, or raise SAGEMAKER_MAX_PAYLOAD_IN_MB.",
    )
    with socket.create_connection((shared.host, shared.port)) as raw:
        raw.sendall(b"not HTTP at all\r\n\r\n")
        assert b" 400 " in raw.recv(100)
    assert shared.post({"a": 1}).json["a"] == 1


def test_a_chunked_request_is_read_whole_up_to_the_limit(shared):
    assert shared.send("POST", "/invocations", iter([b'{"a"', b": 2}"])).json["a"] == 2
    assert shared.send("POST", "/invocations", iter([b" " * 2**20, b"{}"])).status == 413


def start_stream(server, order):
    connection = server.connect()
    connection.request("POST", "/invocations", order)
    response = connection.getresponse()
    assert response.readline() == b"first\n"
    return connection, response


def test_a_stream_arrives_in_parts(shared):
    _, response = start_stream(shared, '{"stream": "a", "last": "the end"}')
    (shared.root / "a").touch()
    assert response.read() == b"the end"


def test_a_stream_that_fails_does_not_look_complete(shared):
    _, response = start_stream(shared, '{"stream": "b"}')
    (shared.root / "b").touch()
    with pytest.raises(http.client.IncompleteRead):
        response.read()


def test_a_stream_ends_when_its_client_leaves(shared):
    worker = shared.post({}).json["pid"]
    (shared.root / "closed").unlink(missing_ok=True)
    connection, response = start_stream(shared, '{"stream": "c", "endless": true}')
    response.close()
    connection.close()
    (shared.root / "c").touch()
    assert shared.post({}).json["pid"] == worker
    assert (shared.root / "closed").exists()


@pytest.mark.parametrize(("flag", "strategy"), [("true", "MULTI_RECORD"), ("True", "MultiRecord")])
def test_a_transform_job_is_told_its_parameters(serve, flag, strategy):
    server = serve(OBEDIENT, SAGEMAKER_BATCH=flag, SAGEMAKER_MODEL_SERVER_WORKERS=2).ready()
    assert server.send("GET", "/execution-parameters").json == {
        "MaxConcurrentTransforms": 2,
        "BatchStrategy": strategy,
        "MaxPayloadInMB": 6,
    }
