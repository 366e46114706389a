"""Runs a user's inference.py, as AWS's PyTorch and Hugging Face toolkits do."""

import importlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..contract.errors import JobError
from . import formats, toolkit
from .context import Context
from .formats import CSV, LINES
from .log import describe
from .messages import JSON, Refusal, Request, Response
from .predictor import Predictor, Setup, Source

_ARGUMENTS = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "body", "content_type", "accept"),
}
_STEPS = ("input_fn", "predict_fn", "output_fn")
_NEVER_THE_REQUEST = (NameError, ImportError, MemoryError, FileNotFoundError)
_MALFORMED = (json.JSONDecodeError, UnicodeDecodeError)
_SET_BY_THE_SERVER = ("content-length", "transfer-encoding", "connection")


class Handler:
    def __init__(
        self, setup: Setup, source: Source, load_predictor: Callable[[], Predictor] | None
    ) -> None:
        self._setup = setup
        self._context = Context(setup)
        self._functions = _import_functions(source, self._context) if source.handler else {}
        folder = str(setup.folder)
        self._set_up("pre_model_fn", folder)
        if "model_fn" in self._functions:
            self._model = self._set_up("model_fn", folder)
        elif load_predictor:
            self._model = load_predictor().for_handler()
        else:
            self._model = toolkit.load_torchscript(setup.folder, setup.device)
        self._set_up("model_warmup_fn", folder, self._model)
        # Nothing says which toolkit a handler was written for, so what it has loaded decides.
        self._is_hugging_face = bool(setup.settings.task) or "transformers" in sys.modules
        self._is_hugging_face |= isinstance(self._model, Predictor)

    def answer_each(
        self, requests: Sequence[Request]
    ) -> Iterator[tuple[int, Response | Exception]]:
        for place, request in enumerate(requests):
            try:
                yield place, self._answer(request)
            except Exception as error:
                yield place, error

    def _set_up(self, name: str, *arguments: Any) -> Any:
        try:
            return self._functions[name](*arguments) if name in self._functions else None
        except Exception as error:
            raise JobError(f"{name} failed: {describe(error)}") from error

    def _answer(self, request: Request) -> Response:
        self._context.begin(request.headers)
        content_type = request.header("Content-Type")
        accept = formats.accepted(request, self._setup.settings)
        if "transform_fn" in self._functions:
            body = _as_handlers_get_it(request.body, content_type)
            result = self._call("transform_fn", self._model, body, content_type, accept or JSON)
        elif "input_fn" in self._functions:
            body = _as_handlers_get_it(request.body, content_type)
            result = self._finish(self._call("input_fn", body, content_type), accept or JSON)
        else:
            result = self._answer_with_default_input(request, accept)
        return self._response(result, accept or JSON)

    def _answer_with_default_input(self, request: Request, accept: str) -> Any:
        content_type = request.header("Content-Type")
        kind = formats.media_type(content_type)
        if kind == CSV and not self._functions:  # Each row gets an answer, even if it is alone.
            rows = toolkit.read_rows(request.body.strip(), content_type, empty=None)
            return self._finish(toolkit.float_tensor(rows, self._setup.device), accept or JSON)
        if kind not in (JSON, LINES):
            data = toolkit.default_input(request.body, content_type, self._setup.device)
            return self._finish(data, accept or JSON)
        documents = formats.read_json(formats.read_text(request.body, content_type))
        if not documents:
            raise Refusal("The request has no body.")
        if kind == JSON and len(documents) == 1:
            return self._finish(self._from_json(documents[0].content), accept or JSON)
        # Each line is a request of its own, and gets one line of the answer.
        each_as = CSV if formats.choose_type(accept, (LINES, JSON, CSV)) == CSV else JSON
        lines = []
        for document in documents:
            result = self._finish(self._from_json(document.content), each_as, is_one_line=True)
            answer = _as_bytes(result[0] if isinstance(result, tuple) else result)
            lines.append(re.sub(rb"[\r\n]+", b" ", answer.strip()) + b"\n")
        return b"".join(lines), CSV if each_as == CSV else LINES

    def _from_json(self, content: Any) -> Any:
        if not self._functions and isinstance(content, dict):
            content = content.get("inputs", content)
        elif self._is_hugging_face or isinstance(content, dict | str):
            return content
        return toolkit.float_tensor(content, self._setup.device)

    def _finish(self, data: Any, accept: str, is_one_line: bool = False) -> Any:
        if "predict_fn" in self._functions:
            prediction = self._call("predict_fn", data, self._model)
        else:
            prediction = toolkit.default_predict(data, self._model, self._setup.device)
        if "output_fn" in self._functions:
            return self._call("output_fn", prediction, accept)
        if is_one_line and accept == CSV:
            return formats.write_table([json.loads(formats.write_json(prediction))], False)
        return toolkit.default_output(prediction, accept)

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            return self._functions[name](*arguments)
        except Refusal:
            raise
        except Exception as error:
            if stated := toolkit.stated_refusal(error):
                raise stated from error
            if name == "input_fn":
                is_bad_request = not isinstance(error, _NEVER_THE_REQUEST)
            else:
                is_bad_request = name == "transform_fn" and isinstance(error, _MALFORMED)
            status = 400 if is_bad_request else 500
            raise Refusal(f"{name} failed: {describe(error)}", status) from error

    def _response(self, result: Any, accept: str) -> Response:
        exchange = self._context.request_processor[0]
        headers = {"Content-Type": accept.partition(",")[0]}
        for name, value in exchange.response_headers.items():
            if name.lower() not in _SET_BY_THE_SERVER:
                headers[name.title() if name.lower() == "content-type" else name] = str(value)
        if isinstance(result, tuple) and len(result) == 2:
            result, headers["Content-Type"] = result[0], str(result[1])
        for name, value in headers.items():
            if not (name + value).isprintable():
                raise Refusal(f"The answer's header {name!r} has a control character.", 500)
        if isinstance(result, Iterator) and not hasattr(result, "getvalue"):
            return Response((_as_bytes(part) for part in result), headers, exchange.status)
        return Response(_as_bytes(result), headers, exchange.status)


