"""What the kernel says of memory and disks that have run out."""

import contextlib
import os
import re
from pathlib import Path

from .tree import read_text

_NEARLY_FULL_BYTES = 2**20


def is_full(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        space = os.statvfs(folder)
        return bool(space.f_blocks) and space.f_bavail * space.f_frsize < _NEARLY_FULL_BYTES
    return False


def count_oom_kills(root: Path = Path("/sys/fs/cgroup")) -> int:
    """How many processes of this cgroup the kernel has killed for lack of memory."""
    memberships = re.findall(r"^\d+:(?:memory)?:/(.*)", read_text(Path("/proc/self/cgroup")), re.M)
    for own in (*memberships, ""):
        for file in (root / own / "memory.events", root / "memory" / own / "memory.oom_control"):
            if count := re.search(r"^oom_kill (\d+)", read_text(file), re.M):
                return int(count[1])
    return 0
