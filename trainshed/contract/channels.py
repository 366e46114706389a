"""inputdataconfig.json: the job's data channels."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .errors import JobError
from .layout import Layout

_CHANNEL_NAME = re.compile(r"(?!\.+$)[A-Za-z0-9._-]{1,64}")


class Channel(NamedTuple):
    path: Path
    config: Mapping[str, Any]

    @property
    def is_pipe(self) -> bool:
        return self.config.get("TrainingInputMode") == "Pipe"

    @property
    def is_sharded(self) -> bool:
        return self.config.get("S3DistributionType") == "ShardedByS3Key"


def parse_channels(config: Mapping[str, Any], layout: Layout, origin: Path) -> dict[str, Channel]:
    for name, entry in config.items():
        if not _CHANNEL_NAME.fullmatch(name):
            raise JobError(
                f"{origin}: {name!r} is not a channel name; "
                "expected 1 to 64 letters, digits, dots, hyphens and underscores.",
                channel=name,
            )
        if not isinstance(entry, dict):
            raise JobError(
                f"{origin}: channel {name!r} must be an object like "
                '{"TrainingInputMode": "File"}.'
            )
    return {name: Channel(layout.data / name, entry) for name, entry in config.items()}
