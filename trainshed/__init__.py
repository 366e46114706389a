"""A training container for Amazon SageMaker, and the command line around it.

The names in `__all__` are the Python API. They load on first use, so `train` does not pay for them.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "JobError",
    "LocalRun",
    "LogLine",
    "SageMakerJob",
    "Status",
    "Sweep",
    "attach",
    "build",
    "clean",
    "compare",
    "doctor",
    "download",
    "find_job",
    "init",
    "list_jobs",
    "policy",
    "price",
    "request",
    "resume",
    "run",
    "shell",
    "submit",
    "sweep",
]

if TYPE_CHECKING:
    from .client.api import (
        attach,
        build,
        clean,
        compare,
        doctor,
        download,
        find_job,
        init,
        list_jobs,
        policy,
        price,
        request,
        resume,
        run,
        shell,
        submit,
        sweep,
    )
    from .client.cloud.job import SageMakerJob
    from .client.experiments.comparison import Comparison
    from .client.experiments.sweep import Sweep
    from .client.handle import LogLine, Status
    from .client.local.run import LocalRun
    from .contract.errors import JobError
else:
    _MODULES = {
        **dict.fromkeys(("LogLine", "Status"), ".client.handle"),
        "SageMakerJob": ".client.cloud.job",
        "LocalRun": ".client.local.run",
        "Sweep": ".client.experiments.sweep",
        "Comparison": ".client.experiments.comparison",
        "JobError": ".contract.errors",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _MODULES.get(name, ".client.api")  # That has the functions.
        return getattr(importlib.import_module(module, __name__), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
