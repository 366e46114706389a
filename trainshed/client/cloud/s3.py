"""Copies folders to and from S3, with a progress bar on a terminal."""

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from rich import progress
from rich.console import Console
from s3transfer.exceptions import RetriesExceededError

from ...contract.checksums import checksum
from ...contract.errors import JobError
from ...supervise.code.s3 import split_uri
from ..source.files import Files, amount
from ..terminal import say
from .aws import Aws, Missing, explained

_MOST_PENDING = 200
"""Transfers that are started but not looked at, so that a refusal is noticed soon."""


def digest(files: Files, kms_key: str | None) -> str:
    """Equal data gets one place in S3, and changed data never replaces what a job is reading."""
    try:
        with ThreadPoolExecutor(4) as pool:
            listing = zip(files, pool.map(checksum, files.values()), strict=True)
            text = "\0".join([kms_key or "", *(f"{name}\0{each}" for name, each in listing)])
    except OSError as error:
        raise JobError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def upload(aws: Aws, files: Files, prefix: str, kms_key: str | None, *, resume: bool) -> None:
    """With `resume`, files that have already arrived are not sent again."""
    bucket, key = split_uri(prefix)
    sizes = {name: path.stat().st_size for name, path in files.items()}
    there = _sizes(aws, bucket, key) if resume else {}
    due = [name for name in files if there.get(key + name) != sizes[name]]
    if not due:
        say(f"{prefix} is up to date.")
        return
    size = sum(sizes[name] for name in due)
    say(f"Uploading {amount(len(due), size)} to {prefix}")
    extra = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
    with explained(f"upload to {prefix}", "s3:PutObject"), _transfers(aws, size) as (s3, bar):
        _wait(s3.upload(str(files[n]), bucket, key + n, dict(extra), bar) for n in due)


def download(aws: Aws, uri: str, folder: Path) -> None:
    """The objects in a folder of S3, or else those whose keys begin so. It replaces `folder`."""
    bucket, key = split_uri(uri)
    prefix = as_folder(key)
    sizes = _sizes(aws, bucket, prefix)
    if not sizes:
        prefix, sizes = _parent(key), _sizes(aws, bucket, key)
    paths = _paths(uri, sizes, prefix, folder)
    shutil.rmtree(folder, ignore_errors=True)
    _fetch(aws, uri, sizes, paths, folder)


def download_into(aws: Aws, uri: str, folder: Path, is_wanted: Callable[[str], bool]) -> None:
    """Adds the wanted objects of a folder of S3 to what `folder` has."""
    bucket, key = split_uri(uri)
    prefix, folder = as_folder(key), folder.resolve()
    listing = _sizes(aws, bucket, prefix).items()
    sizes = {each: size for each, size in listing if is_wanted(each.removeprefix(prefix))}
    _fetch(aws, uri, sizes, _paths(uri, sizes, prefix, folder), folder)


def download_file(aws: Aws, uri: str, path: Path) -> None:
    bucket, key = split_uri(uri)
    with explained(f"download {uri}", "s3:GetObject"):
        size = aws.client("s3").head_object(Bucket=bucket, Key=key)["ContentLength"]
        with _transfers(aws, size) as (s3, bar):
            s3.download(bucket, key, str(path), None, bar).result()


def as_folder(key: str) -> str:
    return key if key.endswith("/") or not key else f"{key}/"


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith(("--x-s3", "--xa-s3"))


def names_beginning(aws: Aws, bucket: str, prefix: str) -> Iterator[str]:
    """Of objects and of folders, without going into those. It asks only for the pages needed."""
    for page in _pages(aws, bucket, prefix, Delimiter="/"):
        folders = [each["Prefix"] for each in page.get("CommonPrefixes", [])]
        yield from (name for name in folders if name.startswith(prefix))
        yield from _objects(page, prefix)


def _sizes(aws: Aws, bucket: str, prefix: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    with explained(f"list s3://{bucket}/{prefix}", "s3:ListBucket"):
        for page in _pages(aws, bucket, prefix):
            sizes |= _objects(page, prefix)
    return sizes


def _pages(aws: Aws, bucket: str, prefix: str, **options: str) -> Any:
    """Any page may be empty. A directory bucket lists only whole folders, so it may give more."""
    asked = _parent(prefix) if is_directory_bucket(bucket) else prefix
    paginator = aws.client("s3").get_paginator("list_objects_v2")
    return paginator.paginate(Bucket=bucket, Prefix=asked, **options)


def _objects(page: Any, prefix: str) -> dict[str, int]:
    sizes = {item["Key"]: item["Size"] for item in page.get("Contents", [])}
    return {key: sizes[key] for key in sizes if key.startswith(prefix) and not key.endswith("/")}


def _parent(key: str) -> str:
    return key[: key.rfind("/") + 1]


def _paths(uri: str, keys: Iterable[str], prefix: str, folder: Path) -> dict[str, Path]:
    paths = {key: Path(os.path.normpath(folder / key.removeprefix(prefix))) for key in keys}
    if not paths:
        raise Missing(f"There is nothing at {uri}.")
    for key, path in paths.items():
        if folder not in path.parents:
            raise JobError(f"{uri}: the key {key!r} leads outside its folder.")
    return paths


def _fetch(aws: Aws, uri: str, sizes: dict[str, int], paths: dict[str, Path], folder: Path) -> None:
    bucket, size = split_uri(uri)[0], sum(sizes.values())
    say(f"Downloading {amount(len(sizes), size)} from {uri}")
    with explained(f"download {uri}", "s3:GetObject"), _transfers(aws, size) as (s3, bar):
        for parent in {path.parent for path in paths.values()}:
            parent.mkdir(parents=True, exist_ok=True)
        if size > shutil.disk_usage(folder).free:
            raise JobError(f"{uri} is larger than the free space in {folder}.")
        _wait(s3.download(bucket, key, str(path), None, bar) for key, path in paths.items())


@contextlib.contextmanager
def _transfers(aws: Aws, size: int) -> Iterator[tuple[Any, list[Any]]]:
    """A transfer manager, and the subscribers that move the bar."""
    columns = [progress.BarColumn(), progress.DownloadColumn()]
    columns += [progress.TransferSpeedColumn(), progress.TimeRemainingColumn()]
    bar = progress.Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty())
    task = bar.add_task("", total=size)
    try:
        with bar, create_transfer_manager(aws.client("s3"), TransferConfig()) as manager:
            yield manager, [ProgressCallbackInvoker(lambda count: bar.advance(task, count))]
    except (Boto3Error, RetriesExceededError) as error:
        raise JobError(f"A transfer failed: {error}. Run the command again.") from None
    except OSError as error:
        if error.filename is None:
            raise  # Some of botocore's errors are OSErrors too.
        raise JobError(f"{error.filename} cannot be transferred: {error.strerror}.") from None


def _wait(transfers: Iterable[Any]) -> None:
    started: list[Any] = []
    for transfer in transfers:
        started.append(transfer)
        if len(started) > _MOST_PENDING:
            started.pop(0).result()
    for transfer in started:
        transfer.result()
