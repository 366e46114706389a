"""The SSH that mpirun needs to reach the other hosts, with keys made for this one job."""

import contextlib
import shutil
import subprocess
from pathlib import Path

from ...contract.errors import JobError

_KEYGEN_TIMEOUT = 60


def find_tool(name: str, search_path: str, package: str) -> str:
    path = shutil.which(name, path=f"{search_path}:/usr/sbin")
    if path is None:
        raise JobError(f"MPI needs {name}, which this image lacks. Debian has it in {package}.")
    return path


def make_key(folder: Path, search_path: str) -> str:
    """Leaves the private half in folder/key, and returns the public one."""
    keygen = find_tool("ssh-keygen", search_path, "openssh-client")
    command = [keygen, "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(folder / "key")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=_KEYGEN_TIMEOUT)
    if result.returncode:
        raise JobError(f"ssh-keygen failed: {result.stderr.strip()}")
    return (folder / "key.pub").read_text().strip()


def write_client_config(folder: Path, port: int) -> Path:
    return _write_config(
        folder / "ssh_config",
        Port=port,
        IdentityFile=folder / "key",
        IdentitiesOnly="yes",
        BatchMode="yes",
        ConnectTimeout=60,
        ConnectionAttempts=10,
        # Each follower makes its host key when the job starts, so there is none to know.
        StrictHostKeyChecking="no",
        UserKnownHostsFile="/dev/null",
        LogLevel="ERROR",
    )


def write_server_config(folder: Path, leaders_key: str, variables: dict[str, str]) -> Path:
    (folder / "authorized_keys").write_text(f"restrict {leaders_key}\n")
    with contextlib.suppress(OSError):  # Only root needs it, and root can make it.
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    return _write_config(
        folder / "sshd_config",
        HostKey=folder / "key",
        AuthorizedKeysFile=folder / "authorized_keys",
        AuthenticationMethods="publickey",
        PermitRootLogin="prohibit-password",
        # The files are private, but lie under the world-writable temporary folder.
        StrictModes="no",
        UsePAM="no",
        LogLevel="ERROR",
        SetEnv=" ".join(f'"{name}={value}"' for name, value in variables.items()),
    )


def _write_config(path: Path, **options: object) -> Path:
    quoted = {name: f'"{v}"' if isinstance(v, Path) else v for name, v in options.items()}
    path.write_text("".join(f"{name} {value}\n" for name, value in quoted.items()))
    return path
