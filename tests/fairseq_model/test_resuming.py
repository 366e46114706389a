import re

import pytest

from support.translation import TINY, assert_identical_runs, checkpoints, curve
from support.trees import Tree

# The rate is too high on purpose, so that the plateau schedule and the best weights have a history.
RESTLESS = {key: value for key, value in TINY.items() if key != "warmup-updates"} | {
    "lr": 0.1,
    "lr-scheduler": "reduce_lr_on_plateau",
    "lr-patience": 2,
    "lr-threshold": 0.9,
    "lr-shrink": 0.5,
}


def test_a_stop_on_a_follower_saves_and_the_next_run_ends_as_an_unbroken_one(hosts, corpus):
    hyperparameters, channels = TINY | {"max-update": 200}, {"training": corpus}
    unbroken = Tree(hosts.folder / "unbroken")
    unbroken.write(hyperparameters | {"distributed-world-size": 2}, channels=channels)
    assert hosts.run(unbroken) == [0]

    trees = hosts.trees(2, hyperparameters, channels=channels)
    leader, follower = (hosts.start(tree) for tree in trees)
    leader.wait_for("metrics: step=15 ")
    follower.process.terminate()
    assert [leader.wait(), follower.wait()] == [143, 143]
    step = int(re.search(r"Stopping at step (\d+)", leader.log)[1])
    assert 15 <= step < 200
    assert checkpoints(trees[0])[-1].name.endswith(f"step-{step}")
    assert (trees[0].model / "checkpoint_best.pt").exists()
    assert not trees[0].success.exists()
    assert not trees[1].checkpoints.exists()

    assert hosts.run(*trees) == [0, 0]
    assert f"at step {step}." in hosts.last[0].log
    assert_identical_runs(trees[0], unbroken)


@pytest.mark.parametrize("extra", [{}, {"skip-remainder-batch": True, "update-freq": 2}])
def test_a_higher_limit_goes_on_from_the_newest_whole_checkpoint(hosts, tree, corpus, extra):
    def run(tree, limit):
        job = RESTLESS | extra | {"max-update": limit}
        assert hosts.run(tree.write(job, channels={"training": corpus})) == [0]

    unbroken = Tree(hosts.folder / "unbroken")
    run(unbroken, 160)
    assert len(set(curve(unbroken, "lr").values())) > 1
    run(tree, 37)
    run(tree, 77)
    assert "at step 37." in hosts.last[0].log
    (checkpoints(tree)[-1] / "checkpoint_last.pt").write_bytes(b"half synced")
    run(tree, 160)
    assert "Skipping the incomplete checkpoint" in hosts.last[0].log
    assert len(checkpoints(tree)) == 2
    assert_identical_runs(tree, unbroken)


def test_other_ranks_may_go_on_but_another_model_may_not(hosts, tree, corpus):
    def run(**changes):
        return hosts.run(tree.write(TINY | changes, channels={"training": corpus}))

    assert run(max_update=7, distributed_world_size=2, checkpoint_minutes=1e-6) == [0]
    saved = checkpoints(tree)
    assert [folder.name for folder in saved] == ["000006-step-6", "000007-step-7"]
    # As many heads or not, the weights would have the same shapes.
    assert run(max_update=9, **{"encoder-attention-heads": 4}) == [255]
    assert "another model: its encoder-attention-heads is 2" in tree.headline
    assert checkpoints(tree) == saved
    assert run(max_update=9) == [0]
    assert "made on 2 ranks" in hosts.last[0].log
    assert tree.results["step"] == 9
