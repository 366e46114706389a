"""trainshed's own settings: the hyperparameter trainshed_NAME, or the variable TRAINSHED_NAME."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from .errors import JobError, suggest
from .hyperparameters import SETTING_PREFIX, Hyperparameters, is_setting
from .values import boolean, duration, names, one_of, whole_number, words

VARIABLE_PREFIX = SETTING_PREFIX.upper()
MAX_PROCESSES_PER_HOST = 1024


def _setting(default: Any, parse: Callable[[str], Any]) -> Any:
    return field(default=default, metadata={"parse": parse})


def _duration_or_off(text: str) -> float:
    return 0.0 if text.strip().lower() in ("off", "false", "no", "none") else duration(text)


@dataclass(frozen=True)
class Settings:
    """docs/settings.md describes each one. Times are in seconds."""

    model: str | None = _setting(None, str.strip)
    processes_per_host: int | None = _setting(None, whole_number(1, MAX_PROCESSES_PER_HOST))
    framework: str | None = _setting(None, one_of("torch", "tensorflow"))
    start_timeout: float = _setting(3600.0, duration)
    install_timeout: float = _setting(3600.0, duration)
    stop_grace: float = _setting(100.0, duration)
    failure_grace: float = _setting(10.0, duration)
    background_timeout: float = _setting(3600.0, duration)
    silence_timeout: float = _setting(45.0, whole_number(1, 10**7))
    hang_warning: float = _setting(1800.0, _duration_or_off)
    hang_timeout: float | None = _setting(None, _duration_or_off)
    """Unless the job sets it, supervise/monitor/hangs.py decides, and spares what is in doubt."""
    max_restarts: int = _setting(0, whole_number(0, 1000))
    on_checkpoint_mismatch: str | None = _setting(None, one_of("refuse", "start_over", "resume"))
    auto_resume: bool | None = _setting(None, boolean)
    checkpoint_every: float = _setting(600.0, _duration_or_off)
    link_port: int = _setting(7776, whole_number(1, 65535))
    link_check: bool = _setting(True, boolean)
    ssh_port: int = _setting(7775, whole_number(1, 65535))
    gpu_check: bool = _setting(True, boolean)
    require_efa: bool = _setting(False, boolean)
    argument_style: str = _setting("toolkit", one_of("toolkit", "argparse", "hydra"))
    arguments: tuple[str, ...] = _setting((), words)
    json_arguments: bool = _setting(False, boolean)
    bare_flags: tuple[str, ...] = _setting((), names)


def read_settings(
    hyperparameters: Hyperparameters, environment: Mapping[str, str], *, skip_bad: bool = False
) -> Settings:
    given = [(key, text) for key, text in environment.items() if key.startswith(VARIABLE_PREFIX)]
    given += [(key, hyperparameters.text(key) or "") for key in hyperparameters.sent]
    values = {}
    for key, text in given:
        if is_setting(key) and text:
            try:
                name, value = _parse(key, text)
                values[name] = value
            except JobError:
                if not skip_bad:
                    raise
    return Settings(**values)


def named_settings(message: str) -> list[str]:
    """Those that a message of `train` names, as it does, with their prefix."""
    found = re.findall(rf"\b{SETTING_PREFIX}(\w+)", message)
    return [each.name for each in fields(Settings) if each.name in found]


def _parse(key: str, text: str) -> tuple[str, Any]:
    parsers = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}
    name = key[len(SETTING_PREFIX) :].lower().replace("-", "_")
    place = {"variable" if key.startswith(VARIABLE_PREFIX) else "hyperparameter": key}
    if name not in parsers:
        raise JobError(
            f"{key} is not a setting.{suggest(name, parsers)}\n"
            f"The settings are: {', '.join(parsers)}.",
            **place,
        )
    try:
        return name, parsers[name](text)
    except ValueError as expected:
        raise JobError(f"{key}: expected {expected}, but got {text!r}.", **place) from None
