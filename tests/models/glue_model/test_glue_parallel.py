"""However the work is divided, the result is that of one process."""

import json
import os
import re
import shutil
import signal

import pytest

from support.classifiers import COMPARABLE, assert_same_training, weights
from support.samples import captured_request, sample
from support.sync import on_new_hosts

TWO = {"trainshed_processes_per_host": 2}
STAGES = {"mp_parameters": json.dumps({"partitions": 2, "microbatches": 2})}


@pytest.mark.parametrize(
    ("family", "sent"),
    [
        ("bert", {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}),
        ("albert", {"per_device_train_batch_size": 8, "fsdp": "full_shard auto_wrap"}),
        (
            "distilbert",
            {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2} | STAGES,
        ),
    ],
    ids=["ddp", "fsdp", "pipeline"],
)
def test_two_hosts_give_one_processs_weights(hosts, channels, unsplit, family, sent):
    trees = hosts.trees(2, COMPARABLE | sent, channels=channels(family))
    assert hosts.run(*trees) == [0, 0]
    assert trees[0].results["eval_samples"] == 41
    assert not any(trees[1].model.iterdir())
    assert_same_training(trees[0], unsplit(family))


@pytest.mark.container
@pytest.mark.parametrize(
    ("family", "pipeline", "placement"),
    [
        ("bert", "interleaved", "cluster"),
        ("roberta", "interleaved", "spread"),
        ("roberta", "simple", "cluster"),
        ("bert", "simple", "spread"),
    ],
)
def test_two_stages_by_two_replicas_on_two_containers_give_the_unsplit_weights(
    network, channels, unsplit, family, pipeline, placement
):
    division = {
        "partitions": 2,
        "microbatches": 4,
        "pipeline": pipeline,
        "placement_strategy": placement,
    }
    sent = COMPARABLE | {"mp_parameters": json.dumps(division), "per_device_train_batch_size": 8}
    sent |= {"sagemaker_mpi_enabled": "true", "sagemaker_mpi_num_of_processes_per_host": 2}
    trees = network.trees(2, sent, channels=dict.fromkeys(channels(family)))
    assert network.run(*trees, mounts=channels(family)) == [0, 0]
    assert_same_training(trees[0], unsplit(family))
    held = sorted(
        re.findall(r"is stage (\d) of replica \d: .* ([\d,]+) weights", network.last[0].log)
    )
    assert [stage for stage, _ in held] == (["0", "1"] if placement == "cluster" else ["0", "0"])
    if placement == "cluster":
        total = sum(each.numel() for each in weights(trees[0]).values())
        assert sum(int(count.replace(",", "")) for _, count in held) == total


@pytest.mark.parametrize("division", [STAGES, {"fsdp": "true"}], ids=["pipeline", "fsdp"])
def test_a_stopped_job_resumes_to_exactly_the_unbroken_result(hosts, channels, tmp_path, division):
    sent = (
        COMPARABLE
        | division
        | {"max_steps": 60, "logging_steps": 7, "evaluation_strategy": "steps"}
    )
    sent |= {"eval_steps": 9, "load_best_model_at_end": "True"}
    trees = hosts.trees(2, sent, channels=channels(dropout=True))
    with on_new_hosts(trees):
        started = [hosts.start(tree) for tree in trees]
        started[0].wait_for("metrics: step=14 ")
        started[1].process.terminate()
        assert [host.wait() for host in started] == [143, 143]
    assert 14 <= int(re.search(r"Stopping at step (\d+)", started[0].log)[1]) < 60
    assert weights(trees[0])
    with on_new_hosts(trees):
        assert hosts.run(*trees) == [0, 0]
    assert "Resuming from" in hosts.last[0].log

    unbroken = type(trees[0])(tmp_path / "unbroken").write(
        sent | TWO, channels=channels(dropout=True)
    )
    assert hosts.run(unbroken) == [0]
    assert_same_training(trees[0], unbroken, tolerance=0)


def test_each_host_may_have_other_files_of_a_sharded_channel(hosts, channels, unsplit, reviews):
    sent = COMPARABLE | {"per_device_train_batch_size": 8}
    trees = hosts.trees(2, sent, channels=channels() | {"training": None})
    header, *rows = (reviews / "train.csv").read_text().splitlines(keepends=True)
    for number, tree in enumerate(trees):
        own = rows[20:] if number else rows[:20]
        (tree.data / "training" / f"train-{number}.csv").write_text("".join([header, *own]))
        shutil.copy(reviews / ("test.csv", "validation.csv")[number], tree.data / "training")
        modes = {"training": {"S3DistributionType": "ShardedByS3Key"}, "model_name_or_path": {}}
        tree.input_data_config.write_text(json.dumps(modes))
    assert hosts.run(*trees) == [0, 0]
    assert_same_training(trees[0], unsplit())


def test_the_captured_requests_hyperparameters_run(hosts, tree, channels):
    request = captured_request("glue-smp")
    sent = json.loads(request.read_text())["HyperParameters"]
    sent |= TWO | {"trainshed_model": "glue", "output_dir": tree.model}
    data = {"training": sample("data/glue/MNLI-format")}
    assert hosts.run(tree.write(sent, channels=channels("roberta") | data)) == [0]
    assert (tree.results["step"], tree.results["world_size"]) == (500, 2)
    assert {"accuracy", "accuracy_mm"} < tree.results.keys()
    for name in ("mnli", "mnli-mm"):
        assert (
            tree.model / f"predict_results_{name}.txt"
        ).read_text() == "index\tprediction\n0\tneutral\n"


def test_a_built_in_that_hangs_is_restarted_from_its_checkpoint(hosts, tree, channels):
    sent = COMPARABLE | TWO | {"max_steps": 150, "save_steps": 10}
    sent |= {"trainshed_hang_timeout": 8, "trainshed_max_restarts": 1, "trainshed_failure_grace": 1}
    host = hosts.start(tree.write(sent, channels=channels()))
    host.wait_for("metrics: step=14 ")
    os.kill(int(re.search(r"rank 1 as process (\d+)", host.log)[1]), signal.SIGSTOP)
    assert host.wait() == 0
    assert "(1 of 1), after: The job hung" in host.log
    assert "Resuming from" in host.log
    assert [row["step"] for row in tree.history] == list(range(1, 151))
