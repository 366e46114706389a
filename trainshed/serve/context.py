"""The `context` that a handler's functions may take, with the methods of TorchServe's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .. import __version__
from .predictor import Setup


@dataclass
class Exchange:
    """One request's headers, and what the handler has set for its answer."""

    request_headers: Mapping[str, str]
    response_headers: dict[str, str] = field(default_factory=dict)
    status: int = 200

    def get_request_properties(self) -> dict[str, str]:
        return dict(self.request_headers)

    def get_request_property(self, key: str) -> str | None:
        headers = {name.lower(): value for name, value in self.request_headers.items()}
        return headers.get(key.lower())


class Metrics:
    """Writes to the log whatever is given to add_time, add_counter and the like."""

    def __getattr__(self, method: str) -> Callable[..., None]:
        def add(*values: object, **named: object) -> None:
            print("metric:", *values, *(f"{name}={value}" for name, value in named.items()))

        if not method.startswith("add_"):
            raise AttributeError(method)
        return add


class Context:
    """`idx` is a request's place in TorchServe's batch. Here a handler gets one at a time."""

    def __init__(self, setup: Setup) -> None:
        self.model_name = "model"
        self.manifest = {"model": {"modelName": self.model_name}}
        self.metrics = Metrics()
        self.system_properties = {
            "model_dir": str(setup.folder),
            "gpu_id": setup.gpu,
            "batch_size": 1,
            "server_name": "trainshed",
            "server_version": __version__,
        }
        self.begin({})

    def begin(self, headers: Mapping[str, str]) -> None:
        self.request_processor = [Exchange(headers)]

    def get_request_id(self, idx: int = 0) -> str | None:
        return self.get_request_header(idx, "X-Amzn-SageMaker-Inference-Id")

    def get_request_header(self, idx: int, key: str) -> str | None:
        return self.request_processor[idx].get_request_property(key)

    def get_all_request_header(self, idx: int) -> dict[str, str]:
        return self.request_processor[idx].get_request_properties()

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self.request_processor[idx].response_headers[key] = value

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "Content-Type", value)

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        self.request_processor[idx].status = int(code)
