"""The albert model in the image, which alone has TensorFlow and Horovod."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from make_data import write_tables
from safetensors.numpy import load_file

from support.containers import IMAGE, docker
from support.logged import scores_without_definition
from support.processes import BIN, Logged
from support.records import example, write_records
from support.samples import captured_request
from support.sync import on_new_hosts
from support.trees import PROJECT, Tree
from support.weights import largest_difference
from trainshed_models.albert.declaration import MODEL

pytestmark = pytest.mark.container

TRAINING = {"training": None}
TINY = {
    "model_size": "tiny",
    "max_seq_length": 16,
    "vocab_size": 60,
    "total_steps": 6,
    "warmup_steps": 2,
    "log_frequency": 1,
    "batch_size": 4,
    "gradient_accumulation_steps": 1,
}
TEXT = {"training": PROJECT / "examples" / "albert" / "data"}


def weights(tree):
    return load_file(tree.model / "model.safetensors")


def losses(tree):
    return [row["loss"] for row in tree.history if "loss" in row]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """One file for all the ranks."""
    folder = tmp_path_factory.mktemp("records")
    write_records(folder / "train" / "a.tfrecord", [example(number, 16) for number in range(21)])
    write_records(folder / "validation" / "a.tfrecord", [example(99 + n, 16) for n in range(11)])
    return {"training": folder}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The example's model folder, and its results."""
    folder = tmp_path_factory.mktemp("example")
    command = [BIN / "trainshed", "run", PROJECT / "examples/albert/job.yaml", "--engine=docker"]
    command.append(f"--set=image={IMAGE}")
    assert Logged([*command, "--output", folder / "run"], folder / "log").wait() == 0
    with tarfile.open(folder / "run" / "model.tar.gz") as model:
        model.extractall(folder / "model", filter="data")
    return folder / "model", json.loads((folder / "run/output/results.json").read_text())


def test_the_example_learns_from_text_and_its_result_fine_tunes_in_glue(
    pretrained, hosts, tree, tmp_path
):
    model, results = pretrained
    assert results["mlm_accuracy"] > 0.6
    assert results["sop_accuracy"] > 0.9
    assert (results["samples"], results["world_size"]) == (82, 2)
    write_tables(tmp_path / "reviews")
    channels = {"training": tmp_path / "reviews", "model_name_or_path": model}
    sent = {
        "trainshed_model": "glue",
        "learning_rate": 3e-4,
        "warmup_ratio": 0.2,
        "num_train_epochs": 8,
    }
    assert hosts.run(tree.write(sent, channels=channels)) == [0]
    assert "untrained: classifier.bias, classifier.weight\n" in hosts.last[0].log
    assert tree.results["accuracy"] > 0.8


def test_logits_and_gradients_equal_transformers(pretrained, network, tree):
    mounts = {"model": pretrained[0], "checks": Path(__file__).with_name("in_image")}
    command = [
        "python",
        "/opt/ml/input/data/checks/against_transformers.py",
        "/opt/ml/input/data/model",
    ]
    assert network.start(tree.write(), mounts=mounts, command=command).wait() == 0


