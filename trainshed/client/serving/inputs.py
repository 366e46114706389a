"""The content type that an input is sent with."""

import json
import mimetypes
import os
import re
import sys
from pathlib import Path, PurePosixPath

from ...contract.errors import JobError
from ...serve.formats import CSV, LINES, PLAIN, TSV
from ...serve.messages import JSON

BY_LINE = (LINES, CSV, TSV, PLAIN)
_TYPES = {".json": JSON, ".jsonl": LINES, ".ndjson": LINES, ".csv": CSV, ".tsv": TSV}
_TYPES |= {".txt": PLAIN, ".npy": "application/x-npy", ".webp": "image/webp"}


def type_of_file(name: str) -> str | None:
    guessed = mimetypes.guess_type(name)[0] or ""
    is_media = guessed.startswith(("image/", "audio/"))
    return guessed if is_media else _TYPES.get(PurePosixPath(name.lower()).suffix)


def read_input(given: str, content_type: str | None) -> tuple[bytes, str]:
    """From a file's name, - for standard input, JSON, or a text."""
    if given == "-":
        body = sys.stdin.buffer.read()
    elif os.path.exists(given):
        try:
            body = Path(given).read_bytes()
        except OSError as error:
            raise JobError(f"{given} cannot be read: {error.strerror}.") from None
        content_type = content_type or type_of_file(given)
    elif type_of_file(given) and not re.search(r"\s", given):
        raise JobError(f"There is no file {given}.")
    elif content_type or _begins_as_json(os.fsencode(given)):
        body = os.fsencode(given)
    else:
        body = json.dumps({"inputs": given}).encode()
    return body, content_type or (JSON if _begins_as_json(body) else PLAIN)


def _begins_as_json(body: bytes) -> bool:
    """A text may begin with [MASK]."""
    return re.match(rb'(\xef\xbb\xbf)?\s*(\{|\[\s*[-\d"\[{\]])', body) is not None