def _import_functions(source: Source, context: Context) -> dict[str, Callable[..., Any]]:
    sys.path.insert(0, source.code)
    toolkit.stand_in_for_packages()
    try:
        module = importlib.import_module(source.handler)
    except Exception as error:
        raise JobError(f"{source.handler}.py cannot be imported: {describe(error)}") from error
    found = {name: getattr(module, name) for name in _ARGUMENTS if getattr(module, name, None)}
    if not found:
        raise JobError(f"{module.__file__} defines none of {', '.join(_ARGUMENTS)}.")
    if "transform_fn" in found and (others := [name for name in _STEPS if name in found]):
        raise JobError(f"{module.__file__} defines both transform_fn and {others[0]}. Keep one.")
    return {name: _with_context(name, function, context) for name, function in found.items()}


def _with_context(name: str, function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    """One parameter more than usual gets the context, whatever it is called."""
    signature, usual = inspect.signature(function), _ARGUMENTS[name]
    if len(signature.parameters) == len(usual) + 1 and _takes(signature, len(usual) + 1):
        return lambda *arguments: function(*arguments, context)
    if not _takes(signature, len(usual)):
        raise JobError(f"{name}{signature} must take ({', '.join(usual)}), and may take context.")
    return function


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _as_handlers_get_it(body: bytes, content_type: str) -> str | bytearray:
    """Text for exactly these two types. With a charset, handlers decode the body themselves."""
    return formats.read_text(body, "") if content_type in (JSON, CSV) else bytearray(body)


def _as_bytes(value: Any) -> bytes:
    value = value.getvalue() if hasattr(value, "getvalue") else value
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    return value.encode() if isinstance(value, str) else formats.write_json(value)
