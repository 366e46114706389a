"""The variables that `serve` reads. Where AWS's toolkits have a name for one, it has that name."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..contract.errors import JobError

MB = 2**20
_MOST_PAYLOAD_MB = 1024
"""Asynchronous inference's limit, which is SageMaker's largest."""
_HOUR = 3600


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    is_transform: bool
    workers: int | None
    timeout: int
    """Seconds for an answer, or for each part of a streamed one."""
    startup_timeout: int
    max_body: int
    max_queue: int
    batch_size: int | None
    batch_delay: float
    default_accept: str
    task: str
    max_seq_length: int | None


def read_settings(environment: Mapping[str, str]) -> Settings:
    def number(name: str, least: int, most: int) -> int | None:
        text = environment.get(name, "").strip()
        if not text:
            return None
        if not (text.isdecimal() and least <= int(text) <= most):
            raise JobError(
                f"{name}: expected a whole number from {least} to {most}, but got {text!r}."
            )
        return int(text)

    if environment.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true":
        raise JobError("Multi-model endpoints are not supported. Give each model an endpoint.")
    is_transform = environment.get("SAGEMAKER_BATCH", "").lower() == "true"
    payload = number("SAGEMAKER_MAX_PAYLOAD_IN_MB", 0, _MOST_PAYLOAD_MB)
    if payload is None:
        payload = 100 if is_transform else 25
    delay = number("SAGEMAKER_TS_MAX_BATCH_DELAY", 0, 60_000)
    timeout = number("SAGEMAKER_MODEL_SERVER_TIMEOUT", 1, 24 * _HOUR)
    timeout = timeout or number("SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS", 1, 24 * _HOUR)
    return Settings(
        host=environment.get("TRAINSHED_BIND_TO_HOST") or "0.0.0.0",
        port=number("SAGEMAKER_BIND_TO_PORT", 1, 65535) or 8080,
        is_transform=is_transform,
        workers=number("SAGEMAKER_MODEL_SERVER_WORKERS", 1, 256),
        timeout=timeout or (_HOUR if is_transform else 60),
        startup_timeout=number("SAGEMAKER_STARTUP_TIMEOUT", 1, 24 * _HOUR) or _HOUR,
        # To a transform job, 0 means chunked requests of any size.
        max_body=(payload or _MOST_PAYLOAD_MB) * MB,
        max_queue=number("TRAINSHED_MAX_QUEUE", 1, 100_000) or 1000,
        batch_size=number("SAGEMAKER_TS_BATCH_SIZE", 1, 1024),
        batch_delay=(5 if delay is None else delay) / 1000,
        default_accept=environment.get("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", ""),
        task=environment.get("HF_TASK", ""),
        max_seq_length=number("TRAINSHED_MAX_SEQ_LENGTH", 4, 2**20),
    )
