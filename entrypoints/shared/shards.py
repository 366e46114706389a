"""Completes a ShardedByS3Key channel: every host gets a copy of the files that the others got."""

import os
from pathlib import Path

from .agreement import Agreement
from .run import Run

_CHUNK_BYTES = 16 * 2**20


def complete_channels(run: Run, ranks: Agreement) -> None:
    """Points each sharded channel at a folder that has all of its files."""
    is_keeper = run.local_rank == 0
    for name in sorted(run.sharded_channels):
        root, whole = run.channels[name], run.scratch / f"{name}-complete"
        own = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
        whole.mkdir(exist_ok=True)
        seen: set[str] = set()
        for owner, files in enumerate(ranks.gather(own if is_keeper else [])):
            for file in sorted(set(files) - seen):
                copy = whole / file
                if is_keeper:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.unlink(missing_ok=True)
                if owner == run.rank:
                    copy.symlink_to(Path(root, file).resolve())
                _share(run, ranks, owner, copy if is_keeper else Path(os.devnull))
            seen |= set(files)
        ranks.wait_for_all()  # The keepers have finished writing.
        run.channels[name] = whole
    run.sharded_channels.clear()


def _share(run: Run, ranks: Agreement, owner: int, path: Path) -> None:
    is_owner = owner == run.rank
    with path.open("rb" if is_owner else "wb") as file:
        while chunk := ranks.from_rank(owner, file.read(_CHUNK_BYTES) if is_owner else b""):
            if not is_owner:
                file.write(chunk)
