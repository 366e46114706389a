"""Finds the files that manifests refer to, in the channels that stand for their S3 prefixes."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from trainshed.contract.errors import JobError

from ..shared.channels import (
    MAX_DEPTH,
    leads_back,
    unpack_if_packed,
    visible_entries,
    wrappers,
)
from ..shared.run import Run
from ..shared.tables import suffix_of
from .textract import numbered_parts

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_BUCKET = re.compile(r"s3://[^/]*/?", re.IGNORECASE)


def open_channel(run: Run, name: str) -> Path:
    """The channel's folder or, if it holds only an archive, that archive's content."""
    root = run.channels[name]
    if not visible_entries(root):
        raise JobError(f"Channel {name!r} ({root}) is empty.")
    return unpack_if_packed(run, name, root)


def responses_in(folder: Path) -> Iterator[Path]:
    if numbered_parts(folder):
        yield folder
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from () if leads_back(entry) else responses_in(entry)
        elif suffix_of(entry) in (".json", ".jsonl"):
            yield entry


class Folder:
    def __init__(self, channel: str, root: Path, prefix: str | None) -> None:
        self.root = root
        self._channel = channel
        self._prefix = _BUCKET.sub("", prefix or "").strip("/")
        self._roots = wrappers(root)

    def resolve(self, reference: str) -> Path:
        key = self._key(reference)
        if found := self._find(key) or self._find(f"{key}.gz"):
            return found
        parts = key.split("/")
        advice = ""
        for cut in range(1, len(parts)) if _BUCKET.match(reference) else ():
            if self._find("/".join(parts[cut:])):
                prefix = "/".join(filter(None, [self._prefix, *parts[:cut]]))
                advice = f" Set {self._channel}_prefix to {prefix!r}."
                break
        raise JobError(f"{reference} leads to {self.root / key}, which does not exist.{advice}")

    def image_of(self, response: PurePosixPath, page: int, pages: int) -> Path:
        """By the names that go with a response, which is given by its path in its own channel."""
        name = re.sub(r"(/consolidated)?\.jsonl?(\.gz)?$", "", str(response), flags=re.IGNORECASE)
        parts = name.split("/")
        for cut in range(min(len(parts), MAX_DEPTH + 1)):
            for candidate in _image_names("/".join(parts[cut:]), page, pages):
                if (found := self._find(candidate)) and found.is_file():
                    return found
            # Only a folder that the images lack can be a wrapper of the responses.
            if self._find(parts[cut]):
                break
        example = next(_image_names(name, page, pages))
        raise JobError(
            f"page {page} of {response} has no image, such as {self.root / example}. Add it, or "
            "name it in a manifest's 'source-ref'."
        )

    def _key(self, reference: str) -> str:
        key = reference.strip()
        if bucket := _BUCKET.match(key):
            key = key[bucket.end() :]
            if self._prefix and not key.startswith(self._prefix + "/"):
                raise JobError(
                    f"{reference} is not under {self._channel}_prefix, which is {self._prefix!r}."
                )
            key = key.removeprefix(self._prefix).lstrip("/")
        else:
            key = key.replace("\\", "/")
        if key.startswith("/") or ".." in key.split("/") or "\0" in key:
            raise JobError(f"{reference!r} is not a path inside the channel {self._channel!r}.")
        return key

    def _find(self, key: str) -> Path | None:
        try:
            return next((root / key for root in self._roots if (root / key).exists()), None)
        except OSError as error:
            raise JobError(f"{self.root / key} cannot be read: {error.strerror}.") from None


def _image_names(document: str, page: int, pages: int) -> Iterator[str]:
    stem = re.sub(r"\.(pdf|png|jpe?g|tiff?)$", "", document, flags=re.IGNORECASE)
    suffix = document[len(stem) :].lower()
    if suffix in _IMAGE_SUFFIXES and (pages == 1 or suffix.startswith(".tif")):
        yield document
    # Poppler pads a page's number to the width of the last one.
    numbers = dict.fromkeys(f"{page:0{width}}" for width in (1, len(str(pages)), 4))
    endings = [f"{middle}-{number}" for middle in ("-0001", "") for number in numbers]
    for ending in (*endings, *[""] * (pages == 1)):
        for suffix in (*_IMAGE_SUFFIXES, *map(str.upper, _IMAGE_SUFFIXES)):
            yield stem + ending + suffix
