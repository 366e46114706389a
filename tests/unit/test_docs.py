"""The manual says what the code does. `make docs` checks the links between its pages."""

import ast
import re
import typing

import pytest
import reference

from support.trees import PROJECT
from trainshed.contract.record import EventKind
from trainshed.dispatch.catalog import built_in_models

PAGES = {page.name: page.read_text() for page in sorted((PROJECT / "docs").glob("*.md"))}


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "<!-- generated" in page])
def test_the_reference_is_current(name):
    assert PAGES[name] == reference.refreshed(PAGES[name]), "Run: make reference"


def test_every_table_of_the_reference_is_on_one_page():
    asked_for = re.findall(r"<!-- generated: (\S+) -->", "".join(PAGES.values()))
    assert sorted(asked_for) == sorted(reference.TABLES)


def test_every_page_is_in_the_sites_menu():
    assert set(re.findall(r"- docs/(\S+)", (PROJECT / "mkdocs.yml").read_text())) == PAGES.keys()


def test_links_to_other_files_than_pages_lead_somewhere():
    targets = re.findall(r"\]\((?!https:)([^)#]+)", "".join(PAGES.values()))
    assert [target for target in targets if not (PROJECT / "docs" / target).exists()] == []


def test_every_option_of_a_command_has_help():
    assert re.findall(r"^\| (`-.*`) \|(?: \[.*)? \|$", PAGES["commands.md"], re.M) == []


def test_every_model_has_a_page():
    assert {f"{model.name}.md" for model in built_in_models().values()} <= PAGES.keys()


def test_every_kind_of_event_is_explained():
    table = PAGES["record.md"].split("| `kind` | What happened |")[1]
    assert set(re.findall(r"`(\w+)`", table)) >= set(typing.get_args(EventKind))


def test_troubleshooting_quotes_the_codes_own_messages():
    sources = [*PROJECT.glob("trainshed/**/*.py"), *PROJECT.glob("entrypoints/**/*.py")]
    nodes = (node for source in sources for node in ast.walk(ast.parse(source.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    tables = re.findall(r"\| trainshed says .*?\n\n", PAGES["troubleshooting.md"], re.S)
    quotes = re.findall(r"^\| `(.*?)` \|", "".join(tables), re.M)
    assert len(quotes) > 30
    parts = [part.strip() for quote in quotes for part in quote.split("...")]
    assert [part for part in parts if part not in texts] == []
