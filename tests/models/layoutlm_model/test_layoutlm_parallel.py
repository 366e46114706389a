"""However the work is divided or interrupted, the result is that of one unbroken process."""

import re
import shutil

import pytest

from support.classifiers import COMPARABLE, weights
from support.documents import PREFIXES
from support.sync import on_new_hosts
from support.trees import Tree
from support.weights import largest_difference

# With 8 examples to a step, each epoch ends with one of a single example.
BRIEF = COMPARABLE | {"trainshed_model": "layoutlm", "max_train_samples": 17, "max_steps": 5}
BRIEF |= {"per_device_eval_batch_size": 2}
TASKS = {
    "ner": ("layoutlm", PREFIXES | {"num_labels": 4, "max_seq_length": 32}),
    "mlm": ("layoutlmv3", PREFIXES | {"task_name": "mlm", "tim_probability": 0.5}),
    "seq2seq": ("t5", {"task_name": "seq2seq", "max_eval_samples": 7, "max_target_length": 12}),
}


def assert_same_run(one, other, tolerance=2e-5):
    assert largest_difference(weights(one), weights(other)) <= tolerance
    assert one.results["n_examples"] >= 7
    for rows in zip(one.history, other.history, strict=True):
        untimed = [{n: value for n, value in row.items() if "second" not in n} for row in rows]
        assert untimed[0] == pytest.approx(untimed[1], rel=50 * tolerance, abs=0)


@pytest.mark.container
@pytest.mark.parametrize("task", TASKS)
def test_two_containers_give_one_processs_weights(network, hosts, tree, pages, tiny, task):
    family, sent = TASKS[task]
    channels = tiny(family) | ({} if task == "seq2seq" else pages)
    trees = network.trees(2, BRIEF | sent, channels=dict.fromkeys(channels))
    assert network.run(*trees, mounts=channels) == [0, 0]
    assert "All 2 ranks hold equal weights" in network.last[0].log
    assert not any(trees[1].model.iterdir())
    whole_step = {"per_device_train_batch_size": 8}
    assert hosts.run(tree.write(BRIEF | sent | whole_step, channels=channels)) == [0]
    assert_same_run(trees[0], tree)


def test_a_sharded_model_generates_as_a_whole_one_does(hosts, tree, tiny, tmp_path):
    sent = BRIEF | TASKS["seq2seq"][1]
    sharded = sent | {"fsdp": "full_shard", "trainshed_processes_per_host": 2}
    assert hosts.run(tree.write(sharded, channels=tiny("t5"))) == [0]
    whole = Tree(tmp_path / "whole")
    assert hosts.run(
        whole.write(sent | {"gradient_accumulation_steps": 2}, channels=tiny("t5"))
    ) == [0]
    assert_same_run(tree, whole)


def test_stopped_pretraining_resumes_to_exactly_the_unbroken_result(hosts, pages, tiny, tmp_path):
    sent = BRIEF | TASKS["mlm"][1] | {"max_steps": 60, "eval_steps": 20, "save_steps": 25}
    channels = pages | tiny("layoutlmv3", dropout=0.1)
    helpers = {"dataloader_num_workers": 1, "dataproc_num_workers": 2}
    trees = hosts.trees(2, sent | helpers, channels=channels)
    with on_new_hosts(trees):
        started = [hosts.start(tree) for tree in trees]
        started[0].wait_for("metrics: step=4 ")
        started[1].process.terminate()
        assert [host.wait() for host in started] == [143, 143]
    assert 4 <= int(re.search(r"Stopping at step (\d+)", started[0].log)[1]) < 60
    assert (trees[0].model / "model.safetensors").exists()
    with on_new_hosts(trees):
        assert hosts.run(*trees) == [0, 0]
    assert "Resuming from" in hosts.last[0].log

    unbroken = Tree(tmp_path / "unbroken")
    unbroken.write(sent | {"trainshed_processes_per_host": 2}, channels=channels)
    assert hosts.run(unbroken) == [0]
    assert_same_run(trees[0], unbroken, tolerance=0)
    # Whichever rank reads the pages says so.
    assert hosts.last[0].log.count("The train data has 17 examples") == 1


def test_corrected_boxes_are_not_taken_for_a_continuation(hosts, tree, pages, tiny, tmp_path):
    sent, channels = BRIEF | TASKS["ner"][1], pages | tiny("layoutlm")
    assert hosts.run(tree.write(sent, channels=channels)) == [0]
    changed = shutil.copytree(pages["train"], tmp_path / "train") / "invoices.manifest"
    changed.write_text(changed.read_text().replace('"class_id": 2', '"class_id": 0', 1))
    assert hosts.run(tree.write(sent, channels=channels | {"train": changed.parent})) == [255]
    assert "was made by another job: it had other training data. [" in tree.headline


def test_hosts_with_different_labels_are_refused(hosts, pages, tiny, tmp_path):
    changed = shutil.copytree(pages["train"], tmp_path / "train") / "invoices.manifest"
    changed.write_text(changed.read_text().replace('"class_id": 2', '"class_id": 0', 1))
    trees = hosts.trees(2, BRIEF | TASKS["ner"][1], channels=pages | tiny("layoutlm"))
    (trees[1].data / "train").unlink()
    (trees[1].data / "train").symlink_to(changed.parent)
    assert hosts.run(*trees) == [255, 255]
    assert "Rank 1 has other train data" in trees[0].headline
