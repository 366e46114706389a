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
    """The fields' docstrings make the table in docs/settings.md."""

    model: str | None = _setting(None, str.strip)
    """The built-in model to run. A job file has the key `model` for it."""
    processes_per_host: int | None = _setting(None, whole_number(1, MAX_PROCESSES_PER_HOST))
    """From 1 to 1024. By default, usually one for each GPU. See
    docs/settings.md#how-many-processes."""
    framework: str | None = _setting(None, one_of("torch", "tensorflow"))
    """`torch` or `tensorflow`: whose Python runs a script, and gets its requirements. By default
    the script's imports decide. See docs/gpus.md#two-environments."""
    start_timeout: float = _setting(3600.0, duration)
    """Seconds to wait for the other hosts to arrive."""
    install_timeout: float = _setting(3600.0, duration)
    """Seconds to fetch the code and install its requirements."""
    stop_grace: float = _setting(100.0, duration)
    """Seconds that workers get to save after a stop. SageMaker kills the job after 120."""
    failure_grace: float = _setting(10.0, duration)
    """Seconds that workers get to save and exit after one of them has failed."""
    background_timeout: float = _setting(3600.0, duration)
    """Seconds to wait for work that a script left running when it exited. See
    docs/outcomes.md#background-processes."""
    silence_timeout: float = _setting(45.0, whole_number(1, 10**7))
    """Seconds without a heartbeat after which a host counts as lost."""
    hang_warning: float = _setting(1800.0, _duration_or_off)
    """Seconds without movement after which every rank's stack is logged. 0 is off."""
    hang_timeout: float | None = _setting(None, _duration_or_off)
    """Seconds without movement after which the job is ended. 0 is off. By default 1 to 60 minutes,
    the sooner the surer the hang is. See docs/outcomes.md#hangs."""
    max_restarts: int = _setting(0, whole_number(0, 1000))
    """How often to start all ranks again after a crash or a hang. See docs/outcomes.md#restarts."""
    on_checkpoint_mismatch: str | None = _setting(None, one_of("refuse", "start_over", "resume"))
    """What to do with a checkpoint that was made with other data, weights or options: `refuse`,
    `start_over` or `resume`. By default a built-in model refuses, and a script starts over unless
    you have set `auto_resume`. See docs/checkpoints.md#whose-checkpoint-it-is."""
    auto_resume: bool | None = _setting(None, boolean)
    """Save, stop and resume a Trainer, Lightning or Keras script. By default on, if the job has a
    checkpoint location or `max_restarts`. See docs/auto-resume.md."""
    checkpoint_every: float = _setting(600.0, _duration_or_off)
    """Seconds between `auto_resume`'s saves. With 0 it saves only on a stop and at the end."""
    link_port: int = _setting(7776, whole_number(1, 65535))
    """The first host's port, on which the other hosts join the job."""
    link_check: bool = _setting(True, boolean)
    """Admit a host, to that port or to SSH, only from an address that its name resolves to."""
    ssh_port: int = _setting(7775, whole_number(1, 65535))
    """The other hosts' port for MPI's SSH."""
    gpu_check: bool = _setting(True, boolean)
    """Refuse GPUs and drivers that cannot work. See docs/gpus.md#before-any-worker-starts."""
    require_efa: bool = _setting(False, boolean)
    """Fail a job on several GPU hosts if NCCL does not use EFA. See
    docs/gpus.md#which-network-nccl-took."""
    argument_style: str = _setting("toolkit", one_of("toolkit", "argparse", "hydra"))
    """How a script gets its hyperparameters: `toolkit`, `argparse` or `hydra`. See
    docs/job-files.md#a-scripts-arguments."""
    arguments: tuple[str, ...] = _setting((), words)
    """Words that a script gets as they are, before its hyperparameters."""
    json_arguments: bool = _setting(False, boolean)
    """In the toolkit's style, give a script its lists and objects as JSON, and not as `['a']` and
    `a=1,b=2`."""
    bare_flags: tuple[str, ...] = _setting((), names)
    """Keys that a script gets as `--key` if they are true or empty, and not at all if false."""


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
