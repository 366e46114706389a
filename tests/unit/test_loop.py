"""The training loop, over a model whose weights are the list of the steps that it took."""

import contextlib
import dataclasses
import json
import math
import sys
import time
from unittest.mock import Mock

import pytest

from support.sync import whole_in
from support.teams import on_ranks
from trainshed.checkpoints.recipes import Recipe
from trainshed.contract.errors import JobError
from trainshed.dispatch.declaration import Model
from trainshed_models.shared import metrics
from trainshed_models.shared.agreement import Agreement
from trainshed_models.shared.metric_names import metric_regexes
from trainshed_models.shared.run import Run, Stopped
from trainshed_models.shared.training.checkpoints import Saves
from trainshed_models.shared.training.loop import Loop
from trainshed_models.shared.training.pacing import Schedule
from trainshed_models.shared.training.position import Goal, Position
from trainshed_models.shared.training.trainable import Evaluation, Outcome, Trainable, Votes

MODEL = Model("toy", "torch", "torch", (), (), metric_regexes("samples_per_second"), frozenset())
SCHEDULE = Schedule(last=7, log=3, evaluate=2, save=4, evaluates_at_end=True)
HIGHEST = Goal(greater_is_better=True, judged_by={"metric"})
SCORES = {2: 0.1, 4: 0.5, 6: 0.3, 7: 0.2}


@dataclasses.dataclass
class Toy(Trainable):
    run: Run
    ranks: Agreement
    schedule: Schedule = SCHEDULE
    goal: Goal | None = HIGHEST
    scores: dict = dataclasses.field(default_factory=SCORES.copy)
    on: dict = dataclasses.field(default_factory=dict)
    """What else happens at an event, such as ("step", 3)."""
    carries_votes: bool = False

    def __post_init__(self):
        self.position = Position()
        self.weights, self.best, self.events = [], None, []

    def note(self, *event):
        self.events.append(event)
        return self.on.get(event, lambda _: None)(self)

    def next_batches(self, step):
        self.note("data", step)
        return step

    def take_step(self, batches, step, votes):
        if instead := self.note("step", step):
            return instead
        self.weights.append(batches)
        tally = Votes(*self.ranks.any(*votes)) if self.carries_votes else None
        return Outcome({"loss": 1 / step}, samples=8, votes=tally, flops=10)

    def figures(self, means):
        return means

    def evaluate(self):
        self.note("evaluate", self.position.step)
        self.ranks.stop_if_asked()
        score = self.scores.get(self.position.step, 0)
        return Evaluation({"eval_score": score}, score)

    def keep_as_best(self):
        self.best = self.weights.copy()

    def save(self, folder):
        self.note("save", self.position.step)
        (folder / f"rank-{self.run.rank}").write_text(json.dumps([self.weights, self.best]))

    def load(self, saves):
        name = f"rank-{self.run.rank}"
        self.weights, self.best = json.loads((saves.fetch([name]) / name).read_text())

    def export(self, folder):
        self.exported = self.weights if self.position.best_score is None else self.best

    def require_equal_weights(self):
        self.ranks.require_same(self.weights, "weights")

    def steps_of(self, kind):
        return [step for its_kind, step in self.events if its_kind == kind]


def stop(toy):
    """Only the last rank hears of it."""
    toy.run.stop_requested = toy.run.rank == toy.run.world_size - 1


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains with a host for each rank, and returns rank 0's model."""
    # Only the main thread can set a signal's handler.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setitem(sys.modules, "tensorboardX", Mock())
    monkeypatch.setattr(metrics, "importing_framework", contextlib.nullcontext)

    def new_run(folder, rank, hosts, on_mismatch):
        folder.mkdir(parents=True, exist_ok=True)
        variables = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": hosts, "SM_NUM_CPUS": 1}
        variables |= {"SM_START_TIMEOUT": 1, "SM_INPUT_DATA_CONFIG": {}}
        variables |= {"SM_ON_CHECKPOINT_MISMATCH": on_mismatch}
        variables |= {"SM_CHECKPOINT_DIR": folder / "checkpoints"}
        for name in ("MODEL", "OUTPUT_DATA", "TENSORBOARD", "WORKSPACE"):
            variables[f"SM_{name}_DIR"] = folder
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return Run(MODEL, MODEL.parse_options([]))

    def train(name="job", hosts=1, choices=(), on_mismatch="refuse", **settings):
        runs = [new_run(tmp_path / name / str(n), n, hosts, on_mismatch) for n in range(hosts)]

        def rank_main(rank, gather):
            run, ranks = runs[rank], Agreement(runs[rank])
            ranks.gather = gather
            toy = Toy(run, ranks, **settings)
            loop = Loop(run, ranks, toy, Saves(run, ranks, Recipe({}, dict(choices))))
            try:
                loop.train()
            except Stopped:
                toy.events.append(("stopped", loop.step))
            return toy

        first, *others = on_ranks(hosts, rank_main)
        assert all(other.events == first.events for other in others)
        return first

    return train


