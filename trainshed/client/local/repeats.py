"""How much work a rehearsed interruption cost, from the first host's log before it and after."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from ..script_metrics import LogReader

_HOOK = r"trainshed: auto_resume: .*? "
_FIT_BEGINS = re.compile(
    rf"{_HOOK}(?:starts from the beginning|resumes (?:by itself )?at step (?P<step>\d{{1,15}})"
    r"|was finished at step (?P<finished>\d{1,15}))"
)
_MODEL_RESUMES = re.compile(r"Resuming from .*-step-(\d{1,15})\.")
_STOPS = re.compile(rf"(?:{_HOOK}stops|Stopping) at step (\d{{1,15}})\.")
_STEP = re.compile(rf"(?:{_HOOK}saved step |metrics: step=)(\d{{1,15}})")
_COUNTER = re.compile(r"(?i)\b(step|iter|iteration|epoch)\W{1,3}(\d{1,15})\b")
_LONGEST_LINE = 2000
_FROM_NOTHING = "Warning: the job began again from nothing"


@dataclass
class Span:
    """The steps that one fit took."""

    first: int
    last: int
    is_resumed: bool = False
    is_exact: bool = False
    """Whether it said where it stopped. Otherwise it may have gone beyond `last`."""


@dataclass
class Life:
    fits: list[Span] = field(default_factory=list)
    counters: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The first and the highest number that a script printed after `step` or `epoch`."""


def read_life(log: Path) -> Life:
    life, reader = Life(), LogReader()
    with log.open(errors="replace") as lines:
        for whole in lines:
            line = whole[:_LONGEST_LINE].rstrip()
            if begins := _FIT_BEGINS.match(line):
                step = int(begins["step"] or begins["finished"] or 0)
                life.fits.append(Span(step, step, is_resumed=begins.lastgroup is not None))
                reader = LogReader()
            elif resumes := _MODEL_RESUMES.match(line):
                life.fits = [Span(int(resumes[1]), int(resumes[1]), is_resumed=True)]
            elif reached := _STOPS.match(line) or _STEP.match(line):
                life.fits = life.fits or [Span(0, 0)]
                life.fits[-1].last = max(life.fits[-1].last, int(reached[1]))
                life.fits[-1].is_exact |= reached.re is _STOPS
            elif not line.startswith("trainshed: "):
                _note_counters(life, line, reader)
    return life


def _note_counters(life: Life, line: str, reader: LogReader) -> None:
    # A Trainer's bar has no word beside its step. Its loss shows that the bar is the training's.
    is_training = any(point.name == "loss" for point in reader.read(line))
    place = reader.progress.place if is_training and reader.progress else ""
    if place.startswith(", step ") and life.fits and not life.fits[-1].is_exact:
        life.fits[-1].last = max(life.fits[-1].last, int(place.split()[-1]))
    for unit, text in _COUNTER.findall(place or line):
        first, highest = life.counters.get(unit.lower(), (int(text), 0))
        life.counters[unit.lower()] = first, max(highest, int(text))


def account_of_repeats(before: Life, after: Life, had_checkpoints: bool) -> str:
    if before.fits and after.fits:
        pairs = list(zip(before.fits, after.fits, strict=False))
        repeated = sum(max(0, earlier.last - later.first) for earlier, later in pairs)
        steps = f"{repeated:,} step{' was' if repeated == 1 else 's were'} repeated"
        steps = steps if before.fits[-1].is_exact else f"at least {steps}"
        if any(later.is_resumed for _, later in pairs):
            return f"It resumed at step {pairs[-1][1].first:,}, and {steps}."
        return f"{_FROM_NOTHING}, and {steps}."
    advice = "auto_resume keeps the work of Trainer, Lightning and Keras scripts, and of a torch "
    advice += "loop that uses trainshed.resumable, if the job has checkpoints."
    if not had_checkpoints:
        return f"{_FROM_NOTHING}, since it had stored no checkpoint. {advice}"
    # An epoch is the surest sign, since steps are often counted within one.
    for unit in ("epoch", "step", "iter", "iteration"):
        (first, highest), later = before.counters.get(unit, (0, 0)), after.counters.get(unit)
        if later and highest > first:
            went = f"Its log had reached {unit} {highest:,}, and went on from {unit} {later[0]:,}."
            return went if later[0] > first else f"{_FROM_NOTHING}. {went} {advice}"
    return "The job's log does not show whether it resumed, or how many steps it repeated."
