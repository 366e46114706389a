"""The values that a sweep tries: all of a grid, or some at random."""

import itertools
import json
import math
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from ...contract.errors import JobError

MAX_TRIALS = 1000
_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(?P<log>log:)?(?P<low>{_NUMBER})\.\.(?P<high>{_NUMBER})")
_DRAWS_FOR_EACH_TRIAL = 100

Values = dict[str, str]
"""One trial's, as `--set` takes them."""


class Range(NamedTuple):
    low: float
    high: float
    is_whole: bool
    is_logarithmic: bool

    def draw(self, chance: random.Random) -> str:
        high = self.high + self.is_whole
        if self.is_logarithmic:
            value = math.exp(chance.uniform(math.log(self.low), math.log(high)))
        else:
            value = chance.uniform(self.low, high)
        value = min(max(value, self.low), self.high)
        if self.is_whole:
            return str(math.floor(value))
        short = f"{value:.3g}"
        is_fine_enough = abs(float(short) - value) < (self.high - self.low) / 100
        return short if is_fine_enough and self.low <= float(short) <= self.high else repr(value)


Axis = list[str] | Range


def read_axes(assignments: Sequence[str]) -> dict[str, Axis]:
    """From the command line."""
    axes: dict[str, Axis] = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        if not (key and text):
            raise JobError("--vary: expected KEY=VALUES, such as hyperparameters.lr=1e-4,3e-4.")
        if key in axes:
            raise JobError(f"--vary {key} is given twice. Put its values in one list.")
        axes[key] = axis_of(key, text)
    return axes


def axis_of(key: str, given: str | Sequence[object]) -> Axis:
    if not isinstance(given, str):
        values = [each if isinstance(each, str) else json.dumps(each) for each in given]
    elif found := _RANGE.fullmatch(given.strip()):
        return _range(key, found)
    elif given.startswith("log:") or re.match(rf"{_NUMBER} *\.\.", given):
        raise JobError(f"--vary {key}: expected a range such as 0..0.5 or log:1e-5..1e-3.")
    elif "[" in given or "{" in given or given.startswith(("'", '"')):
        values = _items(key, given)
    else:
        values = [each.strip() for each in given.split(",")]
    if not values or not all(values):
        raise JobError(f"--vary {key}: a value is empty.")
    return list(dict.fromkeys(values))


def choose_trials(axes: Mapping[str, Axis], count: int | None, seed: int) -> list[Values]:
    """Without a count, the whole grid. No trial is chosen twice."""
    if not axes:
        raise JobError("Say what to vary, such as --vary hyperparameters.lr=1e-4,3e-4.")
    lists = [axis for axis in axes.values() if isinstance(axis, list)]
    size = math.prod(map(len, lists)) if len(lists) == len(axes) else math.inf
    if count is None and size == math.inf:
        raise JobError("A range is searched at random. Say how often, such as --trials 10.")
    wanted = size if count is None else min(count, size)
    if not 1 <= wanted <= MAX_TRIALS:
        limit = f"A sweep has 1 to {MAX_TRIALS:,} trials, and this one would have {wanted:,}."
        raise JobError(f"{limit} --trials N picks N at random.")
    if wanted == size:
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*lists)]
    chance = random.Random(seed)
    drawn: dict[tuple[str, ...], None] = {}
    for _ in range(int(wanted) * _DRAWS_FOR_EACH_TRIAL):  # A range of whole numbers may run out.
        drawn[tuple(_draw(axis, chance) for axis in axes.values())] = None
        if len(drawn) == wanted:
            break
    return [dict(zip(axes, values, strict=True)) for values in drawn]


def _draw(axis: Axis, chance: random.Random) -> str:
    return axis.draw(chance) if isinstance(axis, Range) else chance.choice(axis)


def _range(key: str, found: re.Match[str]) -> Range:
    low, high = float(found["low"]), float(found["high"])
    if not -1e300 < low < high < 1e300:
        raise JobError(f"--vary {key}: a range goes from a lower number to a higher one.")
    if found["log"] and low <= 0:
        raise JobError(f"--vary {key}: a logarithmic range must begin above 0.")
    is_whole = all(end.lstrip("-+").isdecimal() for end in (found["low"], found["high"]))
    return Range(low, high, is_whole, bool(found["log"]))


def _items(key: str, text: str) -> list[str]:
    """Commas within brackets or quotes divide nothing. One list alone is the list of values."""
    try:
        listed: Any = yaml.compose(whole := f"[{text}]", yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise JobError(f"--vary {key}: its brackets or quotes do not match.") from None
    items = listed.value
    if len(items) == 1 and isinstance(items[0], yaml.SequenceNode):
        items = items[0].value
    return [
        item.value
        if isinstance(item, yaml.ScalarNode)
        else whole[item.start_mark.index : item.end_mark.index]
        for item in items
    ]
