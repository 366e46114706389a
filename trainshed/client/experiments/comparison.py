"""`trainshed compare`: what differed between runs or jobs, and their curves on one page."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeVar

import jinja2
from markupsafe import Markup

from ... import __version__
from ...contract.errors import JobError
from ..handle import Details, JobHandle
from ..report.charts import MAX_CHARTS, PALETTE, draw
from ..report.evidence import Evidence, Series, gather
from ..report.finals import last_values
from ..scores import goal_of, prominence
from ..source.files import os_errors
from ..terminal import plain, say
from .finding import started_here
from .sweep import Sweep, sweep_of

MAX_COMPARED = len(PALETTE)
_LONGEST_CAPTION = 40
_NOT_PLOTTED = ("percent_done", "seconds_left", "epoch", "step")
T = TypeVar("T")

Curves = dict[tuple[str, str], Series]
"""By the metric's name and its axis."""


class _Figure(NamedTuple):
    title: str
    axis: str
    svg: Markup


@dataclass(frozen=True)
class Comparison:
    """Each list has an entry for each run, which is None where that run has no such thing."""

    names: list[str]
    states: list[str]
    differences: dict[str, list[str | None]]
    shared: dict[str, str]
    metrics: dict[str, list[float | None]]
    """The last values, with those that a model is judged by first."""
    notes: list[str]
    _curves: list[Curves] = field(repr=False)

    @property
    def labels(self) -> list[str]:
        """The names, without the folder that all are in."""
        folders = {name.rpartition("/")[0] for name in self.names}
        return [name.rpartition("/")[2] for name in self.names] if len(folders) == 1 else self.names

    @property
    def captions(self) -> list[str]:
        """For a legend: what sets each apart, if that is short, and else its label."""
        texts = [
            " ".join(f"{key}={values[number]}" for key, values in self.differences.items())
            for number in range(len(self.names))
        ]
        are_fit = len(set(texts)) == len(texts) and max(map(len, texts)) <= _LONGEST_CAPTION
        return texts if are_fit else self.labels

    def best(self, metric: str) -> float | None:
        """None if the name does not say which way is better."""
        values = [value for value in self.metrics[metric] if value is not None]
        goal = goal_of(metric)
        return (min if goal == "min" else max)(values) if goal and len(set(values)) > 1 else None

    def report(self, path: str | PathLike[str]) -> Path:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("trainshed.client", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=lambda v: plain(v) if type(v) is str else v,
        )
        page = templates.get_template("experiments/comparison.html").render(
            version=__version__,
            comparison=self,
            colours=PALETTE,
            figures=list(itertools.islice(self._figures(), MAX_CHARTS)),
        )
        with os_errors("The page cannot be written"):
            Path(path).write_text(page, "utf-8", "replace")
        return Path(path)

    def _figures(self) -> Iterator[_Figure]:
        keys = {key for own in self._curves for key in own}
        for name, axis in sorted(keys, key=lambda key: (prominence(key[0]), key)):
            # An empty curve keeps each run in its own colour.
            curves = [own.get((name, axis), {}) for own in self._curves]
            if any(len(series) > 1 for series in curves):
                yield _Figure(name, axis, draw(curves))


def to_compare(named: Sequence[JobHandle | Sweep], region: str | None) -> list[JobHandle]:
    """A sweep stands for its best trials, and nothing for the latest sweep, or the latest two."""
    if not named:
        latest = list(itertools.islice(started_here(region), 2))
        sweep = sweep_of(latest[0]) if latest else None
        return _best_trials(sweep) if sweep else latest[::-1]
    jobs = []
    for each in named:
        jobs += _best_trials(each) if isinstance(each, Sweep) else [each]
    return jobs


def _best_trials(sweep: Sweep) -> list[JobHandle]:
    jobs = [trial.job for trial in sweep.ranking().trials if trial.job]
    count = f"best {MAX_COMPARED} of the {len(jobs)}" if len(jobs) > MAX_COMPARED else len(jobs)
    say(f"Comparing the {count} trials of {sweep.reference}")
    return jobs[:MAX_COMPARED]


def compare(jobs: Sequence[JobHandle]) -> Comparison:
    if not 2 <= len(jobs) <= MAX_COMPARED:
        raise JobError(f"It takes 2 to {MAX_COMPARED} runs or jobs to compare, not {len(jobs)}.")
    details = [job.details() for job in jobs]
    evidence = [gather(job) for job in jobs]
    inputs = _side_by_side([_inputs(each) for each in details])
    # What one run's version did not record is not known to differ.
    for key in [key for key in inputs if _is_unrecorded(key, details)]:
        del inputs[key]
    finals = [dict(each.status.metrics) | last_values(each) for each in evidence]
    metrics = _side_by_side(finals)
    names = [job.reference for job in jobs]
    named = zip(names, evidence, strict=True)
    return Comparison(
        names=names,
        states=[each.status.state for each in details],
        differences={key: values for key, values in inputs.items() if len(set(values)) > 1},
        shared={key: values[0] or "" for key, values in inputs.items() if len(set(values)) == 1},
        metrics={name: metrics[name] for name in sorted(metrics, key=prominence)},
        notes=[f"{name}: {note}" for name, each in named for note in each.notes],
        _curves=[_curves(each) for each in evidence],
    )


def _side_by_side(tables: Sequence[Mapping[str, T]]) -> dict[str, list[T | None]]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: [table.get(key) for table in tables] for key in keys}


def _inputs(details: Details) -> dict[str, str]:
    """All that was given to the job. Its secrets are masked, so they never differ."""
    description = details.description
    job = description.get("job", {})
    inputs = dict(details.hyperparameters)
    if "sagemaker_program" in inputs:
        inputs["script"] = inputs.pop("sagemaker_program")
    inputs["hosts"] = str(details.status.hosts)
    inputs["hardware"] = details.hardware.get("Instances", "")
    if image := details.hardware.get("Image") or description.get("image"):
        inputs["image"] = image
    if code := description.get("code_digest"):
        inputs["code digest"] = code
    for name, value in (job.get("environment") or description.get("Environment") or {}).items():
        inputs[f"environment.{name}"] = value
    for name, channel in job.get("channels", {}).items():
        inputs[f"channels.{name}"] = channel.get("local") or channel.get("s3", "")
    for channel in description.get("InputDataConfig") or []:
        source = next(iter(channel["DataSource"].values()))
        place = source.get("S3Uri") or source.get("DirectoryPath", "")
        inputs[f"channels.{channel['ChannelName']}"] = place
    return inputs


def _is_unrecorded(key: str, details: Sequence[Details]) -> bool:
    runs = [each.description for each in details if "TrainingJobName" not in each.description]
    has_first_release = any("job" not in facts for facts in runs)
    if key == "code digest":
        return has_first_release or len(runs) < len(details)
    return has_first_release and key.startswith(("image", "environment.", "channels.", "hardware"))


def _curves(evidence: Evidence) -> Curves:
    """Each name once, as in a run's own report."""
    found = evidence.from_frameworks.by_axis.items()
    curves: Curves = {}
    taken = set(_NOT_PLOTTED)
    for axis, metrics in (("step", evidence.by_step), ("log line", evidence.by_line), *found):
        curves |= {(name, axis): series for name, series in metrics.items() if name not in taken}
        taken.update(metrics)
    return curves
