"""Writes the manual's reference tables from the code's declarations: `make reference`.

A page asks for a table with `<!-- generated: NAME -->`, and gets it up to the next `<!-- end -->`.
"""

import ast
import dataclasses
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from trainshed.client.cli.commands import COMMANDS, GROUPS, commands
from trainshed.client.jobfile import schema
from trainshed.contract import record
from trainshed.contract.settings import Settings
from trainshed.dispatch.catalog import built_in_models
from trainshed.dispatch.declaration import Option, options_of
from trainshed_models.shared.hugging_face.options import Arguments

DOCS = Path(__file__).resolve().parent.parent
_BLOCK = re.compile(r"<!-- generated: ([\w-]+) -->\n.*?<!-- end -->", re.S)
_MANY_COMMANDS = 4
_POINTER = re.compile(r"See docs/([\w#.-]+)\.")


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    lines = [_row(names), "|" + "---|" * len(names), *map(_row, rows)]
    return "\n".join(lines)


def _row(cells: Iterable[str]) -> str:
    plain = (" ".join(cell.split()).replace("|", "&#124;") for cell in cells)
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in plain)


def _meaning(docstring: str) -> str:
    return _POINTER.sub(r"[More](\1).", " ".join(docstring.split()))


def _default(value: Any) -> str:
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if isinstance(value, int | float):
        return f"`{value:g}`"
    return f"`{value}`" if isinstance(value, str) else ""


def docstrings(kind: type) -> dict[str, str]:
    """Of a dataclass's fields. Python itself discards them."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for field, after in itertools.pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            found[ast.unparse(field.target)] = ast.literal_eval(after.value)
    return found


def _described(kind: type, name: str, docstring: str | None) -> str:
    if not docstring:
        raise ValueError(f"{kind.__name__}.{name} needs a docstring below it, for the manual.")
    return _meaning(docstring)


def section_table(kind: type[schema.Section]) -> str:
    rows = (
        (f"`{name}`", _default(field.default), _described(kind, name, field.description))
        for name, field in kind.model_fields.items()
    )
    return table(("Key", "Default", "Meaning"), rows)


def settings_table() -> str:
    texts = docstrings(Settings)
    rows = (
        (f"`{name}`", _default(default), _described(Settings, name, texts.get(name)))
        for name, default in dataclasses.asdict(Settings()).items()
    )
    return table(("Setting", "Default", "Meaning"), rows)


def record_table(kind: type) -> str:
    texts = docstrings(kind)
    names = [field.name for field in dataclasses.fields(kind)]
    rows = ((f"`{name}`", _described(kind, name, texts.get(name))) for name in names)
    return table(("Key", "Content"), rows)


def _option_rows(options: Iterable[Option]) -> list[tuple[str, str, str]]:
    return [(f"`{each.name}`", _default(each.default), each.help) for each in options]


def options_tables() -> str:
    """The arguments that several models share are listed once, and again only where they differ."""
    header, shared = ("Option", "Default", "Meaning"), options_of(Arguments)
    shared_rows, parts = _option_rows(shared), []
    for model in built_in_models().values():
        parts.append(f"## {model.name}")
        rows = _option_rows(model.options)
        if {each.name for each in shared} <= {each.name for each in model.options}:
            parts.append("It also takes [the training arguments](#training-arguments) below.")
            rows = [row for row in rows if row not in shared_rows]
        parts.append(table(header, rows))
    return "\n\n".join([*parts, "## Training arguments", table(header, shared_rows)])


def commands_tables() -> str:
    """An option that many commands have is explained once, at the top."""
    counts = Counter(row for name in COMMANDS for row in _help_rows(name))
    common = [row for row, count in counts.items() if count >= _MANY_COMMANDS]
    parts = ["## Common options", table(("Option", "Meaning"), common)]
    for task, group in GROUPS.items():
        parts.append(f"## {task}")
        for name in group:
            parts += _command_section(name, common)
    return "\n\n".join(parts)


def _context(name: str) -> click.Context:
    command = commands.get_command(click.Context(commands), name)
    assert command
    return click.Context(command)


def _command_section(name: str, common: list[tuple[str, str]]) -> list[str]:
    context, rows = _context(name), _help_rows(name)
    _, *arguments = context.command.collect_usage_pieces(context)
    example = f"trainshed {name} {COMMANDS[name].example}".rstrip()
    usage = f"`{' '.join(['trainshed', name, *arguments])}`, as in `{example}`."
    if shared := [option for option, text in rows if (option, text) in common]:
        usage += f" It takes {', '.join(shared)}."
    parts = [f"### {name}", usage]
    for paragraph in inspect.cleandoc(context.command.help or "").split("\n\n"):
        is_verbatim = paragraph.startswith("\b")  # click's mark
        parts.append(f"```{paragraph[1:]}\n```" if is_verbatim else paragraph)
    if own := [row for row in rows if row not in common]:
        parts.append(table(("Option", "Meaning"), own))
    return parts


def _help_rows(name: str) -> list[tuple[str, str]]:
    context = _context(name)
    options = [each for each in context.command.params if isinstance(each, click.Option)]
    helps = filter(None, (each.get_help_record(context) for each in options))
    return [_help_row(*each) for each in helps]


def _help_row(option: str, text: str) -> tuple[str, str]:
    # A bar cannot stand in a table's cell, not even in code.
    shown = option.replace("|", ", ").replace("INTEGER RANGE", "N")
    return f"`{shown}`", text.replace("<", "&lt;")


TABLES: dict[str, Callable[[], str]] = {
    "commands": commands_tables,
    "job": lambda: section_table(schema.JobSpec),
    "channel": lambda: section_table(schema.ChannelSource),
    "sagemaker": lambda: section_table(schema.SageMakerOptions),
    "settings": settings_table,
    "options": options_tables,
    "record": lambda: record_table(record.Record),
    "failure": lambda: record_table(record.FailureEntry),
    "worker": lambda: record_table(record.WorkerEntry),
    "account": lambda: record_table(record.Account),
    "finding": lambda: record_table(record.FindingEntry),
    "event": lambda: record_table(record.Event),
}


def refreshed(page: str) -> str:
    def block(found: re.Match[str]) -> str:
        return f"<!-- generated: {found[1]} -->\n\n{TABLES[found[1]]()}\n\n<!-- end -->"

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
