"""The manual's tables say what the code does."""

import dataclasses
import re

import pytest

from support.trees import PROJECT
from trainshed.contract.settings import Settings
from trainshed.dispatch.catalog import built_in_models

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def option_table(model):
    def shown(default):
        return " " if default in (None, frozenset()) else f" `{str(default).lower()}` "

    return "\n".join(f"| `{o.name}` |{shown(o.default)}| {o.help} |" for o in model.options)


@pytest.mark.parametrize("model", built_in_models().values(), ids=lambda model: model.name)
def test_a_models_page_has_the_options_of_its_declaration(model):
    page = (PROJECT / "docs" / f"{model.name}.md").read_text()
    assert option_table(model) in page, f"The table should be:\n{option_table(model)}"


def test_every_setting_is_documented_with_its_default():
    table = (PROJECT / "docs" / "settings.md").read_text().split("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \|(.*?)\|", table, re.MULTILINE))
    defaults = dataclasses.asdict(Settings())
    assert documented.keys() == defaults.keys()
    for name, default in defaults.items():
        if isinstance(default, int | float):
            assert documented[name].strip() == str(default).lower().removesuffix(".0")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
