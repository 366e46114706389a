import re
import shutil

import pytest

from support.sync import on_new_hosts
from support.translation import (
    COMPARABLE,
    TINY,
    assert_identical_runs,
    checkpoints,
    curve,
    last_weights,
)
from support.trees import Tree
from support.weights import largest_difference

# The rate is too high on purpose, so that the plateau schedule and the best weights have a history.
RESTLESS = {key: value for key, value in TINY.items() if key != "warmup-updates"} | {
    "lr": 0.1,
    "lr-scheduler": "reduce_lr_on_plateau",
    "lr-patience": 2,
    "lr-threshold": 0.9,
    "lr-shrink": 0.5,
}


def resumed_step(hosts):
    return int(re.search(r"Resuming from .*-step-(\d+)", hosts.last[0].log)[1])


def test_a_stop_on_a_follower_saves_and_the_next_run_ends_as_an_unbroken_one(hosts, corpus):
    # Most of the time goes into validation, so that is where the stop tends to come.
    validation = {"validate-interval-updates": 1, "batch-size-valid": 4}
    hyperparameters, channels = TINY | validation | {"max-update": 60}, {"training": corpus}
    unbroken = Tree(hosts.folder / "unbroken")
    unbroken.write(hyperparameters | {"distributed-world-size": 2}, channels=channels)
    assert hosts.run(unbroken) == [0]

    trees = hosts.trees(2, hyperparameters, channels=channels)
    with on_new_hosts(trees):
        leader, follower = (hosts.start(tree) for tree in trees)
        leader.wait_for("metrics: step=15 ")
        follower.process.terminate()
        assert [leader.wait(), follower.wait()] == [143, 143]
    step = int(re.search(r"Stopping at step (\d+)", leader.log)[1])
    assert 15 <= step < 60
    assert checkpoints(trees[0])[-1].name.endswith(f"step-{step}")
    assert (trees[0].model / "checkpoint_best.pt").exists()
    assert not trees[0].success.exists()

    with on_new_hosts(trees):
        assert hosts.run(*trees) == [0, 0]
    assert resumed_step(hosts) == step
    assert_identical_runs(trees[0], unbroken)


@pytest.mark.parametrize("extra", [{}, {"skip-remainder-batch": True, "update-freq": 2}])
def test_a_higher_limit_goes_on_with_the_same_epochs_and_rates(hosts, tree, corpus, extra):
    def run(tree, limit):
        job = RESTLESS | extra | {"max-update": limit}
        assert hosts.run(tree.write(job, channels={"training": corpus})) == [0]

    unbroken = Tree(hosts.folder / "unbroken")
    run(unbroken, 160)
    assert len(set(curve(unbroken, "lr").values())) > 1
    run(tree, 37)
    run(tree, 160)
    assert resumed_step(hosts) == 37
    assert_identical_runs(tree, unbroken)


def test_other_ranks_may_go_on_but_another_model_may_not(hosts, tree, corpus):
    job = {key: value for key, value in COMPARABLE.items() if key != "max-update"}

    def run(**changes):
        return hosts.run(tree.write(job | changes, channels={"training": corpus}))

    assert run(max_update=7, distributed_world_size=2) == [0]
    # As many heads or not, the weights would have the same shapes.
    assert run(max_update=9, **{"encoder-attention-heads": 4}) == [255]
    assert "another model: its encoder-attention-heads is 2" in tree.headline
    assert run(max_update=6, lr=0.004) == [255]
    assert "its lr is [0.005], and this job's is [0.004]; its step, 7, is past" in tree.headline
    assert run(max_update=9) == [0]
    assert "made on 2 ranks" in hosts.last[0].log
    unbroken = Tree(hosts.folder / "unbroken")
    unbroken.write(job | {"max_update": 9, "update-freq": 2}, channels={"training": corpus})
    assert hosts.run(unbroken) == [0]
    assert largest_difference(last_weights(tree), last_weights(unbroken)) < 1e-4


def test_other_text_needs_the_setting_and_a_reset_is_made_only_once(hosts, tree, corpus, tmp_path):
    def run(data, **changes):
        return hosts.run(tree.write(TINY | changes, channels={"training": data}))

    # The same words, so that the dictionaries stay as they are.
    corrected = shutil.copytree(corpus, tmp_path / "corrected")
    for file in (corrected / "train.en", corrected / "valid.en"):
        first, second, *rest = file.read_text().splitlines(keepends=True)
        file.write_text("".join([second, first, *rest]))
    assert run(corpus, max_update=12) == [0]
    assert run(corrected, max_update=12) == [255]
    assert "it had other training data; it had other validation data." in tree.headline
    again = {"trainshed_on_checkpoint_mismatch": "resume", "reset_optimizer": True}
    assert run(corrected, max_update=3, **again) == [0]
    assert run(corrected, max_update=5, **again) == [0]
    assert resumed_step(hosts) == 3
    assert tree.results["step"] == 5


def test_a_restored_file_goes_on_counting_and_no_save_leaves_nothing(hosts, tree, corpus):
    job = TINY | {"max-len-b": 2}
    assert hosts.run(tree.write(job | {"max-update": 6}, channels={"training": corpus})) == [0]
    job |= {"max-update": 10, "restore-file": "checkpoint_last.pt", "no-save": True}
    channels = {"training": corpus, "model": checkpoints(tree)[-1]}
    later = Tree(hosts.folder / "later").write(job | {"log-interval": 1}, channels=channels)
    assert hosts.run(later) == [0]
    assert list(curve(later)) == [7, 8, 9, 10]
    assert list(curve(later, "valid_loss")) == [10]
    assert not later.checkpoints.exists()
    assert not list(later.model.iterdir())
