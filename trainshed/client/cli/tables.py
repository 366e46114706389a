"""Tables for people. No cell is cut, since a name must be whole to be copied."""

from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..terminal import plain

_STYLES = {"Completed": "green", "Failed": "red", "Stopped": "yellow", "InProgress": "cyan"}
_NO_LIMIT = 1_000_000


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A column with nothing in it is left out."""
    rows = list(rows)
    kept = [number for number in range(len(headings)) if any(row[number] for row in rows)]
    table = Table(box=None, pad_edge=False)
    for number in kept:
        table.add_column(_cell(headings[number]), no_wrap=True)
    for row in rows:
        table.add_row(*(_cell(row[number]) for number in kept))
    console = Console(width=_NO_LIMIT)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        click.echo(line.rstrip())


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"


def shortened(text: str, length: int = 80) -> str:
    line = text.partition("\n")[0]
    return line if len(line) <= length else line[: length - 3] + "..."


def _cell(text: str) -> Text:
    return Text(plain(text).replace("\n", "\\n"), style=_STYLES.get(text.partition(" ")[0], ""))
