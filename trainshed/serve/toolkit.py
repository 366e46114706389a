"""What AWS's toolkits do where a handler leaves a function out, and the modules that it imports.

NumPy and torch are imported where they are needed, so a handler that uses neither stays small.
"""

import importlib.util
import io
import math
import re
import sys
import types
import warnings
from pathlib import Path
from typing import Any

from ..contract.errors import JobError
from . import formats
from .formats import CSV, LINES
from .log import describe
from .messages import JSON, Refusal
from .predictor import shown

NPY, NPZ = "application/x-npy", "application/x-npz"
_IMAGES = {f"image/{name.lower()}": name for name in ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP")}
_HUGGING_FACE_COLUMNS = ("inputs", "question", "context")


def torchscript_files(folder: Path) -> list[Path]:
    usual = folder / "model.pt"
    return [usual] if usual.is_file() else sorted([*folder.glob("*.pt"), *folder.glob("*.pth")])


def load_torchscript(folder: Path, device: str) -> Any:
    import torch

    files = torchscript_files(folder)
    if len(files) != 1:
        raise JobError(
            f"Without a model_fn, {folder} needs a model.pt or one other TorchScript file, but "
            f"it has {', '.join(file.name for file in files) or 'none'}."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That TorchScript is deprecated.
            return torch.jit.load(files[0], map_location=device).eval()
    except (RuntimeError, ValueError) as error:
        raise JobError(
            f"{files[0]} is not TorchScript. Save it with torch.jit.save, or load it in a model_fn "
            "in code/inference.py."
        ) from error


def default_input(body: bytes, content_type: str, device: str) -> Any:
    """Numbers become a tensor, as for PyTorch. All else is as for Hugging Face."""
    kind = formats.media_type(content_type)
    if kind == NPY:
        import torch

        try:
            return torch.from_numpy(decode_array(body, kind)).to(device)
        except (TypeError, ValueError) as error:
            raise Refusal(f"The array makes no tensor: {error}") from None
    if kind == CSV and not _table(body, content_type).has_header:
        # As from NumPy's genfromtxt, a single row or column is a vector.
        return float_tensor(read_rows(body.strip(), content_type, math.nan), device).squeeze()
    return decode_inputs(body, content_type)


def float_tensor(numbers: Any, device: str) -> Any:
    import torch

    try:
        return torch.tensor(numbers, dtype=torch.float32, device=device)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise Refusal(f"Expected numbers, in rows of one length: {shown(numbers)}.") from None


def read_rows(body: bytes, content_type: str, empty: float | None) -> list[list[float]]:
    """CSV of numbers. `empty` stands for an empty cell, if there may be any."""
    rows = []
    for place, content in _table(body, content_type).rows:
        cells = [content] if isinstance(content, str) else content
        if empty is None and "" in cells:
            raise Refusal(f"{place} has an empty cell.")
        try:
            rows.append([float(cell or str(empty)) for cell in cells])
        except ValueError:
            raise Refusal(f"{place}: Expected numbers, but got {shown(content)}.") from None
    if not rows:
        raise Refusal("The request has no body.")
    return rows


def default_predict(data: Any, model: Any, device: str) -> Any:
    import torch

    parameters = (data.pop("parameters", None) if isinstance(data, dict) else None) or {}
    if found := re.search("trust_remote_code|custom_generate", str(parameters)):
        raise Refusal(f"The parameter {found[0]} would let a request run code, so it is refused.")
    try:
        with torch.no_grad():
            if isinstance(data, dict):
                return model(data.pop("inputs", data), **parameters)
            if isinstance(model, torch.nn.Module):
                model = model.to(device).eval()
                data = data.to(device) if isinstance(data, torch.Tensor) else data
            return model(data)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        # TorchScript puts its own traceback before the cause.
        cause = str(error).strip().rpartition("\n")[2]
        is_ours = "memory" in cause or "CUDA" in cause or not callable(model)
        raise Refusal(
            f"The model failed on this input: {cause}", 500 if is_ours else 400
        ) from error


def default_output(prediction: Any, accept: str) -> tuple[bytes, str]:
    is_image = hasattr(prediction, "getbands")
    kind = formats.choose_type(accept, (JSON, *(_IMAGES if is_image else (LINES, CSV, NPY))))
    if kind in _IMAGES:
        return formats.write_image(prediction, _IMAGES[kind]), kind
    if kind == JSON:
        return formats.write_json(prediction), kind
    if hasattr(prediction, "detach"):
        prediction = prediction.tolist()
    if kind == NPY:
        import numpy as np

        output = io.BytesIO()
        np.save(output, prediction)
        return output.getvalue(), kind
    rows = prediction.tolist() if hasattr(prediction, "tolist") else prediction
    rows = list(rows) if isinstance(rows, list | tuple) else [rows]
    if kind == LINES:
        return b"".join(formats.write_json(row) + b"\n" for row in rows), kind
    return formats.write_table(rows, has_header=bool(rows) and isinstance(rows[0], dict)), kind


def decode_array(body: bytes | str, content_type: str) -> Any:
    import numpy as np

    kind = formats.media_type(content_type)
    body = body.encode() if isinstance(body, str) else body
    try:
        if kind == NPY:
            return np.lib.format.read_array(io.BytesIO(body), allow_pickle=False)
        if kind == NPZ:
            import scipy.sparse

            return scipy.sparse.load_npz(io.BytesIO(body))
        if kind == JSON:
            return np.array(decode_inputs(body, content_type))
        if kind == CSV and (text := formats.read_text(body, content_type).strip()):
            return np.genfromtxt(text.splitlines(), dtype=None, delimiter=",")
    except Exception as error:  # Each format has errors of its own.
        raise Refusal(f"The body is not a plain array in {kind}: {describe(error)}") from None
    if kind == CSV:
        raise Refusal("The request has no body.")
    raise UnsupportedFormatError(content_type)


def decode_inputs(body: bytes | str, content_type: str = JSON) -> Any:
    kind = formats.media_type(content_type)
    body = body.encode() if isinstance(body, str) else bytes(body)
    if kind == JSON:
        documents = formats.read_json(formats.read_text(body, content_type))
        if len(documents) != 1:
            raise Refusal(f"Expected one JSON value, but the body has {len(documents)}.")
        return documents[0].content
    if kind == CSV:
        table = _table(body, content_type)
        if not table.has_header:
            raise Refusal("The CSV needs a header, with inputs, or question and context.")
        return {"inputs": [row.content.get("inputs", row.content) for row in table.rows]}
    if kind.startswith(("image/", "application/x-image")):
        return {"inputs": decode_image(body)}
    if kind.startswith("audio/"):
        return {"inputs": body}
    return decode_array(body, content_type)


def decode_image(content: bytes) -> Any:
    from PIL import Image, ImageOps

    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    except Image.UnidentifiedImageError:
        raise Refusal("The image cannot be read: its format is unknown.") from None
    except (OSError, EOFError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Refusal(f"The image cannot be read: {error}") from None


def _table(body: bytes, content_type: str) -> formats.Table:
    return formats.read_table(formats.read_text(body, content_type), CSV, _HUGGING_FACE_COLUMNS)


class UnsupportedFormatError(Refusal):
    def __init__(self, content_type: str) -> None:
        super().__init__(f"The type {content_type!r} is not one that this handler takes.", 415)


class BaseInferenceToolkitError(Refusal):
    def __init__(self, status_code: int, message: str = "", phrase: str = "") -> None:
        super().__init__(message or "Invalid Request", int(status_code))
        self.status_code, self.message, self.phrase = status_code, message, phrase


def stated_refusal(error: Exception) -> Refusal | None:
    """For the same two errors from the real package, which a handler may have installed."""
    names = [kind.__name__ for kind in type(error).__mro__]
    if BaseInferenceToolkitError.__name__ in names:
        return Refusal(str(vars(error)["message"]), int(vars(error)["status_code"]))
    return Refusal(str(error), 415) if UnsupportedFormatError.__name__ in names else None


def stand_in_for_packages() -> None:
    """Handlers import these, since AWS's images have them. One that is installed is left alone."""

    def encode(prediction: Any, content_type: str = JSON) -> bytes | str:
        body, kind = default_output(prediction, content_type)
        return body.decode() if kind in (JSON, CSV) else body

    names = {"JSON": JSON, "CSV": CSV, "NPY": NPY, "NPZ": NPZ, "UTF8_TYPES": [JSON, CSV]}
    names |= {"ANY": "*/*", "OCTET_STREAM": "application/octet-stream", "X_IMAGE": "image/x-image"}
    names |= {name: kind for kind, name in _IMAGES.items()}
    errors = {
        "UnsupportedFormatError": UnsupportedFormatError,
        "BaseInferenceToolkitError": BaseInferenceToolkitError,
        "GenericInferenceToolkitError": BaseInferenceToolkitError,
    }
    _add_package(
        "sagemaker_inference",
        content_types=names,
        decoder={"decode": decode_array},
        default_inference_handler={"DefaultInferenceHandler": object},
        encoder={"encode": encode, "SUPPORTED_CONTENT_TYPES": {JSON, CSV, NPY}},
        errors=errors,
        utils={"parse_accept": lambda accept: accept.replace(" ", "").split(",")},
    )
    _add_package(
        "sagemaker_huggingface_inference_toolkit",
        content_types=names,
        decoder_encoder={"decode": decode_inputs, "encode": encode},
    )


def _add_package(name: str, **modules: dict[str, Any]) -> None:
    if importlib.util.find_spec(name):
        return
    package = sys.modules[name] = types.ModuleType(name)
    for child, members in modules.items():
        module = sys.modules[f"{name}.{child}"] = types.ModuleType(f"{name}.{child}")
        vars(module).update(members)
        setattr(package, child, module)
