"""How a job ended, and the files and exit code that tell SageMaker."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from .errors import JobError
from .layout import Layout

FAILED = 255
STOPPED = 143
MAX_REASON_LENGTH = 980
"""SageMaker keeps 1,024 characters, of which its own prefix and the exit code take some."""
VOLUME_SIZE = "VolumeSizeInGB (sagemaker.volume_gb in a job file)"
_MOST_OWN_CHARACTERS = 16 * 1024
_RESERVE_BYTES = 256 * 1024


class Verdict(NamedTuple):
    exit_code: int
    reason: str = ""
    """Why the job failed. It is empty after a success or a stop."""

    @property
    def outcome(self) -> str:
        return "failed" if self.reason else "stopped" if self.exit_code else "succeeded"


def prepare_output(layout: Layout) -> None:
    """Makes the output folders, and removes the verdict of an earlier run in the same tree."""
    try:
        for file in (layout.success, layout.failure, layout.events):
            file.unlink(missing_ok=True)
        for folder in (layout.output_data, layout.model):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"{error.filename} cannot be written: {error.strerror}.") from None
    # A job that fills the disk must still have room to say so.
    with contextlib.suppress(OSError):
        layout.reserve.write_bytes(bytes(_RESERVE_BYTES))


def release_reserve(layout: Layout) -> None:
    with contextlib.suppress(OSError):
        layout.reserve.unlink()


def has_model(layout: Layout) -> bool:
    return next(_model_file_sizes(layout), None) is not None


def model_size_warning(layout: Layout) -> str | None:
    """SageMaker packs the model folder on the same disk before it uploads it."""
    with contextlib.suppress(OSError):
        size, disk = sum(_model_file_sizes(layout)), os.statvfs(layout.model)
        if size > (free := disk.f_bavail * disk.f_frsize):
            return (
                f"{layout.model} holds {size / 2**20:,.0f} MiB, and its disk has only "
                f"{free / 2**20:,.0f} MiB free, so packing it for upload may fail. "
                f"Keep checkpoints in {layout.checkpoints}, or raise {VOLUME_SIZE}."
            )
    return None


def _model_file_sizes(layout: Layout) -> Iterator[int]:
    for parent, _, names in os.walk(layout.model):
        for name in names:
            with contextlib.suppress(OSError):
                yield os.lstat(os.path.join(parent, name)).st_size


def read_own_failure(layout: Layout) -> str:
    """What the user's script wrote to the failure file, if anything."""
    with contextlib.suppress(OSError), layout.failure.open(errors="replace") as file:
        return file.read(_MOST_OWN_CHARACTERS).strip()
    return ""


def write_verdict(layout: Layout, verdict: Verdict) -> None:
    release_reserve(layout)
    layout.success.unlink(missing_ok=True)  # A script's own would contradict a failure.
    if verdict.reason:
        layout.failure.write_text(verdict.reason[:MAX_REASON_LENGTH], "utf-8", "replace")
        return
    layout.failure.unlink(missing_ok=True)
    if verdict.exit_code == 0:
        layout.success.touch()
