"""Completes a ShardedByS3Key channel: every host gets a copy of the files that the others got."""

from pathlib import Path

from .agreement import Agreement
from .run import Run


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
                ranks.copy_file(owner, copy, copy if is_keeper and owner != run.rank else None)
            seen |= set(files)
        ranks.wait_for_all()  # The keepers have finished writing.
        run.channels[name] = whole
    run.sharded_channels.clear()
