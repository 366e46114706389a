"""A script's command-line arguments: in sagemaker-training's form, argparse's or Hydra's."""

import json
import re
from typing import Any

from .errors import JobError
from .hyperparameters import fits_in_argument
from .job import Job
from .values import boolean

_MAX_HYDRA_KEY = 500
"""Each leaf repeats the keys above it, so long ones would multiply."""
_HYDRA_WORD = r"[A-Za-z0-9_./+@-]+"
_HYDRA_LIST_OR_QUOTE = r"\[.*\]|'.*'"
_JSON_LITERAL = r"true|false|null|-?\d+(\.\d+)?([eE][-+]?\d+)?"


class _Number(str):
    """A number in a list or a mapping, as it was spelled: 1e-4 or 1.10."""


def script_arguments(job: Job) -> list[str]:
    style = _STYLES[job.settings.argument_style]
    bare_flags = {key.replace("_", "-") for key in job.settings.bare_flags}
    if job.settings.arguments and not job.script:
        raise JobError(
            "trainshed_arguments applies only to a script.", hyperparameter="trainshed_arguments"
        )
    # These come first: a subcommand must, and a list's flag would swallow what follows it.
    arguments, last = _checked("trainshed_arguments", list(job.settings.arguments)), []
    for key in job.hyperparameters.user_keys:
        if key.replace("_", "-") not in bare_flags:
            arguments += _checked(key, style(job, key))
        elif not _is_on(job, key):
            continue
        elif style is _for_hydra:
            last.append(_flag(key))  # Hydra takes no flag between two overrides.
        else:
            arguments.append(_flag(key))
    return arguments + last


def as_typed(job: Job, key: str) -> Any:
    """The decoded value, except that decoding would turn the version 1.10 into 1.1."""
    value = job.hyperparameters.decoded(key)
    return job.hyperparameters.sent[key].strip() if isinstance(value, float) else value


def _checked(key: str, words: list[str]) -> list[str]:
    if not all(map(fits_in_argument, words)):
        raise JobError(
            f"Hyperparameter {key!r} holds a NUL or a broken Unicode character.", hyperparameter=key
        )
    return words


def _for_toolkit(job: Job, key: str) -> list[str]:
    value = as_typed(job, key)
    if job.settings.json_arguments and isinstance(value, dict | list):
        text = job.hyperparameters.sent[key]
    elif isinstance(value, dict):
        text = ",".join(f"{name}={item}" for name, item in sorted(value.items()))
    elif key == "model_dir" and _is_tensorflow_trial(job) and str(value).startswith("s3://"):
        # The estimator gives every trial the same place, where they would overwrite each other.
        text = f"{value}/{job.environment.get('TRAINING_JOB_NAME')}/model"
    else:
        text = "" if value is None else str(value)
    return [_flag(key), text]


def _for_argparse(job: Job, key: str) -> list[str]:
    value = _spelled(job, key)
    if value is None:
        return []
    if isinstance(value, dict):
        return [_flag(key), job.hyperparameters.sent[key]]
    if isinstance(job.hyperparameters.decoded(key), list):
        words = [_flag(key)]
        for item, decoded in zip(value, job.hyperparameters.decoded(key), strict=True):
            words.append(json.dumps(decoded) if isinstance(item, dict | list) else str(item))
        return words
    flag, text = _for_toolkit(job, key)
    # Apart from its flag, argparse would take -1e-4 for another option.
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _for_hydra(job: Job, key: str) -> list[str]:
    value = _spelled(job, key)
    if key.startswith("~") and value in (None, ""):
        return [key]
    if isinstance(value, str):
        # As on Hydra's own command line, the text decides its type.
        is_as_typed = re.fullmatch(f"{_HYDRA_WORD}|{_HYDRA_LIST_OR_QUOTE}", value)
        return [f"{key}={value if is_as_typed else _hydra_quoted(value)}"]
    try:
        return _hydra_overrides(key, value)
    except RecursionError:
        raise JobError(
            f"Hyperparameter {key!r} is nested too deeply.", hyperparameter=key
        ) from None


def _hydra_overrides(key: str, value: Any) -> list[str]:
    """One for each leaf of a mapping, whose other keys so keep their values."""
    if len(key) > _MAX_HYDRA_KEY:
        raise JobError(f"The key {key[:40]!r}... is longer than {_MAX_HYDRA_KEY} characters.")
    if not (isinstance(value, dict) and value):
        return [f"{key}={_hydra_value(value)}"]
    overrides = []
    for name, item in value.items():
        # Hydra wants a key's + or ~ in front of its whole path.
        leaf = name.lstrip("+~")
        prefix = name.removesuffix(leaf)
        path = f"{prefix}{key.lstrip('+~')}.{leaf}" if prefix else f"{key}.{leaf}"
        is_deletion = prefix == "~" and item is None
        overrides += [path] if is_deletion else _hydra_overrides(path, item)
    return overrides


def _hydra_value(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_hydra_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_hydra_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, _Number):
        return value
    if not isinstance(value, str):
        return json.dumps(value)
    # JSON would not have put quotes around 2 or true, so someone meant them as text.
    is_word = re.fullmatch(_HYDRA_WORD, value) and not re.fullmatch(_JSON_LITERAL, value)
    return value if is_word else _hydra_quoted(value)


def _hydra_quoted(text: str) -> str:
    """Backslashes are doubled only before a quote, the closing one included."""
    escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", text).replace("'", r"\'")
    return f"'{escaped}'"


_STYLES = {"toolkit": _for_toolkit, "argparse": _for_argparse, "hydra": _for_hydra}


def _flag(key: str) -> str:
    return f"--{key}" if len(key) > 1 else f"-{key}"


def _spelled(job: Job, key: str) -> Any:
    sent = job.hyperparameters.sent[key]
    try:
        return json.loads(sent, parse_float=_Number, parse_int=_Number)
    except (ValueError, RecursionError):
        return sent


def _is_tensorflow_trial(job: Job) -> bool:
    estimator = job.hyperparameters.text("sagemaker_estimator_class_name")
    is_tensorflow = estimator == "TensorFlow" or job.settings.framework == "tensorflow"
    return is_tensorflow and "_tuning_objective_metric" in job.hyperparameters.sent


def _is_on(job: Job, key: str) -> bool:
    text = job.hyperparameters.text(key)
    try:
        # Older toolkits dropped an empty value, and people send one to get a bare flag.
        return text is not None and boolean(text or "true")
    except ValueError:
        raise JobError(
            f"Hyperparameter {key!r} is in trainshed_bare_flags, so it must be true or false, "
            f"not {text!r}.",
            hyperparameter=key,
        ) from None
