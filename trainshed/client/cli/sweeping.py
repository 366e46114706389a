"""The commands about several runs or jobs: `sweep` and `compare`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ...contract.errors import JobError
from ...contract.verdict import FAILED, STOPPED
from ..experiments import comparison
from ..experiments.downloading import keep_out_of_sources
from ..experiments.finding import find_sweep
from ..experiments.search import choose_trials, read_axes
from ..experiments.sweep import Ranking, Sweep, check_goal, find_any
from ..experiments.trials import Choices, begin, carry_on, check_trials
from ..jobfile.overrides import Override, from_text
from ..jobfile.saved import secrets_of
from ..local.folder import RUNS
from ..scores import Goal, is_quality
from ..terminal import say
from .common import hosts_option, json_option, print_json, read_job, region_option, set_option
from .rehearse import channel_option
from .tables import number, print_table, shortened

_MOST_METRICS = 12
_FOR_A_SWEEP_THAT_GOES_ON = {"job", "changes", "metric", "goal", "parallel", "as_json"}


@click.command()
@click.argument("job")
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=VALUES",
    help="A key as for --set, with a list (1e-4,3e-4) or a range (0..0.5, log:1e-5..1e-3).",
)
@click.option("--trials", type=click.IntRange(1), help="So many at random. [default: the grid]")
@click.option("--seed", type=int, default=0, help="For the random choice.")
@click.option("--metric", help="What to rank by. [default: the main one that the trials report]")
@click.option(
    "--goal",
    type=click.Choice(["min", "max"]),
    help="Whether low or high is better, if the metric's name does not say.",
)
@click.option("--submit", is_flag=True, help="Run the trials on SageMaker.")
@click.option("--parallel", type=click.IntRange(1), help="The most jobs at once. [default: 2]")
@click.option("--dry-run", is_flag=True, help="Check and print the trials. Start nothing.")
@hosts_option
@set_option
@channel_option
@click.option(
    "--engine",
    type=click.Choice(["auto", "docker", "processes"]),
    default="auto",
    help="Run local hosts as containers or as processes. [default: docker, if it answers]",
)
@click.option("--download", is_flag=True, help="Fetch from S3 the code and data that are not here.")
@region_option
@json_option
def sweep(
    job: str,
    vary: Sequence[str],
    trials: int | None,
    seed: int,
    metric: str | None,
    goal: Goal | None,
    submit: bool,
    parallel: int | None,
    dry_run: bool,
    hosts: int | None,
    changes: Sequence[str],
    channels: Sequence[str],
    engine: str,
    download: bool,
    region: str | None,
    as_json: bool,
) -> None:
    """Run the job file JOB with several values, and print a ranked table.

    In place of a job file, an earlier sweep goes on where it was interrupted, or is ranked again.
    """
    if path := find_sweep(job):
        _refuse_other_options()
        check_goal(metric, goal)
        earlier = Sweep(path)
        earlier.note(**({"metric": metric, "goal": goal} if metric else {}))
        earlier.note(parallel=parallel or earlier.facts["parallel"])
        go_on_with(earlier, [*map(from_text, changes)], as_json)
    if parallel and not submit:
        raise JobError("--parallel needs --submit. On this machine, one trial runs at a time.")
    file = read_job(Path(job), changes, {"hosts": hosts, "sagemaker.region": region}, channels)
    chosen = choose_trials(read_axes(vary), trials, seed)
    choices = Choices(metric, goal, submit, parallel or Choices.parallel, engine, download)
    if not dry_run:
        go_on_with(begin(file, chosen, choices), secrets_of(file), as_json)
    check_trials(file, chosen, choices)
    if as_json:
        print_json(chosen)
    else:
        rows = ([str(n), *values.values()] for n, values in enumerate(chosen, 1))
        print_table(["TRIAL", *map(_short_key, chosen[0])], rows)


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The page. [default: trainshed-runs/compare.html]",
)
@region_option
@json_option
def compare(names: Sequence[str], output: Path | None, region: str | None, as_json: bool) -> None:
    """Print what differed between NAMES, and draw their curves on one page.

    NAMES are jobs, runs or a sweep. By default it is the latest sweep, or else the latest two.
    """
    named = [find_any(name, region) for name in names]
    compared = comparison.compare(comparison.to_compare(named, region))
    if not output:
        keep_out_of_sources(RUNS)
    page = compared.report(output or RUNS / "compare.html")
    if as_json:
        keys = ("names", "states", "differences", "shared", "metrics", "notes")
        print_json({key: getattr(compared, key) for key in keys} | {"page": page})
        return
    rows = [["state", *compared.states]]
    for key, texts in compared.differences.items():
        rows.append([key, *("not set" if text is None else shortened(text) for text in texts)])
    for name in [*filter(is_quality, compared.metrics)][:_MOST_METRICS] or [*compared.metrics][:3]:
        rows.append([name, *map(number, compared.metrics[name])])
    print_table(["", *compared.labels], rows)
    for note in compared.notes:
        say(note)
    click.echo(f"\nThe curves: {page}")


def go_on_with(sweep: Sweep, overrides: Sequence[Override], as_json: bool) -> NoReturn:
    """Exits with 0 once all trials have ended, if one of them has completed."""
    is_through = carry_on(sweep, overrides)
    ranking = sweep.ranking()
    show_ranking(sweep, ranking, as_json)
    has_completed = any(trial.state == "Completed" for trial in ranking.trials)
    sys.exit(STOPPED if not is_through else 0 if has_completed else FAILED)


def show_ranking(sweep: Sweep, ranking: Ranking, as_json: bool) -> None:
    trials: list[dict[str, Any]] = [
        {
            "rank": rank if ranking.is_ranked(trial) else None,
            "trial": trial.number,
            "values": trial.values,
            "value": trial.metrics.get(ranking.metric or ""),
            "state": trial.state,
            "name": trial.job.reference if trial.job else None,
            "reason": trial.reason,
            "metrics": trial.metrics,
        }
        for rank, trial in enumerate(ranking.trials, 1)
    ]
    if as_json:
        about = {"name": sweep.reference, "metric": ranking.metric, "goal": ranking.goal}
        print_json(about | {"trials": trials})
    else:
        keys = map(_short_key, sweep.values[1])
        headings = ["RANK", "TRIAL", *keys, ranking.metric or "", "STATE", "NAME", "REASON"]
        print_table(headings, map(_cells, trials))
    reported = sorted({name for trial in ranking.trials for name in trial.metrics})
    if ranking.best:
        say(f"For the best model: {sweep.command('download')}")
        say(f"For the curves: {sweep.command('compare')}")
    elif any(trial.state == "Completed" for trial in ranking.trials):
        problem = f"No completed trial reports {ranking.metric or 'a loss or a score'}."
        remedy = f"To rank by one of {', '.join(reported)}: {sweep.command('sweep')} --metric NAME"
        say(f"{problem} {remedy if reported else 'Print lines like `metrics: step=9 loss=0.5`.'}")


def _cells(trial: dict[str, Any]) -> list[str]:
    return [
        *(str(trial["rank"] or "-"), str(trial["trial"]), *trial["values"].values()),
        *(number(trial["value"]), trial["state"], trial["name"] or "", shortened(trial["reason"])),
    ]


def _short_key(key: str) -> str:
    return key.removeprefix("hyperparameters.")


def _refuse_other_options() -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        is_given = source is click.core.ParameterSource.COMMANDLINE
        if is_given and option.name not in _FOR_A_SWEEP_THAT_GOES_ON:
            raise JobError(f"{option.opts[0]} is for a new sweep, which takes a job file.")
