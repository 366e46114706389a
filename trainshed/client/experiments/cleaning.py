"""`trainshed clean`: which runs it takes, and how much of each."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...contract.errors import JobError
from ..jobfile.schema import DAY
from ..local.disk import Extent, checkpoint_bytes, clean_run
from ..local.folder import RUNS, RunFolder, short_name
from ..local.run import LocalRun
from .finding import SWEEP_FILE, find_job, find_sweep, local_runs
from .sweep import Sweep


class Cleaned(NamedTuple):
    name: str
    freed: int = 0
    """In bytes."""
    checkpoint_bytes: int = 0
    """Of those that it still has."""
    is_skipped: bool = False
    note: str = ""


def clean_runs(names: Sequence[str], extent: Extent, days: float, dry_run: bool) -> list[Cleaned]:
    """Only a run that is named by itself loses checkpoints that may be all of its work."""
    sweeps = [path for path in map(find_sweep, names) if path]
    named = {run.path: run for run in (_run(name) for name in names if not find_sweep(name))}
    if names:
        markers = (marker for path in sweeps for marker in sorted(path.glob("trial-*/run.json")))
        runs = {run.path: run for run in (LocalRun(each.parent) for each in markers)} | named
    else:
        runs = {run.path: run for run in local_runs()}
        sweeps = [marker.parent for marker in sorted(RUNS.glob(f"*/{SWEEP_FILE}"))]
    before = time.time() - days * DAY
    old = [run for run in runs.values() if not days or run.started < before]
    rows = [_clean(run, extent, run.path in named, dry_run) for run in old]
    if extent == "everything" and not dry_run:
        rows += filter(None, (_remove_sweep(path, before, bool(names)) for path in sweeps))
    return rows


def _run(name: str) -> LocalRun:
    job = find_job(name)
    if not isinstance(job, LocalRun):
        raise JobError(
            f"{name} is not a run on this machine. clean leaves jobs and S3 as they are."
        )
    return job


def _clean(run: LocalRun, extent: Extent, is_named: bool, dry_run: bool) -> Cleaned:
    name, folder, note = run.reference, RunFolder(run.path), ""
    try:
        status = run.status()
        has_model = status.state == "Completed" and status.model
        if extent == "checkpoints" and not (is_named or has_model):
            extent = "copies"
            if checkpoint_bytes(folder):
                note = "Its checkpoints may be all of its work. Name it to remove them."
        if extent == "everything" and (run.path.parent / SWEEP_FILE).is_file():
            Sweep(run.path.parent).check_idle()
        freed = clean_run(folder, extent, dry_run)
    except JobError as error:
        return Cleaned(name, is_skipped=True, note=str(error))
    if extent == "everything" and not dry_run and run.path.exists():
        note = _what_stays(run.path)
    return Cleaned(name, freed, checkpoint_bytes(folder) if extent == "copies" else 0, note=note)


def _remove_sweep(path: Path, before: float, is_named: bool) -> Cleaned | None:
    """Once its trials have gone. One on SageMaker is all that ties its jobs together."""
    try:
        sweep = Sweep(path)
        has_trials = any(path.glob("trial-*/run.json")) or (sweep.aws and not is_named)
        if has_trials or sweep.facts["started"] > before:
            return None
        sweep.remove()
    except JobError as error:
        return Cleaned(short_name(path.resolve()), is_skipped=True, note=str(error))
    return Cleaned(sweep.reference, note=_what_stays(path)) if path.exists() else None


def _what_stays(folder: Path) -> str:
    names = sorted(path.name for path in folder.iterdir())
    return f"These are not trainshed's, and stay: {', '.join(names)}"
