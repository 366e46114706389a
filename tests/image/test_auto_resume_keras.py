"""Unmodified Keras scripts, stopped again and again, end as unbroken ones do."""

import pytest

from support.resuming import unchanged, with_cases

pytestmark = pytest.mark.container

MIRRORED = {"sagemaker_multi_worker_mirrored_strategy_enabled": True}


@pytest.mark.parametrize(
    ("keras", "count", "cases"),
    [(3, 1, "arrays:2 best:4 stream:4"), (2, 1, "best:4 stream:4"), (3, 2, "plain:3")],
)
def test_stops_change_nothing_and_repeat_no_step(network, keras, count, cases):
    trees = with_cases(network.trees(count, MIRRORED if count > 1 else {}), "keras")
    options = [f"--env=CASES={cases}"] + ["--env=TF_USE_LEGACY_KERAS=1"] * (keras == 2)
    assert network.run(*trees, options=options) == [0] * count
    assert [tree.results for tree in trees] == [unchanged(cases)] * count


def test_a_script_that_resumes_by_itself_is_stopped_and_otherwise_left_alone(network):
    (tree,) = with_cases(network.trees(1), "keras")
    assert network.run(tree, options=["--env=CASES=own_backup own_weights"]) == [0]
    # An epoch has two steps. The backup is of the first epoch, and is deleted at the end.
    assert tree.results == {
        "own_backup": [[143, 3], [0, 4], [0, 6]],
        "own_weights": [[143, 3], [0, 6], [0, 6]],
    }
