"""Copies a folder's changed files to S3 until SIGTERM: sync.py FOLDER S3_URI SPARE.

What still cannot be copied at the end goes to the folder SPARE, which SageMaker itself uploads.
"""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

from .s3 import s3_client, split_uri

_INTERVAL = 1

Versions = dict[Path, tuple[int, int]]


def sync(folder: Path, uri: str, spare: Path) -> None:
    client = s3_client()
    uploaded: Versions = {}
    seen: Versions = {}
    is_last_pass = False
    while not is_last_pass:
        is_last_pass = signal.sigtimedwait([signal.SIGTERM], _INTERVAL) is not None
        earlier, seen = seen, _versions(folder)
        for path, version in seen.items():
            # A file that is still growing waits for a later pass.
            is_settled = is_last_pass or earlier.get(path) == version
            is_due = is_settled and uploaded.get(path) != version
            if is_due and _upload(client, path, f"{uri}/{path.relative_to(folder)}", is_last_pass):
                uploaded[path] = version
            elif is_due and is_last_pass:
                _keep(path, spare / path.relative_to(folder))


def _keep(path: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    except OSError as error:
        print(f"Warning: {path} could not be moved to {target}: {error}", flush=True)
    else:
        print(f"{path} is kept as {target}.", flush=True)


def _versions(folder: Path) -> Versions:
    versions = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            try:
                versions[path] = path.stat().st_size, path.stat().st_mtime_ns
            except OSError:  # Deleted meanwhile.
                continue
    return versions


_reported: set[Path] = set()


def _upload(client: Any, path: Path, uri: str, is_last_try: bool) -> bool:
    try:
        client.upload_file(str(path), *split_uri(uri))
    except Exception as error:  # Training matters more than its intermediate output.
        if is_last_try or path not in _reported:
            print(f"Warning: {path} could not be copied to {uri}: {error}", flush=True)
        _reported.add(path)
        return False
    return True


if __name__ == "__main__":
    # `train` starts this with SIGTERM blocked, so even a very short job gets its last pass.
    sync(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