def history(toy, *names):
    lines = (toy.run.output_folder / "metrics.jsonl").read_text().splitlines()
    names = ("step", *(names or ("loss", "eval_score")))
    return [{name: row[name] for name in names if name in row} for row in map(json.loads, lines)]


def test_an_unbroken_run_logs_evaluates_and_saves_on_schedule_and_exports_its_best(train):
    toy = train()
    assert (toy.steps_of("evaluate"), toy.steps_of("save")) == ([2, 4, 6, 7], [4, 7])
    assert toy.exported == [1, 2, 3, 4]
    assert history(toy) == [
        {"step": 2, "eval_score": 0.1},
        {"step": 3, "loss": pytest.approx((1 + 1 / 2 + 1 / 3) / 3)},
        {"step": 4, "eval_score": 0.5},
        {"step": 6, "loss": pytest.approx((1 / 4 + 1 / 5 + 1 / 6) / 3), "eval_score": 0.3},
        {"step": 7, "loss": 1 / 7, "eval_score": 0.2},
    ]
    last = history(toy, "percent_done", "samples_per_second", "tokens_per_second")[-1]
    assert (last["percent_done"], len(last)) == (100, 3)
    assert last["samples_per_second"] > 0


STOPS = [*(("data", step) for step in range(1, 8)), *(("evaluate", step) for step in SCORES)]


@pytest.mark.parametrize(("hosts", "carries_votes"), [(1, False), (3, False), (2, True)])
@pytest.mark.parametrize("event", STOPS, ids=str)
def test_a_run_that_one_rank_stops_anywhere_resumes_as_if_unbroken(
    train, event, hosts, carries_votes
):
    step, whole = event[1], train("whole")
    first = train(hosts=hosts, carries_votes=carries_votes, on={event: stop})
    assert first.events[-1] == ("stopped", step)
    assert first.exported
    second = train(hosts=hosts, carries_votes=carries_votes)
    assert second.steps_of("step") == list(range(step + 1, 8))
    assert (second.weights, second.exported) == (whole.weights, whole.exported)
    assert (second.position, history(second)) == (whole.position, history(whole))


def test_a_higher_limit_goes_on_as_if_it_had_been_set_from_the_start(train):
    train(schedule=dataclasses.replace(SCHEDULE, last=5), scores={**SCORES, 5: 0.9})
    longer, whole = train(), train("whole")
    assert (longer.exported, history(longer)) == (whole.exported, history(whole))


def test_a_finished_run_takes_no_step_and_saves_nothing(train):
    first, again = train(), train()
    assert (again.events, again.exported) == ([("evaluate", 7)], first.exported)


@pytest.mark.parametrize(
    ("goal", "scores", "best", "last"),
    [
        (Goal(True), [1, 3, 3, 2], 2, 4),
        (Goal(True, later_wins_ties=True), [1, 3, 3, 2], 3, 4),
        (Goal(False), [2, 1, 3, 4], 2, 4),
        (Goal(True, patience=1), [1, 3, 2, 9], 2, 3),
        (Goal(True, patience=2), [1, 0, 2, 1], 3, 4),
        (Goal(True, patience=1, later_wins_ties=True), [1, 1, 2, 3], 2, 2),
        (Goal(True, patience=1, threshold=0.5), [1, 1.25, 2, 3], 2, 2),
        (Goal(False), [math.nan, 2, math.nan, 3], 2, 4),
        (None, [4, 3, 2, 1], 4, 4),
    ],
)
def test_the_goal_chooses_the_best_step_and_ends_the_training(train, goal, scores, best, last):
    settings = {"schedule": Schedule(4, evaluate=1), "scores": dict(enumerate(scores, 1))}
    for _ in ("trained", "resumed"):
        toy = train(goal=goal, **settings)
        assert (toy.exported[-1], toy.position.step) == (best, last)


