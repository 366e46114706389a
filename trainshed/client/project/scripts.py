"""Finds a folder's training script and the options that it parses, without running it."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...contract.code import read_source
from ...contract.errors import JobError

_USUAL_FOLDERS = ("", "src", "code", "scripts")
_USUAL_NAMES = ("train", "main")
_NOT_A_SCRIPT = re.compile(r"setup|conftest|__init__|test_.*|.*_test")
_STARTS = re.compile(r"""__name__ *== *["']__main__|parse_(known_)?args|^\S.*\.fit\(""", re.M)
_MOST_NAMED = 10
_COMPUTED = object()
"""In place of a value that only running the script would give."""


class Option(NamedTuple):
    name: str
    """Without its dashes."""
    kind: Literal["value", "switch", "positional"]
    default: Any
    is_required: bool
    takes_its_default: bool
    """Whether giving the default on the command line is sure to change nothing."""
    reads_sagemaker: bool = False
    """Whether its default comes from an SM_ variable."""


def find_script(folder: Path) -> str | None:
    """None if the folder has no Python files."""
    files = [
        file
        for place in _USUAL_FOLDERS
        for file in sorted((folder / place).glob("*.py"))
        if not _NOT_A_SCRIPT.fullmatch(file.stem)
    ]
    if not files:
        return None
    programs = [file for file in files if _STARTS.search(read_source(file))] or files
    for candidates in (
        *([file for file in files if file.stem == name] for name in _USUAL_NAMES),
        programs,
        [file for file in programs if re.match("train|finetune", file.stem)],
    ):
        if len(candidates) == 1:
            return candidates[0].relative_to(folder).as_posix()
    names = [file.relative_to(folder).as_posix() for file in programs]
    listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    raise JobError(f"{folder} has several scripts. Choose one with --script: {listed}")


def parse(file: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About the script's own escapes.
            return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise JobError(f"{file} cannot be read as Python: {error}.") from None


def options_in(tree: ast.Module) -> list[Option]:
    """Those of argparse, click, absl and transformers' HfArgumentParser."""
    calls = sorted(
        (node for node in ast.walk(tree) if isinstance(node, ast.Call)),
        key=lambda call: call.lineno,
    )
    options = [option for call in calls if (option := _declared_by(call))]
    called = set(map(_called, calls))
    if called & {"HfArgumentParser", "TrlParser"}:
        options += _dataclass_fields(tree)
    if called & {"add_subparsers", "add_mutually_exclusive_group", "set_defaults", "group"}:
        # Each option may then be allowed, or have that default, only beside some other.
        options = [option._replace(takes_its_default=False) for option in options]
    return list({option.name: option for option in options}.values())


def _declared_by(call: ast.Call) -> Option | None:
    names = [name for name in map(_literal, call.args) if isinstance(name, str)]
    keywords = {keyword.arg or "": keyword.value for keyword in call.keywords}
    called = _called(call)
    if not names:
        return None
    if called == "add_argument" or (called == "option" and names[0].startswith("-")):
        return _flag(names, keywords, is_click=called == "option")
    if called.startswith("DEFINE_") and call.args[1:]:
        default = _literal(call.args[1])
        is_plain = called in ("DEFINE_integer", "DEFINE_float", "DEFINE_string", "DEFINE_enum")
        return Option(names[0], "value", default, False, is_plain)
    return None


def _flag(names: list[str], keywords: dict[str, ast.expr], is_click: bool) -> Option:
    given = {name: _literal(value) for name, value in keywords.items()}
    default = given.get("default")
    if not names[0].startswith("-"):
        is_required = given.get("nargs") not in ("?", "*", _COMPUTED)
        return Option(names[0], "positional", default, is_required, False)
    flag = next((name for name in names if name.startswith("--")), names[0])
    name = flag.partition("/")[0].lstrip("-")
    # A hyperparameter gets two dashes, or one if it is a single letter.
    can_be_given = flag.startswith("--") == (len(name) > 1)
    if given.get("action") in ("store_true", "store_false") or given.get("is_flag"):
        return Option(name, "switch", False, False, can_be_given)
    usual_type = type(default).__name__ if is_click else "str"
    kind = ast.unparse(keywords["type"]) if "type" in keywords else usual_type
    fits = type(default).__name__ == kind or (type(default) is int and kind == "float")
    choices = given.get("choices")
    is_plain = (
        can_be_given
        and fits
        and kind != "bool"  # bool("False") is true.
        and given.keys().isdisjoint({"action", "nargs", "multiple", "envvar"})
        and not (isinstance(choices, list | tuple) and default not in choices)
    )
    reads_sagemaker = "default" in keywords and "SM_" in ast.unparse(keywords["default"])
    return Option(name, "value", default, given.get("required") is True, is_plain, reads_sagemaker)


def _dataclass_fields(tree: ast.Module) -> Iterator[Option]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and any(
            "dataclass" in ast.unparse(decorator) for decorator in node.decorator_list
        ):
            for each in node.body:
                if isinstance(each, ast.AnnAssign) and isinstance(each.target, ast.Name):
                    yield _field(each.target.id, each.value)


def _field(name: str, value: ast.expr | None) -> Option:
    if isinstance(value, ast.Call) and _called(value) == "field":
        keywords = {keyword.arg: keyword.value for keyword in value.keywords}
        value = keywords.get("default") or keywords.get("default_factory")
    default = _literal(value) if value else None
    # The parser may not have been given this class, and would then refuse the option.
    return Option(name, "value", default, is_required=value is None, takes_its_default=False)


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return _COMPUTED
