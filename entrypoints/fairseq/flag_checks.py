"""Checks a job's flags against a description of fairseq's parser. This imports no framework.

`plan`, `submit` and `train` have the description from known_flags.json, which a test makes from
the pinned fairseq. A rank checks again with the parser itself, which knows a `user-dir`'s flags.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from trainshed.contract.errors import JobError, bad_value, suggest
from trainshed.contract.values import boolean, names
from trainshed.dispatch.declaration import Options

from . import original_job
from .flag_policy import REFUSED, refuse_unsupported

KNOWN_FLAGS = Path(__file__).with_name("known_flags.json")
_DEFAULT_CHOICES = {
    "task": "translation",
    "criterion": "cross_entropy",
    "lr-scheduler": "fixed",
    "scoring": "bleu",
}
_ARITHMETIC = re.compile(r"[-+*/.,\s\[\]()eE]*\d[-+*/.,\s\[\]()eE\d]*")
_LEAST = {
    **dict.fromkeys(("log_interval", "save_interval", "validate_interval", "beam"), 1),
    **dict.fromkeys(("max_tokens", "batch_size", "required_batch_size_multiple"), 1),
    **dict.fromkeys(("max_epoch", "max_update", "num_workers", "seed", "lr"), 0),
    "update_freq": 1,
}


class Flag(NamedTuple):
    dest: str
    """fairseq's own attribute name, which a flag's aliases share."""
    kind: str
    """switch, int, float, numbers, text, or optional for a switch that may have a value."""
    choices: Sequence[str] = ()
    default: str = ""
    """Only of a flag that is refused."""


def check_flags(options: Options, _world_size: int) -> None:
    flags = given_flags(options)
    general = known_flags({})
    if "user-dir" in flags:  # Its own tasks and models may have any name, and any flags.
        check_values(options, flags, {n: flag for n, flag in general.items() if not flag.choices})
    else:
        refuse_unsupported(flags)
        check_values(options, flags, general)
        current_flags(options, flags, known_flags(_DEFAULT_CHOICES | flags))
    if flags.get("ddp-backend") in ("fully_sharded", "slowmo"):
        key = options.spelling["ddp-backend"]
        raise bad_value(key, flags["ddp-backend"], "pytorch_ddp or legacy_ddp")
    measures_bleu = "eval-bleu" in flags and options.parse("eval-bleu", boolean)
    if flags.get("best-checkpoint-metric") == "bleu" and not measures_bleu:
        raise options.refusal("best-checkpoint-metric", " is bleu, so set eval-bleu too.")


def given_flags(options: Options) -> dict[str, str]:
    flags = original_job.with_defaults(options.passed_on)
    if "arch" not in flags:
        raise JobError("Hyperparameter 'arch' is missing; expected, for example, transformer.")
    if flags.pop("bpe", "subword_nmt") != "subword_nmt":
        advice = "For other subwords, give a data-bin and set post-process."
        raise options.refusal("bpe", f": only subword_nmt is applied here. {advice}")
    return flags


def known_flags(chosen: Mapping[str, str]) -> dict[str, Flag]:
    """The general flags, and those that come with the chosen architecture, optimizer and so on."""
    table = json.loads(KNOWN_FLAGS.read_bytes())
    sources = {"all", *(f"{name}={text}" for name, text in chosen.items())}
    if model := table["models"].get(chosen.get("arch")):
        sources.add(f"model={model}")
    if is_on(chosen, "use-bmuf"):
        sources.add("bmuf")
    known: dict[str, Flag] = {}
    for name, its_sources, *description in table["flags"]:
        if not sources.isdisjoint(its_sources):
            known.setdefault(name, Flag(*description))
    return known


def current_flags(
    options: Options, flags: Mapping[str, str], known: Mapping[str, Flag]
) -> dict[str, str]:
    """Checked, under today's names, and without those of 2018 that do not apply."""
    current: dict[str, str] = {}
    for name, text in flags.items():
        today = name if name in known else original_job.RENAMED.get(name, name)
        if today not in known:
            if name in original_job.NOT_APPLICABLE:
                continue
            raise _unknown(options, name, _DEFAULT_CHOICES | dict(flags), known)
        _check_value(options, name, text, known[today])
        for other, other_text in current.items():
            if known[other].dest == known[today].dest and other_text != text:
                problem = f"Hyperparameters {other!r} and {name!r} are one, and disagree."
                raise JobError(problem, hyperparameter=options.spelling.get(name, name))
        current[today] = text
    return current


def check_values(options: Options, flags: Mapping[str, str], known: Mapping[str, Flag]) -> None:
    """Of those flags that are known."""
    for name, text in flags.items():
        if name in known:
            _check_value(options, name, text, known[name])


def is_on(flags: Mapping[str, str], switch: str) -> bool:
    return boolean(flags.get(switch, "false"))


def _check_value(options: Options, name: str, text: str, flag: Flag) -> None:
    is_switched = flag.kind == "optional" and text.lower() in ("true", "false")
    if flag.kind == "switch" or is_switched:
        is_set = options.parse(name, boolean)
    else:
        is_set = text != flag.default
        if expected := _expected(text, flag):
            raise bad_value(options.spelling[name], text, expected)
        if flag.choices and text not in flag.choices:
            problem = f": fairseq has no {text!r}.{suggest(text, flag.choices)}"
            raise options.refusal(name, f"{problem}\nThe choices are: {', '.join(flag.choices)}.")
    if is_set and flag.dest in REFUSED:
        raise options.refusal(name, f" is refused: {REFUSED[flag.dest]}.")


def _expected(text: str, flag: Flag) -> str | None:
    """Nothing, for a good value."""
    numbers: list[float] = []
    if flag.kind == "numbers":
        if not _ARITHMETIC.fullmatch(text):
            return "a number, or a list of them"
        with contextlib.suppress(ValueError):  # fairseq evaluates it, so `[0.5] * 3` will do.
            numbers = [float(each) for each in names(text)]
    elif flag.kind in ("int", "float"):
        try:
            numbers = [int(text) if flag.kind == "int" else float(text)]
        except ValueError:
            return "a whole number" if flag.kind == "int" else "a number"
    least = _LEAST.get(flag.dest)
    if least is not None and any(number < least for number in numbers):
        return f"at least {least}"
    return None


def _unknown(
    options: Options, name: str, chosen: Mapping[str, str], known: Mapping[str, Flag]
) -> JobError:
    error = options.unknown(name, known)
    return JobError(
        f"{error}\nfairseq has no such flag for arch {chosen['arch']}, optimizer "
        f"{chosen['optimizer']}, lr-scheduler {chosen['lr-scheduler']} and criterion "
        f"{chosen['criterion']}.",
        hyperparameter=error.hyperparameter,
    )
