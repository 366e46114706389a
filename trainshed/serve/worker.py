"""A worker process: it loads the model, and then answers the server's batches.

Its arguments are a Source as JSON, and the descriptor of its connection to the server.
"""

import faulthandler
import functools
import importlib
import json
import os
import socket
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from ..contract.errors import JobError
from .batching import answer_together
from .handler import Handler
from .log import describe, masked
from .messages import JSON, LENGTHS, Frame, Refusal, Request, Response, error_body
from .predictor import Predictor, Setup, Source, is_lone_adapter
from .settings import read_settings

_HUB_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.py", "*.safetensors"]
"""A repository often has its weights in several formats."""

Answerer = Callable[[Sequence[Request]], Iterator[tuple[int, Response | Exception]]]
"""Gives each request's place in the batch and its outcome, as soon as that is known."""


class Connection:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")

    def send(self, frame: Frame) -> None:
        try:
            self._socket.sendall(frame.pack())
        except ConnectionError:
            sys.exit()

    def receive(self) -> Frame:
        lengths = self._reader.read(LENGTHS.size)
        if not lengths:
            sys.exit()  # The server has gone.
        head, body = LENGTHS.unpack(lengths)
        return Frame(json.loads(self._reader.read(head)), self._reader.read(body))


def main() -> None:
    faulthandler.enable()
    source, connection = Source(**json.loads(sys.argv[1])), Connection(int(sys.argv[2]))
    del sys.argv[1:]  # A handler that is also a training script may parse them.
    try:
        answer, batch_size = _load(source)
    except BaseException as error:  # A handler may call sys.exit.
        if not isinstance(error, JobError) or error.__cause__:
            _log(error)
        connection.send(Frame({"failure": describe(error)}))
        return
    connection.send(Frame({"batch_size": batch_size}))
    while True:
        frames = [connection.receive()]
        while frames[-1].head["more"]:
            frames.append(connection.receive())
        requests = [Request(frame.head["headers"], bytes(frame.body)) for frame in frames]
        for place, outcome in answer(requests):
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                _reply(connection, place, outcome)
            except Exception as error:
                _reply(connection, place, _failure(error))


def _load(source: Source) -> tuple[Answerer, int]:
    settings = read_settings(os.environ)
    gpu = os.environ.get("TRAINSHED_GPU_ID")
    folder = Path(source.folder)
    has_model = (folder / "config.json").exists() or is_lone_adapter(folder)
    if (name := os.environ.get("HF_MODEL_ID")) and not has_model:
        folder = _download(name)
    setup = Setup(folder, int(gpu) if gpu else None, settings)
    if folder.is_dir():
        os.chdir(folder)

    def load_predictor() -> Predictor:
        predictor: Predictor = importlib.import_module(source.predictor).load(setup)
        return predictor

    if source.handler or not source.predictor:
        handler = Handler(setup, source, load_predictor if source.predictor else None)
        return handler.answer_each, 1
    predictor = load_predictor()
    if predictor.batch_size > 1:
        predictor.batch_size = settings.batch_size or predictor.batch_size
    return functools.partial(answer_together, predictor, setup), predictor.batch_size


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    revision, token = os.environ.get("HF_MODEL_REVISION"), os.environ.get("HF_API_TOKEN")
    download = functools.partial(snapshot_download, name, revision=revision, token=token)
    folder = Path(download(allow_patterns=_HUB_FILES, ignore_patterns="*/*"))
    if not any(folder.glob("*.safetensors")):
        download(allow_patterns="pytorch_model*.bin")
    return folder


def _reply(connection: Connection, place: int, response: Response) -> None:
    head = {"place": place, "status": response.status, "headers": dict(response.headers)}
    if isinstance(response.body, bytes):
        connection.send(Frame(head, response.body))
        return
    for part in response.body:
        connection.send(Frame({**head, "more": True}, part))
        if not connection.receive().head["go_on"]:
            break
    if isinstance(response.body, Generator):
        response.body.close()
    connection.send(Frame(head))


def _failure(error: Exception) -> Response:
    status = error.status if isinstance(error, Refusal) else 500
    if status >= 500 or error.__cause__:
        _log(error)
    return Response(error_body(describe(error)), {"Content-Type": JSON}, status)


def _log(error: BaseException) -> None:
    print(masked("".join(traceback.format_exception(error.__cause__ or error))), end="")


if __name__ == "__main__":
    main()
