"""What a model implements to be served without a handler. This imports no framework."""

import base64
import binascii
import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from ..contract.errors import JobError, suggest
from .messages import Refusal
from .settings import Settings

ADAPTER_CONFIG = "adapter_config.json"
TEXT_FIELDS = ("inputs", "text", "sentence", "prompt")
Parameters = Mapping[str, Any]
Kinds = Mapping[str, tuple[type, ...]]
"""The types that each parameter may have."""

FLAG, WHOLE, NUMBER, TEXT, TEXTS = (bool,), (int,), (float, int), (str,), (list, str)
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_KIND_NAMES |= {list: "a list", dict: "an object"}


class Source(NamedTuple):
    """What a worker loads. With neither a handler nor a predictor, it is TorchScript."""

    folder: str
    code: str
    handler: str
    """A module in the folder `code`."""
    predictor: str
    """A module with `load(setup) -> Predictor`."""


class Setup(NamedTuple):
    folder: Path
    gpu: int | None
    settings: Settings

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


class Query(NamedTuple):
    """One JSON request, or one line of a longer one."""

    records: list[Any]
    parameters: Parameters
    is_list: bool = False
    is_streamed: bool = False


class Predictor:
    batch_size = 32
    parameters: Kinds = MappingProxyType({})
    columns: Sequence[str] = TEXT_FIELDS
    """The first row of a CSV file is its header if it has one of these."""
    wraps_one = True
    """Whether a lone answer that is an object comes in a list, as from most pipelines."""

    def prepare(self, record: Any, parameters: Parameters) -> Any:
        """Checks one input, and makes it ready for `predict`. A bad one raises Refusal."""
        raise NotImplementedError

    def length(self, prepared: Any) -> int:
        """In tokens. Inputs of similar lengths go into one batch."""
        return 0

    def can_batch(self, parameters: Parameters) -> bool:
        """Whether an input with these gets the same answer in a batch as it would alone."""
        return True

    def predict(self, batch: list[Any], parameters: Parameters) -> list[Any]:
        """An answer for each input. They may come from different requests."""
        raise NotImplementedError

    def stream(self, prepared: Any, parameters: Parameters) -> Iterator[Any]:
        """The data of server-sent events."""
        raise Refusal("This model does not stream. Leave out 'stream'.")

    def query(self, document: Any) -> Query:
        """Reads Hugging Face's {"inputs": ..., "parameters": ...}, or the bare inputs."""
        fields = document if isinstance(document, dict) else {}
        inputs, parameters = fields.get("inputs", document), fields.get("parameters") or {}
        if not isinstance(parameters, dict):
            raise Refusal(f"'parameters': expected an object, but got {shown(parameters)}.")
        # Other fields, such as a record's id, are no mistake.
        for name in fields.keys() - {"inputs", "parameters"}:
            if name in self.parameters or name.lower().startswith("param"):
                raise Refusal(f"{name!r} has no effect there. Options go inside 'parameters'.")
        check_parameters(parameters, self.parameters)
        is_list = isinstance(inputs, list)
        records = inputs if is_list else [inputs]
        return Query(records, parameters, is_list, fields.get("stream") is True)

    def shape(self, query: Query, answers: list[Any]) -> Any:
        is_wrapped = query.is_list or (self.wraps_one and isinstance(answers[0], dict))
        return answers if is_wrapped else answers[0]

    def for_handler(self) -> Any:
        """The `model` of a handler that has no model_fn."""
        return self

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        """As a transformers pipeline is called."""
        query = self.query({"inputs": inputs, "parameters": parameters})
        prepared = [self.prepare(record, parameters) for record in query.records]
        return self.shape(query, [self.predict([each], parameters)[0] for each in prepared])


def is_lone_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists()


def check_parameters(parameters: Parameters, kinds: Kinds) -> None:
    for name, value in parameters.items():
        if name not in kinds:
            raise Refusal(
                f"There is no parameter {shown(name)}.{suggest(name, kinds)} "
                f"This model takes {', '.join(kinds) or 'none'}."
            )
        if value is not None and type(value) not in kinds[name]:
            expected = _KIND_NAMES[kinds[name][0]]
            raise Refusal(f"Parameter {name!r}: expected {expected}, but got {shown(value)}.")


def within(parameters: Parameters, name: str, least: float, most: float, default: Any) -> Any:
    value = parameters.get(name)
    if value is not None and not least <= value <= most:
        raise Refusal(f"Parameter {name!r}: expected {least} to {most}, but got {value}.")
    return default if value is None else value


def text_of(record: Any) -> str:
    """Text itself, or a record's field that has a usual name."""
    if isinstance(record, dict):
        record = next((record[name] for name in TEXT_FIELDS if name in record), record)
    if isinstance(record, bytes):
        raise Refusal("This model takes text. Set the Content-Type to JSON, CSV or text.", 415)
    if not isinstance(record, str):
        raise Refusal(f'Expected text, as in {{"inputs": "..."}}, but got {shown(record)}.')
    return record.encode(errors="replace").decode()  # Tokenizers refuse half a surrogate pair.


def bytes_of(record: Any, what: str) -> bytes:
    """A whole body, or base64 in JSON. The server opens no URL or path for a client."""
    if isinstance(record, bytes):
        return record
    if isinstance(record, str):
        encoded = record.partition(",")[2] if record.startswith("data:") else record
        with contextlib.suppress(binascii.Error, ValueError):
            return base64.b64decode("".join(encoded.split()), validate=True)
    raise Refusal(f"Expected {what} as the body or as base64, but got {shown(record)}.")


@contextlib.contextmanager
def as_file(content: bytes, name: str) -> Iterator[Path]:
    """For training's readers, which take files. What they refuse is a bad request."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        try:
            yield Path(file.name)
        except JobError as error:
            raise Refusal(str(error).replace(file.name, name)) from None


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
