"""The values that a sweep tries, and the metric that ranks them."""

import pytest

from trainshed import JobError
from trainshed.client.experiments.search import choose_trials, read_axes
from trainshed.client.scores import goal_of, main_metric


def values(text, count=None, seed=0):
    return [trial["k"] for trial in choose_trials(read_axes([f"k={text}"]), count, seed)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-4, 3e-4,1.10,no,1e-4", ["1e-4", "3e-4", "1.10", "no"]),
        ("[1e-4, 3e-4]", ["1e-4", "3e-4"]),
        ("[64,64],[128]", ["[64,64]", "[128]"]),
        ('{"a": 1, "b": 2},none', ['{"a": 1, "b": 2}', "none"]),
        ("'q,v',all", ["q,v", "all"]),
        ("../a,s3://b/c=d", ["../a", "s3://b/c=d"]),
    ],
)
def test_a_list_keeps_each_value_as_typed(text, expected):
    assert values(text) == expected


def test_a_grid_has_every_combination_and_a_sample_of_it_no_repeat():
    axes = read_axes(["a=1,2,3", "b=x,y"])
    assert [each["a"] + each["b"] for each in choose_trials(axes, None, 0)] == [
        *("1x", "1y", "2x", "2y", "3x", "3y")
    ]
    assert len({tuple(each.values()) for each in choose_trials(axes, 5, 0)}) == 5
    assert choose_trials(axes, 99, 0) == choose_trials(axes, None, 0)


def test_ranges_are_drawn_within_their_ends_and_again_alike():
    rates = [float(text) for text in values("log:1e-6..1e-2", 400)]
    assert min(rates) >= 1e-6 and max(rates) <= 1e-2
    assert 160 < sum(rate < 1e-4 for rate in rates) < 240
    assert sorted(values("1..3", 10)) == ["1", "2", "3"]
    assert len({float(text) for text in values("0.9990..0.9999", 20)}) == 20
    assert values("0..0.5", 3) == values("0..0.5", 3) != values("0..0.5", 3, seed=1)


@pytest.mark.parametrize(
    ("assignments", "problem"),
    [
        ([], "Say what to vary"),
        (["lr"], "expected KEY=VALUES"),
        (["k=1,,2"], "a value is empty"),
        (["k=1", "k=2"], "given twice"),
        (["k=0..1"], "--trials 10"),
        (["k=2..1"], "from a lower number"),
        (["k=log:0..1"], "begin above 0"),
        (["k=1...2"], "expected a range"),
        (["k=[1,2"], "do not match"),
        ([f"k{n}=0,1,2,3,4,5,6,7,8,9" for n in range(12)], "would have 1,000,000,000,000"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(assignments, problem):
    with pytest.raises(JobError, match=problem):
        choose_trials(read_axes(assignments), None, 0)


@pytest.mark.parametrize(
    ("names", "main", "goal"),
    [
        (["loss", "eval_loss", "eval_accuracy", "epoch"], "eval_accuracy", "max"),
        (["train_acc", "loss", "val_loss"], "val_loss", "min"),
        (["loss", "eval_wer"], "eval_wer", "min"),
        (["learning_rate", "train_loss"], "train_loss", "min"),
        (["epoch", "tokens_per_second"], None, None),
    ],
)
def test_the_main_metric_is_a_held_out_score_or_else_a_loss(names, main, goal):
    assert (main_metric(names), goal_of(main or "epoch")) == (main, goal)
