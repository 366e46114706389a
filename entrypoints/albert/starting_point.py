"""The weights that training begins with: new ones, published ones, or a checkpoint's."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from trainshed.checkpoints.recipes import STARTING_WEIGHTS, digest_of_files
from trainshed.contract.errors import JobError

from ..shared.horovod.training import WEIGHTS
from ..shared.hub import SMALL_FILES, download
from ..shared.hugging_face.sources import MODEL_ADVICE, MODEL_SEARCH
from ..shared.run import Run
from .config import Config
from .declaration import AlbertOptions
from .network import initial_weights
from .places import Start

MODEL_FILE = "model.safetensors"


def published_folder(run: Run) -> Path | None:
    options = run.options.read(AlbertOptions)
    size, has_channel = options.model_size, MODEL_SEARCH.channel in run.channels
    if not options.load_from.startswith("huggingface"):
        if has_channel:
            raise JobError(
                "To start from the channel model_name_or_path, set load_from to huggingface."
            )
        return None
    if has_channel:
        return MODEL_SEARCH.open(run)
    if size == "tiny":
        raise JobError(
            "No tiny ALBERT is published. Put one in a channel named model_name_or_path."
        )
    return download(run, f"albert/albert-{size}-v2", (*SMALL_FILES, MODEL_FILE), MODEL_ADVICE)


def starting_weights(
    run: Run, config: Config, published: Path | None, start: Start | None
) -> dict[str, "np.ndarray"]:
    """Only rank 0's count: they are copied to the others."""
    options = run.options.read(AlbertOptions)
    weights = initial_weights(config, options.seed)
    if not run.is_main:
        return weights
    if published:
        file = published / MODEL_FILE
        weights = with_stored(run, weights, file, takes_heads=options.load_from != "huggingface")
        run.inputs[STARTING_WEIGHTS] = digest_of_files([file])
    elif start:
        file = start.folder / WEIGHTS
        if not file.exists():
            file = start.folder / MODEL_FILE
        weights = with_stored(run, weights, file, takes_heads=True)
        if start.is_fixed:
            run.inputs[STARTING_WEIGHTS] = digest_of_files([file])
    else:
        run.inputs[STARTING_WEIGHTS] = digest_of_files([])
    return weights


def with_stored(
    run: Run, weights: dict[str, "np.ndarray"], file: Path, takes_heads: bool
) -> dict[str, "np.ndarray"]:
    try:
        stored = safetensors.numpy.load_file(file)
    except Exception as error:  # safetensors has an error class of its own.
        raise JobError(f"{file} cannot be read as safetensors: {error}") from None
    # The published files have two different biases for the vocabulary. transformers uses this one.
    if "predictions.decoder.bias" in stored:
        stored["predictions.bias"] = stored["predictions.decoder.bias"]
    result, fresh = dict(weights), []
    for name, initial in weights.items():
        is_encoder = name.startswith("albert.")
        found = stored.get(name, stored.get(name.removeprefix("albert.")))
        if found is None and is_encoder and "pooler" not in name:
            raise JobError(f"{file} has no {name}, so it is not an ALBERT's.")
        if found is None or not (is_encoder or takes_heads):
            fresh.append(name)
        elif found.shape != initial.shape:
            raise JobError(
                f"{file}: {name} has the shape {found.shape}, and this model needs {initial.shape}."
            )
        else:
            result[name] = found.astype(np.float32)
    untrained = f" These start untrained: {', '.join(fresh)}." if fresh else ""
    run.say(f"Starting from {file}.{untrained}")
    return result
