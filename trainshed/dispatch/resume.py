"""Whether a script's fits are saved and resumed for it, and what launchers/resume must know."""

import json
import re

from ..contract.job import Job

VARIABLE = "JOB_AUTO_RESUME"
FOLDER = "trainshed-resume"
_NO_BEARING = re.compile(
    r"(output|log|logging|save|checkpoint|cache)[-_]dir|(log|logging)[-_](steps|interval)"
    r"|run[-_]name|report[-_]to|disable[-_]tqdm|save[-_]total[-_]limit"
)
"""Hyperparameters that may differ between a job and the one that resumes it."""


def resume_variables(job: Job) -> dict[str, str]:
    settings = job.settings
    expects_losses = job.keeps_checkpoints or settings.max_restarts > 0
    if not (expects_losses if settings.auto_resume is None else settings.auto_resume):
        return {}
    # A job that never asked for this must not fail because of it.
    default = "refuse" if settings.auto_resume else "start_over"
    orders = {
        "every": settings.checkpoint_every,
        "on_mismatch": settings.on_checkpoint_mismatch or default,
        "hyperparameters": _compared_hyperparameters(job),
    }
    return {
        VARIABLE: json.dumps(orders),
        f"{VARIABLE}_FOLDER": str(job.built_in_checkpoints / FOLDER),
    }


def _compared_hyperparameters(job: Job) -> dict[str, str | None]:
    secrets, name = job.secrets, job.environment.get("TRAINING_JOB_NAME")
    compared: dict[str, str | None] = {}
    for key in job.hyperparameters.user_keys:
        text = job.hyperparameters.text(key) or ""
        # The SDK's TensorFlow estimator sends a model_dir on S3 that holds the job's name.
        is_of_this_job = text.startswith("s3://") and f"/{name}/" in text
        is_free = _NO_BEARING.fullmatch(key) or is_of_this_job
        compared[key] = None if is_free else secrets.text(text)
    return compared
