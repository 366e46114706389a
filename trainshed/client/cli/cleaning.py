"""`trainshed clean`."""

import sys
from collections.abc import Sequence

import click
from rich.filesize import decimal

from ...contract.errors import JobError
from ...contract.verdict import FAILED
from ..experiments.cleaning import Cleaned, clean_runs
from ..local.disk import Extent
from ..terminal import say
from .common import json_option, print_json
from .tables import print_table


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--checkpoints",
    is_flag=True,
    help="Also the checkpoints: of the named runs, or else of those that completed with a model.",
)
@click.option("--everything", is_flag=True, help="The whole runs, with their models and logs.")
@click.option(
    "--older-than",
    type=click.FloatRange(0),
    default=0,
    metavar="DAYS",
    help="Only runs that are older than this.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be freed. Remove nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before --everything takes all runs.")
@json_option
def clean(
    names: Sequence[str],
    checkpoints: bool,
    everything: bool,
    older_than: float,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Free the disk of what the runs or sweeps NAMES hold twice. By default, all of this folder.

    Without an option, no work is lost. What is still running is never touched.
    """
    extent: Extent = "everything" if everything else "checkpoints" if checkpoints else "copies"
    if everything and not (names or dry_run or yes):
        doomed = [row for row in clean_runs((), extent, older_than, True) if not row.is_skipped]
        question = f"Remove {len(doomed)} runs with their models, checkpoints and logs?"
        if doomed and not (sys.stdin.isatty() and click.confirm(question, err=True)):
            raise JobError("Nothing is removed. Name the runs, or add --yes for all of them.")
    rows = clean_runs(names, extent, older_than, dry_run)
    if as_json:
        print_json([row._asdict() for row in rows])
    else:
        _show(rows, dry_run)
    sys.exit(FAILED if names and any(row.is_skipped for row in rows) else 0)


def _show(rows: Sequence[Cleaned], dry_run: bool) -> None:
    if shown := [(row.name, decimal(row.freed), row.note) for row in rows if row.freed or row.note]:
        print_table(("NAME", "TO FREE" if dry_run else "FREED", "NOTE"), shown)
    say(f"{'It would free' if dry_run else 'Freed'} {decimal(sum(row.freed for row in rows))}.")
    if kept := sum(row.checkpoint_bytes for row in rows):
        say(f"Checkpoints take {decimal(kept)}. --checkpoints removes those of completed runs.")
