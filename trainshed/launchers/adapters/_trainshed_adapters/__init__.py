"""Small changes to libraries that would otherwise fail in a job, or leave its ranks apart.

Each is made just after its module is imported, so it reaches whichever copy of the library the
image or the requirements bring, and costs a script that does not use the library nothing.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

ADAPTERS = {
    "accelerate.state": ("hugging_face", "join_without_gpus"),
    "accelerate.utils.launch": ("hugging_face", "launch_across_hosts"),
    "transformers.training_args": ("hugging_face", "allow_bf16_without_gpus"),
    "transformers.utils.import_utils": ("hugging_face", "hide_smddp"),
    "keras.src.backend.tensorflow.trainer": ("keras_3", "adapt_trainer"),
    "keras.src.layers.normalization.batch_normalization": ("keras_3", "survive_empty_batches"),
    "keras.src.saving.saving_api": ("keras_3", "save_folders_as_keras_2"),
    "lightning.pytorch.trainer.connectors.callback_connector": ("lightning", "prefer_plain_bar"),
    "pytorch_lightning.trainer.connectors.callback_connector": ("lightning", "prefer_plain_bar"),
    "torch.distributed.rendezvous": ("joining", "keep_groups_apart"),
    "torch.distributed.elastic.rendezvous.static_tcp_rendezvous": ("joining", "share_the_store"),
    "mpi4py.MPI": ("joining", "refuse_a_world_of_one"),
    "transformers.trainer": ("resume", "watch_trainer"),
    "lightning.pytorch.trainer.trainer": ("resume", "watch_lightning"),
    "pytorch_lightning.trainer.trainer": ("resume", "watch_lightning"),
    "keras.src.models.model": ("resume", "watch_keras"),
    "tf_keras.src.engine.training": ("resume", "watch_keras"),
    "keras.src.engine.training": ("resume", "watch_keras"),
    "keras.engine.training": ("resume", "watch_keras"),
}
"""For each module, the file here and the function in it that gets the module."""
STARTED = time.time()


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    sys.meta_path.append(_OwnPackage())
    if os.path.isdir(os.environ.get("JOB_AUTO_RESUME_FOLDER", "")):
        from .resume import hide_checkpoints

        hide_checkpoints()


class _OwnPackage:
    """Lets a Python that lacks trainshed import the job's, but nothing that lies beside it."""

    def find_spec(self, name: str, *place: "Any") -> "ModuleSpec | None":
        if name != "trainshed":
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [__file__.rsplit(os.sep, 5)[0]])


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()
        """Another finder of this kind would ask this one in turn."""

    def find_spec(self, name: str, *place: "Any") -> "ModuleSpec | None":
        if name not in ADAPTERS or name in self._asking:
            return None
        from importlib.util import find_spec

        self._asking.add(name)
        try:
            spec = None if name in sys.modules else find_spec(name)
        finally:
            self._asking.discard(name)
        if spec and spec.loader:
            _adapt_after_loading(spec.loader, name)
        return spec


def _adapt_after_loading(loader: "Any", name: str) -> None:
    execute = loader.exec_module

    def exec_module(module: "ModuleType") -> None:
        import contextlib
        import importlib

        execute(module)
        if module.__name__ == name:  # One loader serves all the modules of a zip file.
            file, function = ADAPTERS[name]
            adapt = getattr(importlib.import_module(f".{file}", __name__), function)
            with contextlib.suppress(AttributeError):  # This release has no such part.
                adapt(module)

    loader.exec_module = exec_module
