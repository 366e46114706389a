import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from trainshed.contract.errors import JobError
from trainshed.dispatch import catalog

TWO = ["algo-1", "algo-2"]
FAIRSEQ = {"arch": "fconv"}
TRAINING = {"training": None}


@pytest.mark.parametrize(
    ("hyperparameters", "gpus", "processes"),
    [
        ({}, 0, 1),
        ({}, 4, 4),
        ({"sagemaker_mpi_num_of_processes_per_host": 3}, 4, 3),
        ({"sagemaker_mpi_num_of_processes_per_host": 3, "distributed_world_size": 4}, 4, 2),
        ({"distributed-world-size": 4, "trainshed_processes_per_host": 5}, 4, 5),
    ],
)
def test_processes_per_host_for_a_built_in(tree, hyperparameters, gpus, processes):
    plan = tree.write(FAIRSEQ | hyperparameters, "algo-2", TWO, TRAINING).plan(gpus=gpus)
    assert [worker.rank for worker in plan.workers] == list(range(processes, 2 * processes))
    assert plan.world_size == 2 * processes
    assert plan.variables["MASTER_ADDR"] == "algo-1"


def test_a_script_runs_once_a_host_unless_it_asks_for_torch(tree):
    (alone,) = tree.write(hosts=TWO, script="").plan(gpus=4).workers
    assert alone.variables == {}
    tree.write({"sagemaker_torch_distributed_enabled": "true"}, hosts=TWO, script="")
    assert [worker.variables["LOCAL_RANK"] for worker in tree.plan(gpus=2).workers] == ["0", "1"]


def test_the_setting_beats_the_script_which_beats_recognition(tree):
    assert tree.write(FAIRSEQ, channels=TRAINING).plan().program.name == "fairseq"
    assert tree.write(FAIRSEQ, channels=TRAINING, script="").plan().program.name == "main.py"
    assert tree.plan({"TRAINSHED_MODEL": "fairseq"}).program.name == "fairseq"


def test_a_job_that_fits_two_models_is_refused(tree, monkeypatch):
    module = "trainshed_models.fairseq"
    model = catalog.built_in_models()[module]
    twins = {module: model, "twin": dataclasses.replace(model, name="twin")}
    monkeypatch.setattr(catalog, "built_in_models", lambda: twins)
    with pytest.raises(JobError, match="fit fairseq and twin"):
        tree.write(FAIRSEQ, channels=TRAINING).plan()


@pytest.mark.parametrize(
    ("hyperparameters", "channels", "message"),
    [
        ({"epochs": 1}, TRAINING, "(?s)trainshed_model is not set.*one of: albert, fairseq, "),
        ({"trainshed_model": "fareseq"}, TRAINING, "no model 'fareseq'. Did you mean 'fairseq'"),
        (FAIRSEQ, {"train": None}, "'training' is missing; the job has 'train'"),
        (FAIRSEQ | {"bpe_operations": "many"}, TRAINING, "'bpe_operations': expected a whole"),
        (FAIRSEQ | {"max-epoch": 1, "max_epoch": 2}, TRAINING, "disagree"),
        (FAIRSEQ | {"distributed-world-size": 3}, TRAINING, "a multiple of the 2 hosts"),
        (FAIRSEQ | {"trainshed_framework": "tensorflow"}, TRAINING, "runs on torch"),
        (FAIRSEQ | {"wandb-project": "x" * 200_000}, TRAINING, "128 KiB"),
    ],
)
def test_a_job_that_cannot_run_is_refused(tree, hyperparameters, channels, message):
    with pytest.raises(JobError, match=message):
        tree.write(hyperparameters, hosts=TWO, channels=channels).plan()


@pytest.mark.parametrize(
    ("config", "alternative"),
    [
        ({"TrainingInputMode": "Pipe"}, "Use File or FastFile"),
        ({"S3DistributionType": "ShardedByS3Key"}, "Use FullyReplicated"),
    ],
)
def test_an_unusable_channel_mode_is_refused_with_the_alternative(tree, config, alternative):
    tree.write(FAIRSEQ).input_data_config.write_text(json.dumps({"training": config}))
    with pytest.raises(JobError, match=alternative):
        tree.plan()


def test_a_built_in_gets_its_values_whole_and_none_of_the_platforms(tree):
    hyperparameters = {
        "arch": '"\\"fconv\\""',
        "eval-bleu-args": '{"beam": 2}',
        "left-out": "null",
        "_tuning_objective_metric": "bleu",
        "sagemaker_estimator_module": '"sagemaker"',
        "trainshed_stop_grace": 1,
    }
    command = tree.write(hyperparameters, channels=TRAINING).plan().program.command
    assert command[1:3] == ("-m", "trainshed_models.fairseq")
    assert command[3:] == ("--arch=fconv", '--eval-bleu-args={"beam": 2}')


def test_the_users_variables_win(tree):
    own = {"NCCL_SOCKET_IFNAME": "ib0", "OMP_NUM_THREADS": "3", "MASTER_PORT": "1234"}
    tree.write(FAIRSEQ, hosts=TWO, channels=TRAINING)
    assert own.keys() <= tree.plan().variables.keys()
    assert not own.keys() & tree.plan(own).variables.keys()


def test_an_interface_that_does_not_exist_is_replaced(tree):
    plan = tree.write(hosts=TWO, script="", network_interface_name="ethwe").plan()
    assert plan.variables["GLOO_SOCKET_IFNAME"] == "eth0"
    assert "'ethwe', which this host lacks" in plan.notes[0]


def test_workers_get_their_frameworks_python(tree):
    plan = tree.write(script="").plan({"PATH": "/bin"}, frameworks={"torch": Path("/torch")})
    assert plan.program.command[0] == "/torch/bin/python"
    assert plan.variables["PATH"] == "/torch/bin:/bin"


def test_the_start_path_imports_only_the_standard_library():
    probe = """if True:
        import sys
        before = set(sys.modules)
        import trainshed.train, trainshed.dispatch.catalog
        trainshed.dispatch.catalog.built_in_models()
        assert "trainshed.client" not in sys.modules
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})
    """
    imported = set(subprocess.check_output([sys.executable, "-c", probe], text=True).split())
    assert imported - sys.stdlib_module_names == {"trainshed", "trainshed_models"}
