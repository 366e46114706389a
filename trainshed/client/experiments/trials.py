"""Begins a sweep, and runs its trials: here one after another, or on SageMaker a few at a time."""

import contextlib
import functools
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...contract.errors import JobError
from ...contract.secrets import MASK
from ..cloud.aws import Aws, OverQuota
from ..cloud.cost import dollars, estimate
from ..cloud.job import SageMakerJob
from ..cloud.rules import check_options, plan_ahead
from ..cloud.submit import submit_job
from ..handle import JobHandle
from ..jobfile.document import Place
from ..jobfile.job_file import JobFile, read_job_file
from ..jobfile.overrides import Override, from_text, from_value
from ..jobfile.saved import content_of, restored, saved, secrets_of
from ..local.engine import Engine, choose_engine
from ..local.folder import new_folder
from ..local.runner import check_inputs, run_job
from ..scores import Goal
from ..source.code import gathered_code
from ..source.files import os_errors
from ..terminal import say
from .downloading import keep_out_of_sources
from .search import Values
from .sweep import FORMAT, SOURCE, Sweep, check_goal, write_facts

_NAME_LENGTH = 26
"""With the sweep's tag and the trial's number, it leaves room for the ending of a job's name."""
_MOST_FAILURES = 3
"""So many, with no trial completed, point at the job rather than at its values."""


@dataclass(frozen=True)
class Choices:
    metric: str | None = None
    goal: Goal | None = None
    on_sagemaker: bool = False
    parallel: int = 2
    engine: str = "auto"
    download: bool = False


def check_trials(file: JobFile, trials: list[Values], choices: Choices) -> Engine | None:
    """Refuses a sweep with any faulty trial. Returns the engine, if they are to run here."""
    check_goal(choices.metric, choices.goal)
    if choices.parallel < 1:
        raise JobError("At least one job must be able to run at a time.")
    engine = None if choices.on_sagemaker else choose_engine(choices.engine)
    for values in trials:
        trial = _varied(file, values)
        for key in (key for key, text in values.items() if trial.secrets.text(text) != text):
            raise JobError(f"--vary {key}: its values look like secrets, which no table may show.")
        if engine:
            engine.rehearse(trial).check()
            check_inputs(trial, choices.download, output=None)
        else:
            check_options(trial)
            plan_ahead(trial)
    if not engine:
        aws = Aws(file.sagemaker.region)
        costs = [estimate(_varied(file, values), aws).most for values in trials]
        most = None if None in costs else sum(filter(None, costs))
        say(f"The most that {len(trials):,} trials can cost: {dollars(most)}")
    return engine


def begin(file: JobFile, trials: list[Values], choices: Choices) -> Sweep:
    """All trials get the code as it is now, whatever becomes of it while they run."""
    region = Aws(file.sagemaker.region).require_region() if choices.on_sagemaker else None
    engine = check_trials(file, trials, choices)
    stored = saved(file)
    with gathered_code(file) as (_, code), os_errors("The sweep's folder cannot be set up"):
        folder = new_folder(f"{file.name}-sweep").resolve()
        keep_out_of_sources(folder)
        for name, path in code.items():
            if path.name != ".gitignore":  # It has had its say.
                (folder / SOURCE / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, folder / SOURCE / name)
        stored["job"] |= {"source": str(folder / SOURCE)} if code else {}
    facts = {
        "format": FORMAT,
        "tag": secrets.token_hex(3),
        "started": time.time(),
        "metric": choices.metric,
        "goal": choices.goal,
        "region": region,
        "parallel": choices.parallel,
        "engine": engine.name if engine else None,
        "download": choices.download,
        "trials": trials,
        "jobs": {},
        "stopped": [],
    }
    write_facts(folder, facts | stored)
    return Sweep(folder)


def carry_on(sweep: Sweep, overrides: Sequence[Override]) -> bool:
    """Runs the trials that have not ended, and says whether it got through them."""
    for override in overrides:
        section, key = override.keys[0], ".".join(override.keys[1:] or override.keys)
        stored = sweep.facts["job"].get(section if override.keys[1:] else "hyperparameters")
        if not (isinstance(stored, dict) and MASK in str(stored.get(key))):
            problem = "All trials of a sweep are of one job, so only a secret can be given again."
            raise JobError(f"{override.place}: {problem}")
    with sweep.claimed(), contextlib.redirect_stdout(sys.stderr):
        request = sweep.stop_request
        stopped = request.read_text().split() if request.exists() else []
        request.unlink(missing_ok=True)
        sweep.note(stopped=[*sweep.facts["stopped"], *stopped])
        is_through = False
        # A sweep that has ended is ranked without its secrets or its data.
        job = functools.cache(lambda: restored(sweep.facts, overrides, sweep.path))
        try:
            if sweep.aws:
                is_through = _Submitting(sweep, job, sweep.aws).to_the_end()
            else:
                is_through = _run_here(sweep, job)
        except KeyboardInterrupt:
            if sweep.aws:
                say("Detached. The running trials go on, and so does their bill.")
                say(f"To stop them: {sweep.command('stop')}")
        finally:
            if not is_through:
                say(f"To go on with the sweep: {sweep.command('resume')}")
    return is_through


