"""The real `serve` on loopback, and its predictors without a server."""

import http.client
import json
import os
import re
import sys
import textwrap
from typing import NamedTuple

from trainshed.contract.machine import free_port
from trainshed.serve.batching import answer_together
from trainshed.serve.messages import Request
from trainshed.serve.predictor import Setup
from trainshed.serve.settings import read_settings

from .processes import PATIENCE, Logged, wait_until

JSON = "application/json"


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    @property
    def lines(self):
        assert self.status == 200, self.body
        return [json.loads(line) for line in self.body.splitlines()]

    @property
    def events(self):
        assert self.status == 200, self.body
        return [event.removeprefix("data: ") for event in self.body.decode().split("\n\n")[:-1]]

    @property
    def error(self):
        return self.status, json.loads(self.body)["error"]["message"]


def as_request(body, content_type=JSON, **headers):
    if not isinstance(body, bytes | str):
        body = json.dumps(body)
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    encoded = body.encode() if isinstance(body, str) else body
    return Request({"Content-Type": content_type, **named}, encoded)


class Endpoint:
    def __init__(self, port, host="127.0.0.1"):
        self.host, self.port = host, port

    def connect(self):
        return http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE)

    def send(self, method, path, body=None, headers=None):
        connection = self.connect()
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, dict(response.headers), response.read())
        finally:
            connection.close()

    def post(self, body, content_type=JSON, **headers):
        request = as_request(body, content_type, **headers)
        return self.send("POST", "/invocations", request.body, request.headers)

    def ping(self):
        try:
            return self.send("GET", "/ping").status
        except ConnectionError:
            return None


class Served(Logged, Endpoint):
    def __init__(self, root, handler=None, **variables):
        Endpoint.__init__(self, free_port())
        (root / "model").mkdir(parents=True, exist_ok=True)
        if handler is not None:
            (root / "model" / "code").mkdir(exist_ok=True)
            (root / "model" / "code" / "inference.py").write_text(textwrap.dedent(handler))
        environment = {
            **os.environ,
            "SAGEMAKER_BASE_DIR": str(root),
            "SAGEMAKER_BIND_TO_PORT": str(self.port),
            "SAGEMAKER_MODEL_SERVER_WORKERS": "1",
            "TRAINSHED_BIND_TO_HOST": self.host,
            **{name: str(value) for name, value in variables.items()},
        }
        command = [sys.executable, "-m", "trainshed.serve.main"]
        Logged.__init__(self, command, root / f"{self.port}.log", env=environment)

    def ready(self):
        wait_until(lambda: self.process.poll() is not None or self.ping() == 200, "/ping")
        assert self.process.poll() is None, self.log
        return self

    @property
    def workers(self):
        """The process ids of all that have loaded the model so far."""
        return [int(pid) for pid in re.findall(r"as process (\d+)", self.log)]


class Loaded:
    """A predictor in this process, behind the same code as in a worker."""

    def __init__(self, load, folder, **variables):
        self.setup = Setup(folder, None, read_settings(variables))
        self.predictor = load(self.setup)

    def post(self, body, content_type=JSON, **headers):
        return self.together([as_request(body, content_type, **headers)])[0]

    def together(self, requests):
        outcomes = list(answer_together(self.predictor, self.setup, requests))
        assert sorted(place for place, _ in outcomes) == list(range(len(requests)))
        return [as_reply(outcome) for _, outcome in sorted(outcomes, key=lambda pair: pair[0])]


def as_reply(outcome):
    try:
        if isinstance(outcome, Exception):
            raise outcome
        body = outcome.body if isinstance(outcome.body, bytes) else b"".join(outcome.body)
    except Exception as error:
        message = {"error": {"message": str(error)}}
        return Reply(getattr(error, "status", 500), {}, json.dumps(message).encode())
    return Reply(outcome.status, dict(outcome.headers), body)
