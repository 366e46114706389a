"""What /proc says of the processes below a worker. Any of them may vanish at any moment."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

_MOST_BYTES = 256 * 1024
_SHELLS = {"sh", "bash", "dash", "zsh", "ash", "ksh", "busybox"}


class ProcessTree:
    """A snapshot of the living processes."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
            if (fields := status_fields(pid)) and not _is_zombie(fields):
                self._children.setdefault(int(fields[1]), []).append(pid)

    def children(self, pid: int) -> list[int]:
        return self._children.get(pid, [])

    def below(self, pid: int) -> list[int]:
        """Parents come before their children."""
        return self.members(self.children(pid))

    def members(self, roots: Iterable[int]) -> list[int]:
        """These, and all below them."""
        return [pid for root in roots for pid in (root, *self.below(root))]


def read_text(path: Path) -> str:
    """Nothing, if the file is not there."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_MOST_BYTES).decode(errors="replace").strip()
    return ""


def status_fields(pid: int) -> list[str]:
    """Those of /proc/PID/stat that follow the name: the state, the parent and so on."""
    return read_text(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()


def is_alive(pid: int) -> bool:
    fields = status_fields(pid)
    return bool(fields) and not _is_zombie(fields)


def _is_zombie(fields: list[str]) -> bool:
    """A process shows as one as soon as its main thread has ended, while others may still run."""
    state, threads = fields[0], int(fields[17])
    return state in "ZX" and threads <= 1


def is_python(pid: int) -> bool:
    return Path(link(pid, "exe")).name.startswith("python")


def is_shell(pid: int) -> bool:
    return Path(link(pid, "exe")).name in _SHELLS


def command_line(pid: int) -> str:
    return read_text(Path(f"/proc/{pid}/cmdline")).replace("\0", " ").strip()


def was_started_with(pid: int, variable: str) -> bool:
    """`variable` is NAME=value."""
    with contextlib.suppress(OSError):
        return os.fsencode(variable) in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return False


def kernel_wait(pid: int) -> str:
    """The kernel function in which the main thread sleeps."""
    return read_text(Path(f"/proc/{pid}/wchan"))


def bytes_moved(pid: int) -> tuple[int, int]:
    """Read and written, by all its threads and the children that it has collected."""
    counts = read_text(Path(f"/proc/{pid}/io")).split()
    return (int(counts[1]), int(counts[3])) if counts else (0, 0)


def open_files(pid: int) -> dict[Path, str]:
    """What each descriptor's link in /proc names: a path, or something like pipe:[123]."""
    with contextlib.suppress(OSError):
        numbers = os.listdir(f"/proc/{pid}/fd")
        return {Path(f"/proc/{pid}/fd/{number}"): link(pid, f"fd/{number}") for number in numbers}
    return {}


def is_for_writing(descriptor: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(descriptor.lstat().st_mode & 0o200)
    return False


def handles(pid: int, signal_number: int) -> bool:
    return _is_in_mask(pid, "SigCgt:", signal_number)


def ignores(pid: int, signal_number: int) -> bool:
    return _is_in_mask(pid, "SigIgn:", signal_number)


def _is_in_mask(pid: int, name: str, signal_number: int) -> bool:
    mask = read_text(Path(f"/proc/{pid}/status")).partition(name)[2].split()
    return bool(mask and int(mask[0], 16) >> (signal_number - 1) & 1)


def link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""


def send(pid: int, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)