def test_four_ranks_on_two_containers_give_one_processs_weights(network, tree, records):
    sent = TINY | {"batch_size": 8, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    sent |= {"checkpoint_frequency": 3}
    assert network.start(tree.write(sent, channels=TRAINING), mounts=records).wait() == 0
    sent |= {"batch_size": 2, "trainshed_processes_per_host": 2, "skip_xla": "true"}
    trees = network.trees(2, sent, channels=TRAINING)
    assert network.run(*trees, mounts=records, root=True) == [0, 0]
    assert "All 4 ranks hold equal weights" in network.last[0].log
    assert largest_difference(weights(tree), weights(trees[0])) < 1e-4
    assert losses(trees[0]) == pytest.approx(losses(tree), rel=1e-4)
    assert trees[0].results == pytest.approx(tree.results | {"world_size": 4}, rel=1e-4)
    assert tree.results["samples"] == 11
    assert not scores_without_definition(MODEL, tree.history)

    # Three ranks take the same 16 examples a step: two get a batch of 8, and the third gets none.
    sent |= {"batch_size": 8, "trainshed_processes_per_host": 3}
    resumed = Tree(network.folder / "resumed").write(sent, channels=TRAINING)
    shutil.copytree(tree.checkpoints / "000001-step-3", resumed.checkpoints / "000001-step-3")
    assert network.run(resumed, mounts=records) == [0]
    assert "The batch size stays the checkpoint's 16 in all" in network.last[0].log
    assert largest_difference(weights(tree), weights(resumed)) < 1e-4


def test_docker_stop_resumes_to_exactly_the_unbroken_result(network, tmp_path):
    sent = TINY | {"total_steps": 160, "log_frequency": 7, "validate_frequency": 50}
    trees = network.trees(2, sent, channels=TRAINING)
    with on_new_hosts(trees):
        containers = network.start_all(trees, mounts=TEXT, root=True)
        containers[0].wait_for("metrics: step=14 ")
        docker("stop", "-t", "120", containers[1].name)
        assert [container.wait() for container in containers] == [143, 143]
    assert 14 <= int(re.search(r"Stopping at step (\d+)", containers[0].log)[1]) < 160
    assert weights(trees[0])
    with on_new_hosts(trees):
        assert network.run(*trees, mounts=TEXT, root=True) == [0, 0]
    assert "Resuming from" in network.last[0].log
    assert any(trees[0].checkpoints.glob("*-step-160/tokenizer.json"))

    unbroken = Tree(tmp_path / "unbroken").write(
        sent | {"trainshed_processes_per_host": 2}, channels=TRAINING
    )
    assert network.start(unbroken, mounts=TEXT).wait() == 0
    assert largest_difference(weights(trees[0]), weights(unbroken)) == 0
    assert losses(trees[0]) == losses(unbroken)


def test_the_captured_request_runs_on_the_original_tree_and_checkpoints_there(network, tree):
    request = captured_request("albert")
    sent = json.loads(request.read_text())["HyperParameters"] | {"trainshed_model": "albert"}
    sent |= {"model_size": "tiny", "batch_size": 2, "total_steps": 3}
    fsx = (
        tree.write(sent | {"sagemaker_mpi_num_of_processes_per_host": 2}, channels=TRAINING).data
        / "training"
    )
    for split in ("train", "validation"):
        for length in (128, 512):
            folder = f"{split}/max_seq_len_{length}_max_predictions_per_seq_20_masked_lm_prob_15"
            examples = [example(number, length, 30_000) for number in range(5)]
            write_records(
                fsx / "albert_pretraining/tfrecords" / folder / "albert_0.tfrecord", examples
            )
    container = network.start(tree, options=["--env", "HF_HUB_OFFLINE=1"])
    assert container.wait() == 0
    assert "the model gets no tokenizer" in container.log
    assert (tree.results["samples"], tree.results["world_size"]) == (5, 2)
    assert (fsx / "checkpoints/albert/ci/000001-step-3/manifest.json").exists()
    assert any((tree.output_data / "tensorboard" / "ci").iterdir())


@pytest.mark.parametrize(
    ("sent", "keeps"),
    [
        ({"load_from": "huggingface", "skip_mlm": "true", "eager": "true"}, None),
        (
            {"load_from": "huggingfacepreds", "skip_sop": "true", "precision": "fp16"},
            "sop_classifier",
        ),
        (
            {"checkpoint_name": "/opt/ml/input/data/earlier", "skip_mlm": "1", "skip_xla": "1"},
            "predictions",
        ),
    ],
)
def test_a_starting_point_is_taken_and_a_skipped_head_is_left_alone(
    network, tree, pretrained, sent, keeps
):
    mounts = TEXT | {
        "earlier" if "checkpoint_name" in sent else "model_name_or_path": pretrained[0]
    }
    sent = TINY | sent | {"vocab_size": 30000, "learning_rate": 1e-3}
    assert (
        network.start(tree.write(sent, channels=dict.fromkeys(mounts)), mounts=mounts).wait() == 0
    )
    before, after = load_file(pretrained[0] / "model.safetensors"), weights(tree)
    changes = {name: np.abs(before[name] - after[name]).max() for name in before}
    assert 0 < max(change for name, change in changes.items() if name.startswith("albert.")) < 0.02
    assert {name.partition(".")[0] for name in before if changes[name] == 0} - {"albert"} == {
        keeps
    } - {None}
    assert (changes["predictions.dense.weight"] > 0.02) == (keeps is None)


@pytest.mark.parametrize("second_host_has", [9, 0])
def test_shards_of_records_are_used_even_if_a_host_gets_none(network, second_host_has):
    trees = network.trees(2, TINY | {"skip_xla": "true"}, channels=TRAINING)
    for tree, count in zip(trees, (12, second_host_has), strict=True):
        tree.input_data_config.write_text('{"training": {"S3DistributionType": "ShardedByS3Key"}}')
        if count:
            examples = [example(count + number, 16) for number in range(count)]
            write_records(tree.data / "training" / f"{count}.tfrecord", examples)
    assert network.run(*trees, root=True) == [0, 0]
    assert trees[0].results["samples"] == (2 if second_host_has else 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("cut", "b.tfrecord is cut short"),
        ({"segment_ids": None}, "b.tfrecord, record 2: the feature segment_ids is missing"),
        ({"input_ids": [5] * 17}, "record 2: input_ids has 17 values, but max_seq_length is 16"),
    ],
)
def test_a_bad_record_is_named_with_its_file(network, tree, change, cause):
    folder = tree.write(TINY, channels=TRAINING).data / "training"
    examples = [example(number, 16) for number in range(4)]
    if change != "cut":
        examples[1] = {name: values for name, values in (examples[1] | change).items() if values}
    path = write_records(folder / "b.tfrecord", examples)
    path.write_bytes(path.read_bytes()[: -30 if change == "cut" else None])
    assert network.start(tree).wait() == 255
    assert cause in tree.headline


def test_records_resume_in_other_shards_on_other_ranks_but_other_records_do_not(network, tree):
    def write(tree, numbers):
        examples = [example(number, 16) for number in numbers]
        write_records(tree.data / "training" / "part.tfrecord", examples)

    sent = TINY | {"skip_xla": "true", "batch_size": 3}
    write(tree.write(sent | {"total_steps": 3}, channels=TRAINING), range(20))
    assert network.start(tree).wait() == 0
    trees = network.trees(2, sent, channels=TRAINING)
    for host, numbers in zip(trees, (range(12), range(12, 20)), strict=True):
        host.input_data_config.write_text('{"training": {"S3DistributionType": "ShardedByS3Key"}}')
        write(host, numbers)
        shutil.copytree(tree.checkpoints, host.checkpoints)
    assert network.run(*trees, root=True) == [0, 0]
    assert "The batch size stays the checkpoint's 3 in all" in network.last[0].log
    assert len(losses(trees[0])) == 6

    write(tree.write(sent | {"learning_rate": 0.1}, channels=TRAINING), range(1, 21))
    assert network.start(tree).wait() == 255
    assert "other training data; its learning-rate is 0.00176" in tree.headline