def _varied(file: JobFile, values: Values, *more: Override) -> JobFile:
    changes = []
    for key, text in values.items():
        change = from_text(f"{key}={text}")
        changes.append(change._replace(place=Place(f"--vary {key}")))
    return read_job_file(content_of(file), [*secrets_of(file), *changes, *more])


def _announce(sweep: Sweep, number: int) -> None:
    values = " ".join(f"{key}={text}" for key, text in sweep.values[number].items())
    say(f"Trial {number} of {len(sweep.values)}: {values}")


def _run_here(sweep: Sweep, job: Callable[[], JobFile]) -> bool:
    started = sweep.jobs()
    for number, values in sweep.values.items():
        if number in started and not _was_cut_short(started[number]):
            continue
        if sweep.stop_request.exists():
            return False
        _announce(sweep, number)
        engine, folder = choose_engine(sweep.facts["engine"]), sweep.folder_of(number)
        ended = run_job(engine, _varied(job(), values), folder, None, sweep.facts["download"])
        if ended.facts()["interrupted"]:
            return False
    return True


def _was_cut_short(run: JobHandle) -> bool:
    details = run.details()
    exit_code = details.status.exit_code
    return exit_code is None or (exit_code != 0 and details.description.get("interrupted", False))


class _Submitting:
    def __init__(self, sweep: Sweep, job: Callable[[], JobFile], aws: Aws) -> None:
        self._sweep, self._job, self._aws = sweep, job, aws
        self._running = sweep.jobs()
        stopped = sweep.facts["stopped"]
        self._stopped = {n: job for n, job in self._running.items() if job.name in stopped}
        """Those that were stopped with the sweep, and so go on with it."""
        self._due = [n for n in sweep.values if n not in self._running or n in self._stopped]
        self._most_at_once: int = sweep.facts["parallel"]
        self._own: set[int] = set()
        """The trials that this command has started."""
        self._failures = self._successes = 0

    def to_the_end(self) -> bool:
        while not self._sweep.stop_request.exists():
            self._note_endings()
            is_hopeless = self._failures >= _MOST_FAILURES and not self._successes
            ready = [] if is_hopeless else [n for n in self._due if n not in self._running]
            if ready and len(self._running) < self._most_at_once:
                self._submit(ready[0])
            elif self._running:
                time.sleep(SageMakerJob.poll_seconds)
            else:
                if self._due:
                    say(f"{self._failures} trials have failed and none has completed.")
                return not self._due
        self._sweep.stop()  # One may have been submitted just as the others were stopped.
        return False

    def _note_endings(self) -> None:
        for number, job in list(self._running.items()):
            status = job.status()
            if status.exit_code is None:
                continue
            del self._running[number]
            self._successes += status.state == "Completed"
            self._failures += status.state == "Failed" and number in self._own
            if number in self._stopped and status.state == "Completed" and number in self._due:
                self._due.remove(number)
            say(": ".join([f"Trial {number}", status.state, *status.reason.splitlines()[:1]]))

    def _submit(self, number: int) -> None:
        sweep = self._sweep
        _announce(sweep, number)
        try:
            job = submit_job(self._trial(number), self._aws)
        except OverQuota as error:
            if not self._running:
                raise
            self._most_at_once = len(self._running)
            say(f"{error} The sweep goes on with {self._most_at_once} at a time.")
            return
        sweep.note(jobs=sweep.facts["jobs"] | {str(number): job.name})
        self._due.remove(number)
        self._own.add(number)
        self._running[number] = job

    def _trial(self, number: int) -> JobFile:
        """A place that the job file names in S3 is divided, or trials would resume each other."""
        file, own = self._job(), f"{self._sweep.facts['tag']}-t{number}"
        changes = {"name": f"{file.name[:_NAME_LENGTH].rstrip('-')}-{own}"}
        for key in ("checkpoints", "tensorboard"):
            if isinstance(shared := getattr(file.sagemaker, key), str):
                changes[f"sagemaker.{key}"] = f"{shared.rstrip('/')}/{own}/"
        if earlier := self._stopped.get(number):
            stored = earlier.details().description.get("CheckpointConfig", {})
            changes |= {"sagemaker.checkpoints": stored["S3Uri"]} if stored else {}
        overrides = [from_value(key, value, "the sweep") for key, value in changes.items()]
        return _varied(file, self._sweep.values[number], *overrides)
