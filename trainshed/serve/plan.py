"""Decides from the model's folder what serves it, in which Python, and in how many workers."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..contract.code import Entry
from ..contract.errors import JobError, suggest
from ..contract.gpus import read_cuda_build
from ..contract.imports import implied_frameworks, only_framework
from ..contract.layout import Layout
from ..contract.machine import Machine, detect_machine, visible_gpu
from ..dispatch.catalog import built_in_models
from ..dispatch.defaults import KEEP_FREED_MEMORY
from ..dispatch.hardware import needs_forward_compatibility
from ..supervise.code.install import install
from .log import say
from .predictor import Source, is_lone_adapter
from .settings import MB, Settings
from .toolkit import torchscript_files

_USUAL_HANDLER = "inference.py"
_HUGGING_FACE = "trainshed.serve.hugging_face.tasks"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".keras", ".data-00000-of-00001")
_MEMORY_BESIDE_WEIGHTS = 600 * MB
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Plan(NamedTuple):
    command: list[str]
    environments: list[dict[str, str]]
    """One for each worker."""


def prepare(layout: Layout, settings: Settings, environment: Mapping[str, str]) -> Plan:
    """It also fetches the handler's code, and installs its requirements."""
    folder, machine = layout.model, detect_machine(environment)
    code, handler = find_handler(layout, environment)
    predictor, framework = find_predictor(folder, environment)
    if handler:
        imported = only_framework(implied_frameworks(code, Entry("file", handler, code)))
        framework = environment.get("TRAINSHED_FRAMEWORK") or imported or framework
        say(f"Serving {folder} with the handler {code / handler}.")
    elif framework:
        say(f"Serving {folder} with {predictor or 'TorchScript'}. It has no code/{_USUAL_HANDLER}.")
    else:
        raise JobError(
            f"{folder} has no built-in model, config.json of transformers, TorchScript file or "
            f"code/{_USUAL_HANDLER} at its top. It holds {_listing(folder)}."
        )
    python = machine.python_for(framework)
    if (code / "requirements.txt").is_file():
        install(python, code, ["--requirement", "requirements.txt"])
    module = handler.removesuffix(".py").replace("/", ".")
    source = Source(str(folder), str(code), module, predictor)
    command = [python, "-m", "trainshed.serve.worker", json.dumps(source._asdict())]
    return Plan(command, worker_environments(folder, python, machine, settings, environment))


def find_handler(layout: Layout, environment: Mapping[str, str]) -> tuple[Path, str]:
    """The code's folder, and the handler's file in it, if there is one."""
    named = environment.get("SAGEMAKER_PROGRAM", "")
    name = f"{named.removesuffix('.py')}.py" if named else _USUAL_HANDLER
    submitted = environment.get("SAGEMAKER_SUBMIT_DIRECTORY", "")
    places = [layout.model / "code", layout.model, layout.code]
    if submitted and os.path.isdir(submitted.removeprefix("file://")):
        places.insert(0, Path(submitted.removeprefix("file://")))
    elif submitted and named and not any((place / name).is_file() for place in places):
        from ..supervise.code.fetch import fetch  # Few endpoints need it, and all would carry it.

        if "://" in submitted or os.path.exists(submitted):
            places.insert(0, Path(tempfile.mkdtemp(prefix="code-")))
            fetch(submitted, places[0], name)
    for place in places:
        # The SDK drops the folders from an entry point's name when it packs a single file.
        for candidate in (name, Path(name).name):
            if (place / candidate).is_file():
                return place, os.path.relpath(place / candidate, place)
    near = [file.name for file in places[0].glob("*.py")]
    if named:
        raise JobError(
            f"SAGEMAKER_PROGRAM is {named!r}, but {places[0]} has no such file."
            f"{suggest(name, near)} It holds {_listing(places[0])}."
        )
    if near:
        say(
            f"Warning: {places[0]} has {', '.join(near[:9])}. SAGEMAKER_PROGRAM names none of them."
        )
    return layout.model / "code", ""


def find_predictor(folder: Path, environment: Mapping[str, str]) -> tuple[str, str | None]:
    """The module that serves the folder without a handler, and the framework that it needs."""
    for module, model in built_in_models().items():
        if model.export and model.export.is_in(folder):
            return f"{module}.serving", model.export.framework
    if environment.get("HF_MODEL_ID") or _is_of_transformers(folder) or is_lone_adapter(folder):
        return _HUGGING_FACE, "torch"
    return "", "torch" if torchscript_files(folder) else None


def worker_environments(
    folder: Path, python: str, machine: Machine, settings: Settings, environment: Mapping[str, str]
) -> list[dict[str, str]]:
    build, gpus = read_cuda_build(python), machine.gpus
    libraries = [environment.get("LD_LIBRARY_PATH", "")]
    if build and machine.gpu_details.problem and not machine.gpu_details.are_missing:
        raise JobError(f"The GPU driver does not work: {machine.gpu_details.problem}")
    if build and needs_forward_compatibility(machine, build):
        libraries.insert(0, str(machine.compatibility_folder))
    if gpus and not build and machine.frameworks:
        say("Warning: this image's frameworks cannot use GPUs. Use `trainshed build gpu`.")
        gpus = 0
    workers = settings.workers or gpus or min(machine.cpus, _copies_that_fit(folder))
    threads = str(max(1, machine.cpus // workers))
    common = {
        "OMP_NUM_THREADS": threads,
        "TF_NUM_INTRAOP_THREADS": threads,
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
        **({} if gpus else KEEP_FREED_MEMORY),
        **environment,
    }
    if any(libraries):
        common["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    say(f"Workers: {workers}. Threads in each: {common['OMP_NUM_THREADS']}. GPUs: {gpus}.")
    environments = [dict(common) for _ in range(workers)]
    for seat, own in enumerate(environments if gpus else ()):
        if workers >= gpus:
            # So that a handler's plain "cuda" is its own GPU, and not the first for all.
            own["CUDA_VISIBLE_DEVICES"] = visible_gpu(seat % gpus, environment)
        own["TRAINSHED_GPU_ID"] = "0" if workers >= gpus else str(seat)
        own.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    return environments


def _is_of_transformers(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and b'"model_type"' in config.read_bytes()


def _copies_that_fit(folder: Path) -> int:
    """Weights of 16 bits take twice their size on a CPU."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for file in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # The other version of cgroups, or "max".
            memory = min(memory, int(Path(file).read_text()))
    weights = sum(file.stat().st_size for file in folder.rglob("*") if file.suffix in _WEIGHTS)
    return max(1, int(0.8 * memory) // (2 * weights + _MEMORY_BESIDE_WEIGHTS))


def _listing(folder: Path) -> str:
    names = sorted(entry.name + "/" * entry.is_dir() for entry in folder.glob("*"))
    return ", ".join(names[:20]) + ", ..." * (len(names) > 20) or "nothing"
