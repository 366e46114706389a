"""hyperparameters.json, whose values the SDKs JSON-encode once, twice or not at all."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .config_files import read_object
from .errors import JobError

SETTING_PREFIX = "trainshed_"
PLATFORM_PREFIX = "sagemaker_"
_UNPREFIXED_PLATFORM_KEYS = ("_tuning_objective_metric", "default_user_module_name")


class _TypedFloat(float):
    """A number from a file that was not written by SageMaker, with its spelling: 1.10."""

    spelling: str

    def __new__(cls, spelling: str) -> "_TypedFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


class Hyperparameters(NamedTuple):
    sent: Mapping[str, str]
    """Every value exactly as it arrived."""

    @property
    def user_keys(self) -> list[str]:
        return sorted(key for key in self.sent if not is_platform_key(key) and not is_setting(key))

    def decoded(self, key: str, default: Any = None) -> Any:
        """The value as scripts get it: decoded once, and text if it is not JSON."""
        return _decode(self.sent[key]) if key in self.sent else default

    def text(self, key: str) -> str | None:
        """The value without any layer of quotes, or None if it is absent or null."""
        text = self.sent.get(key, "null")
        while isinstance(inner := _decode(text), str) and inner != text:
            text = inner
        return None if text == "null" else text


def is_platform_key(key: str) -> bool:
    return key.startswith(PLATFORM_PREFIX) or key in _UNPREFIXED_PLATFORM_KEYS


def is_setting(key: str) -> bool:
    return key.lower().replace("-", "_").startswith(SETTING_PREFIX)


def read_hyperparameters(path: Path) -> Hyperparameters:
    content = read_object(path, parse_float=_TypedFloat)
    return check_hyperparameters({key: _as_text(value) for key, value in content.items()}, path)


def check_hyperparameters(sent: Mapping[str, str], origin: Path) -> Hyperparameters:
    hyperparameters = Hyperparameters(sent)
    for key in sent:
        if not key or "=" in key or not fits_in_argument(key):
            raise JobError(
                f"{origin}: {key!r} cannot be the name of a hyperparameter.", hyperparameter=key
            )
        if not fits_in_argument(hyperparameters.text(key) or ""):
            raise JobError(
                f"{origin}: {key!r} holds a NUL or a broken Unicode character.", hyperparameter=key
            )
    return hyperparameters


def fits_in_argument(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _as_text(value: Any) -> str:
    if isinstance(value, _TypedFloat):
        return value.spelling
    return value if isinstance(value, str) else json.dumps(value)


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
