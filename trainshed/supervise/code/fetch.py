"""Brings the user's code into its folder, from S3, an archive, a folder or a single file."""

import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from ...contract.archives import extract, is_archive
from ...contract.errors import JobError
from .s3 import s3_client, split_uri

MAX_CODE_BYTES = 64 * 2**30
_KEY = "sagemaker_submit_directory"


def fetch(source: str, folder: Path, script: str) -> None:
    """Submitted files replace any of the same name that the image has there."""
    if not source.startswith("s3://"):
        if "://" in source.removeprefix("file://"):
            raise JobError(f"{_KEY}: expected an s3:// URI or a path, but got {source!r}.")
        _place(Path(source.removeprefix("file://")), folder, script, source)
        return
    with tempfile.TemporaryDirectory() as temporary:
        _place(_download(source, Path(temporary)), folder, script, source)


def _place(source: Path, folder: Path, script: str, origin: str) -> None:
    if not source.exists():
        raise JobError(f"{_KEY}: there is no {source}.")
    try:
        if source.is_dir() and not (source / script).exists():
            entries = list(source.iterdir())
            if len(entries) == 1 and is_archive(entries[0]):  # A channel with just the archive.
                source = entries[0]
        folder.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            _copy_folder(source, folder)
        elif is_archive(source) or tarfile.is_tarfile(source):
            extract(source, folder, MAX_CODE_BYTES, origin)
        else:
            shutil.copyfile(source, folder / source.name)
    except OSError as error:
        raise JobError(f"{_KEY}: {origin} cannot be copied to {folder}: {error}.") from None


def _copy_folder(source: Path, folder: Path) -> None:
    """The copy is writable even if the source is a read-only channel."""
    for entry in source.iterdir():
        copy = folder / entry.name
        if entry.resolve() == folder.resolve():
            continue
        if entry.is_dir() and not entry.is_symlink():
            copy.mkdir(exist_ok=True)
            _copy_folder(entry, copy)
            continue
        copy.unlink(missing_ok=True)
        shutil.copyfile(entry, copy, follow_symlinks=False)
        if not entry.is_symlink() and entry.stat().st_mode & 0o111:
            copy.chmod(0o755)


def _download(uri: str, into: Path) -> Path:
    """An object, or else all the objects under a prefix."""
    bucket, key = split_uri(uri)
    try:
        client = s3_client()
        if is_archive(Path(key)) or key.endswith((".py", ".sh")):
            client.download_file(bucket, key, str(into / Path(key).name))
            return into / Path(key).name
        prefix = f"{key.rstrip('/')}/".lstrip("/")
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
        if not keys:
            client.download_file(bucket, key, str(into / "code"))
            return into / "code"
        for each in (each for each in keys if not each.endswith("/")):
            path = Path(os.path.normpath(into / each.removeprefix(prefix)))
            if not path.is_relative_to(into):
                raise ValueError(f"the key {each!r} leads outside the code's folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, each, str(path))
        return into
    except Exception as error:  # boto3's errors have no common base.
        raise JobError(
            f"{_KEY}: {uri} could not be downloaded: {error}\nCheck that it exists, that the "
            "job's role may read it and, in a VPC, that there is a route to S3."
        ) from None
