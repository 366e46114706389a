"""Extracts a tar archive without letting it touch anything outside its folder."""

import math
import shutil
import zlib
from pathlib import Path

# The image's Python, Debian's 3.11.2, is older than tarfile's filters.
from backports import tarfile

from .errors import JobError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_MEMBERS = 5_000_000


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def extract(file: Path, folder: Path, most_bytes: float = math.inf, origin: str = "") -> None:
    """Errors name `origin`, where the file is only a copy of that."""
    archive = origin or str(file)
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    total = 0
    links = []
    try:
        with tarfile.open(file) as tar:
            for count, member in enumerate(tar, 1):
                total += member.size
                if total > most_bytes:
                    limit = f"{most_bytes / 2**30:g} GiB"
                    raise JobError(f"{archive} expands past the limit of {limit}.")
                if total > free:
                    raise JobError(f"{archive} expands to more than the free disk space.")
                if count > MAX_MEMBERS:
                    raise JobError(f"{archive} holds more than {MAX_MEMBERS:,} entries.")
                tar.extract(member, folder, filter="data")
                if member.issym():
                    links.append(member)
            # The compression's checksum is only tested at the very end of the stream.
            while tar.fileobj.read(2**20):
                pass
        # A link that was harmless when it was made may lead outside through a later one.
        for link in links:
            tarfile.data_filter(link, folder)
    except tarfile.SpecialFileError as error:
        name = error.tarinfo.name
        raise JobError(f"{archive}: {name!r} is a device or a pipe, not a file.") from None
    except tarfile.FilterError as error:
        name = error.tarinfo.name
        raise JobError(f"{archive}: {name!r} leads outside the archive's folder.") from None
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise JobError(f"{archive} cannot be extracted: {cause}.") from None
