"""A training container for Amazon SageMaker, and the command line around it.

The names in `__all__` are the Python API. They load on first use, so `train` does not pay for them.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "JobError",
    "LocalRun",
    "LogLine",
    "SageMakerJob",
    "Status",
    "attach",
    "build",
    "doctor",
    "init",
    "policy",
    "price",
    "request",
    "run",
    "submit",
]

if TYPE_CHECKING:
    from .client.api import attach, build, doctor, init, policy, price, request, run, submit
    from .client.cloud.job import SageMakerJob
    from .client.handle import LogLine, Status
    from .client.local.run import LocalRun
    from .contract.errors import JobError
else:
    _MODULES = {
        **dict.fromkeys(("build", "doctor", "init", "policy", "price"), ".client.api"),
        **dict.fromkeys(("attach", "request", "run", "submit"), ".client.api"),
        **dict.fromkeys(("LogLine", "Status"), ".client.handle"),
        "SageMakerJob": ".client.cloud.job",
        "LocalRun": ".client.local.run",
        "JobError": ".contract.errors",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
