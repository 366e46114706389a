"""The torch models on a real GPU, as processes. pytest runs this file only when it is named."""

import re

import pytest
from make_data import write_tables

from support import classifiers, documents, translation
from support.trees import Tree
from support.weights import largest_difference

FULL_PRECISION = {"bf16": False, "fp16": False}
PAGES = ("textract", "images", "train", "validation")
TRAINING = classifiers.COMPARABLE | {"max_grad_norm": 1, "logging_steps": 5}
LAYOUTLM = TRAINING | {"trainshed_model": "layoutlm", "per_device_eval_batch_size": 2}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, corpus):
    """Each job's hyperparameters and channels."""
    folder = tmp_path_factory.mktemp("inputs")
    write_tables(folder / "reviews")
    documents.invoices.write_invoices(folder)
    pages = {name: folder / name for name in PAGES}
    classifier = classifiers.write_model(folder / "bert")

    def model(family):
        return {"model_name_or_path": documents.write_model(folder / family, family)}

    reading = LAYOUTLM | documents.PREFIXES
    dates = {"task_name": "seq2seq", "max_eval_samples": 7, "max_target_length": 12}
    return {
        "fairseq": (translation.COMPARABLE, {"training": corpus}),
        "glue": (TRAINING, {"training": folder / "reviews", "model_name_or_path": classifier}),
        "ner": (reading | {"num_labels": 4, "max_seq_length": 32}, pages | model("layoutlm")),
        "mlm": (reading | {"task_name": "mlm"}, pages | model("layoutlmv3")),
        "seq2seq": (LAYOUTLM | dates, model("t5")),
    }


def until(name, step):
    return {"max-update" if name == "fairseq" else "max_steps": step}


def run_on_one_gpu(hosts, trees):
    """NCCL refuses two ranks on a GPU, unless it takes them for different machines'."""
    hosts.last = [hosts.start(tree, NCCL_HOSTID=tree.root.name) for tree in trees]
    return [host.wait() for host in hosts.last]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["fairseq", "glue", "ner", "mlm", "seq2seq"])
def test_it_learns_in_half_precision_across_a_stop(hosts, tree, jobs, name, precision):
    sent, channels = jobs[name]
    host = hosts.start(tree.write(sent | until(name, 300) | {precision: True}, channels=channels))
    host.wait_for("metrics: step=20 ")
    host.process.terminate()
    assert host.wait() == 143
    assert f"on GPU in {precision}" in host.log
    assert 20 <= int(re.search(r"Stopping at step (\d+)", host.log)[1]) < 300
    assert hosts.run(tree) == [0]
    assert "Resuming from" in hosts.last[0].log
    losses = list(translation.curve(tree).values())
    assert tree.results["step"] == 300
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("name", "division"),
    [
        ("glue", {}),
        ("glue", {"fsdp": "full_shard"}),
        ("glue", {"mp_parameters": "partitions=2,microbatches=2"}),
        ("ner", {}),
        ("mlm", {}),
    ],
    ids=["replicas", "fsdp", "pipeline", "ner", "mlm"],
)
def test_two_hosts_on_nccl_give_one_processs_weights(hosts, tmp_path, jobs, name, division):
    sent, channels = jobs[name]
    sent = sent | FULL_PRECISION
    batch = 16 if "mp_parameters" in division else 8
    trees = hosts.trees(
        2, sent | division | {"per_device_train_batch_size": batch}, channels=channels
    )
    assert run_on_one_gpu(hosts, trees) == [0, 0]
    assert "on GPU in fp32" in hosts.last[0].log
    whole = Tree(tmp_path / "whole")
    whole.write(sent | {"per_device_train_batch_size": 16}, channels=channels)
    assert hosts.run(whole) == [0]
    assert largest_difference(classifiers.weights(trees[0]), classifiers.weights(whole)) < 1e-4


def test_two_fairseq_hosts_on_nccl_give_one_processs_weights(hosts, tree, jobs):
    sent, channels = jobs["fairseq"]
    sent = sent | {"fp16": False}
    trees = hosts.trees(2, sent, channels=channels)
    assert run_on_one_gpu(hosts, trees) == [0, 0]
    assert "on GPU in fp32" in hosts.last[0].log
    assert hosts.run(tree.write(sent | {"update-freq": 2}, channels=channels)) == [0]
    translation.assert_same_training(trees[0], tree)


def test_a_compiled_model_has_the_same_losses(hosts, tree, tmp_path, jobs):
    sent, channels = jobs["glue"]
    sent = sent | FULL_PRECISION
    compiled = Tree(tmp_path / "compiled").write(sent | {"torch_compile": True}, channels=channels)
    assert hosts.run(compiled) + hosts.run(tree.write(sent, channels=channels)) == [0, 0]
    assert "on GPU" in hosts.last[0].log
    assert translation.curve(tree)
    assert translation.curve(compiled) == pytest.approx(translation.curve(tree), rel=1e-3)


def test_the_selftest_measures_two_hosts_over_nccl(hosts):
    sent = {"trainshed_model": "selftest", "seconds": 2, "megabytes": 8, "slow_ratio": 0}
    trees = hosts.trees(2, sent)
    assert run_on_one_gpu(hosts, trees) == [0, 0]
    assert "NCCL" in hosts.last[0].log
    assert trees[0].results["allreduce_gb_per_second"] > 0
