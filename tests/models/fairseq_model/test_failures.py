"""Jobs that must fail: with 255 on every host, and the cause in the reason's first line."""

import os
import pickle
import re
import shutil
import signal

import pytest
import torch

from support.translation import TINY, checkpoints


def fails(hosts, trees, **environment):
    assert hosts.run(*trees, **environment) == [255] * len(trees)
    assert len({tree.reason for tree in trees}) == 1
    assert not any(tree.success.exists() or list(tree.model.iterdir()) for tree in trees)
    return trees[0].headline


def test_an_empty_channel_fails_before_any_framework_is_imported(hosts):
    trees = hosts.trees(2, TINY, channels={"training": None})
    assert "Channel 'training'" in fails(hosts, trees, PYTHONPROFILEIMPORTTIME="1")
    assert "is empty" in trees[0].headline
    assert "| trainshed_models.fairseq.corpus" in "".join(host.log for host in hosts.last)
    assert not any(" torch" in host.log for host in hosts.last)


@pytest.mark.parametrize(
    ("languages", "cause"),
    [(["de"], "train.de has 401 lines but"), (["de", "en"], "Rank 1 has other data in channel")],
)
def test_one_hosts_data_fails_both(hosts, corpus, tmp_path, languages, cause):
    longer = shutil.copytree(corpus, tmp_path / "longer")
    for language in languages:
        with (longer / f"train.{language}").open("a") as file:
            file.write("Extra.\n")
    trees = hosts.trees(2, TINY, channels={"training": corpus})
    (trees[1].data / "training").unlink()
    (trees[1].data / "training").symlink_to(longer)
    assert cause in fails(hosts, trees)


def test_a_parsers_own_exit_is_a_failure_even_with_code_0(hosts, corpus, tmp_path):
    channel = shutil.copytree(corpus, tmp_path / "channel")
    (channel / "plugin").mkdir()
    (channel / "plugin" / "__init__.py").write_text(
        "import argparse\nargparse.ArgumentParser().parse_args(['--help'])"
    )
    trees = hosts.trees(1, TINY | {"user-dir": "plugin"}, channels={"training": channel})
    assert fails(hosts, trees).startswith("SystemExit: 0")


def test_a_loss_that_is_not_finite_names_its_step(hosts, corpus):
    trees = hosts.trees(2, TINY | {"lr": 1e30, "max-update": 50}, channels={"training": corpus})
    assert "at step 3: the loss is not finite" in fails(hosts, trees)


def test_an_overlong_test_sentence_fails_before_training(hosts, corpus, tmp_path):
    channel = shutil.copytree(corpus, tmp_path / "channel")
    (channel / "test.de").write_text("Hund\n" + ". " * 2000)
    (channel / "test.en").write_text("dog\ndogs")
    trees = hosts.trees(1, TINY, channels={"training": channel})
    assert "test.de: sentence 2 has 2001 tokens" in fails(hosts, trees)
    assert not trees[0].checkpoints.exists()


def test_a_checkpoint_from_a_channel_is_not_trusted_as_a_pickle(hosts, corpus, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "start").mkdir()
    torch.save({"model": MakesAFolder()}, tmp_path / "start" / "model.pt")
    channels = {"training": corpus, "model": tmp_path / "start"}
    headline = fails(hosts, hosts.trees(1, TINY, channels=channels))
    assert "model.pt holds the Python object posix.mkdir" in headline
    assert not (tmp_path / "made").exists()
    pickle.loads(pickle.dumps(MakesAFolder()))
    assert (tmp_path / "made").exists()


def test_a_killed_rank_aborts_its_peer_which_does_not_try_to_save(hosts, corpus):
    job = TINY | {"save-interval": 1000, "max-update": 100_000}
    trees = hosts.trees(2, job, channels={"training": corpus})
    trees[0].checkpoints.mkdir()
    leader, follower = (hosts.start(tree) for tree in trees)
    leader.wait_for("metrics: step=10 ")
    rank_1 = re.search(r"rank 1 as process (\d+)", follower.log)[1]
    os.kill(int(rank_1), signal.SIGKILL)
    assert [leader.wait(), follower.wait()] == [255, 255]
    assert trees[0].reason == trees[1].reason
    assert "was killed by SIGKILL" in trees[0].headline
    assert "127.0.0.2, rank 1, after step" in trees[0].headline
    assert checkpoints(trees[0]) == []