@pytest.mark.parametrize(("changed", "best"), [("rate", 4), ("metric", 6)])
def test_a_changed_job_forgets_the_best_score_only_if_it_judges_otherwise(train, changed, best):
    choices = {"rate": 1, "metric": 1}
    train(choices=choices, on={("data", 5): stop})
    assert train(choices=choices | {changed: 2}, on_mismatch="resume").exported[-1] == best


@pytest.mark.parametrize(
    ("settings", "on", "saved"),
    [
        ({}, {}, [3]),
        ({"save": 3}, {}, [3]),
        ({"save_minutes": 1e-12}, {}, [1, 2, 3]),
        ({"saves_at_end": False}, {}, []),
        ({"saves_at_end": False}, {("data", 2): stop}, [2]),
        ({"saves_on_stop": False}, {("data", 2): stop}, []),
    ],
)
def test_when_it_saves(train, settings, on, saved):
    toy = train(schedule=Schedule(3, **settings), on=on)
    assert toy.steps_of("save") == whole_in(toy.run.checkpoint_folder) == saved


def test_one_ranks_timer_makes_all_save(train):
    def hurry(toy):
        if toy.run.rank == 1:
            toy.schedule = Schedule(3, save_minutes=1e-12)

    toy = train(hosts=2, schedule=Schedule(3), on={("data", 2): hurry})
    assert toy.steps_of("save") == [2, 3]


def test_a_failed_save_is_a_warning_and_the_model_is_still_written(train, capsys):
    def fill_the_disk(_toy):
        raise OSError(28, "No space left on device")

    toy = train(on={("save", 4): fill_the_disk})
    assert (whole_in(toy.run.checkpoint_folder), toy.exported) == ([7], [1, 2, 3, 4])
    assert "Warning: The checkpoint of step 4 could not be written" in capsys.readouterr().out


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("name", "words"), [("loss", "training loss"), ("grad_norm", "norm")])
def test_a_step_that_is_not_finite_fails_and_is_never_saved(train, tmp_path, name, words, value):
    with pytest.raises(JobError, match=f"{words} is {value} at step 5"):
        train(on={("step", 5): lambda _: Outcome({name: value})})
    assert whole_in(tmp_path / "job/0/checkpoints") == [4]


def test_a_step_that_does_not_count_is_taken_again(train):
    def overflow_once(toy):
        return Outcome({}, is_counted=False) if toy.steps_of("step").count(2) == 1 else None

    toy = train(schedule=Schedule(3, log=3), on={("step", 2): overflow_once})
    assert toy.steps_of("step") == [1, 2, 2, 3]
    assert history(toy) == [{"step": 3, "loss": pytest.approx((1 + 1 / 2 + 1 / 3) / 3)}]


def test_the_time_goes_to_what_took_it(train, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def lasting(seconds):
        return lambda _: now.append(now.pop() + seconds)

    lengths = {("data", 1): 1, ("step", 2): 2, ("step", 3): 4, ("evaluate", 2): 8, ("save", 4): 16}
    toy = train(on={event: lasting(seconds) for event, seconds in lengths.items()})
    times = json.loads((toy.run.output_folder / "rank-0.times").read_text())
    assert times.pop("began") == pytest.approx(time.time(), abs=600)
    spent = {name: value for name, value in times.items() if value}
    assert spent == {"data": 1, "computing": 6, "evaluating": 8, "saving": 16, "flops": 70}
    assert history(toy, "samples_per_second")[1] == {"step": 3, "samples_per_second": 24 / 7}


def test_fairseqs_position_of_format_1_keeps_its_patience():
    position = Position()
    position.load(b'{"validated_step": 6, "validations_without_gain": 2, "step_is_open": false}')
    assert position == Position(evaluated_step=6, evaluations_without_gain=2)
