"""What each distribution that the SDKs can ask for turns into."""

import json
import random

import pytest

from trainshed.contract.errors import JobError

TWO = ["algo-1", "algo-2"]
MPI = {"sagemaker_mpi_enabled": "true"}
TORCH = {"sagemaker_torch_distributed_enabled": "true"}


def groups(**members):
    return [{"instance_group_name": name, "hosts": hosts} for name, hosts in members.items()]


def write_driver_file(tree, content):
    tree.drivers.mkdir(exist_ok=True)
    (tree.drivers / "distributed.json").write_text(json.dumps(content))


def test_twelve_hosts_get_the_same_ranks_whatever_order_each_lists_them_in(hosts):
    script = "import os; open('rank', 'w').write(os.environ['RANK'] + ' ' + os.environ['SM_HOSTS'])"
    trees, shuffle = hosts.trees(12, TORCH, script=script), random.Random(0).sample
    names = [tree.root.name for tree in trees]
    for tree, name in zip(trees, names, strict=True):
        tree.write(TORCH, name, shuffle(names, 12), script=script, network_interface_name="lo")
    assert hosts.run(*trees) == [0] * 12
    listed = json.dumps(names, separators=(",", ":"))
    assert [(tree.code / "rank").read_text() for tree in trees] == [
        f"{n} {listed}" for n in range(12)
    ]


@pytest.mark.parametrize("key", ["pytorch_ddp", "distributed_dataparallel"])
def test_an_smddp_script_runs_on_torch_distributed_and_the_log_says_so(hosts, key):
    script = """
        import os, torch, torch.distributed as dist
        import smdistributed.dataparallel.torch.torch_smddp
        dist.init_process_group(backend="smddp")
        total = torch.tensor(int(os.environ["OMPI_COMM_WORLD_RANK"]) + 1)
        dist.all_reduce(total)
        print(f"sum={total}")
        dist.destroy_process_group()
    """
    assert hosts.run(*hosts.trees(2, {f"sagemaker_{key}_enabled": "true"}, script=script)) == [0, 0]
    assert all("sum=3" in host.log and "on torch.distributed" in host.log for host in hosts.last)


@pytest.mark.parametrize(
    ("hyperparameters", "script", "alternative"),
    [
        ({"sagemaker_training_compiler_enabled": "true"}, "", "Use torch.compile"),
        ({}, "import smdistributed.modelparallel.torch as smp", "Use torch.distributed's FSDP"),
        ({}, "import smdistributed.dataparallel.tensorflow", "Use Horovod"),
    ],
)
def test_a_closed_library_is_refused_with_its_alternative(
    hosts, tree, hyperparameters, script, alternative
):
    assert hosts.run(tree.write(hyperparameters, script=script)) == [255]
    assert alternative in tree.headline


def test_only_the_named_groups_train_and_the_others_are_then_stopped(hosts):
    script = """
        import os, time
        print("place", *map(os.environ.get, ("RANK", "WORLD_SIZE", "MASTER_ADDR")))
        if os.environ["SM_CURRENT_INSTANCE_GROUP"] == "cpu":
            time.sleep(600)
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    sent = TORCH | {"sagemaker_distribution_instance_groups": '["gpu"]'}
    names = [f"127.0.0.{number}" for number in (1, 2, 3)]
    listed = groups(cpu=names[:1], gpu=names[1:])
    trees = hosts.trees(3, sent, script=script, instance_groups=listed, current_group_name="gpu")
    trees[0].write(
        sent, names[0], names, script=script, instance_groups=listed, current_group_name="cpu"
    )
    started = [hosts.start(tree) for tree in trees]
    for host, place in zip(started, ["None None", "0 2", "1 2"], strict=True):
        host.wait_for(f"place {place} 127.0.0.2")
    for tree in trees:
        (tree.code / "go").touch()
    assert [host.wait() for host in started] == [0, 0, 0]

    (trees[1].code / "go").unlink()
    (trees[0].code / "main.py").write_text("raise OSError('the data server broke')")
    assert hosts.run(*trees) == [1, 1, 1]
    assert "the data server broke" in trees[2].headline


def test_an_unknown_group_is_refused(tree):
    sent = {"sagemaker_distribution_instance_groups": '["gpus"]'}
    with pytest.raises(JobError, match="no group 'gpus'; the job has gpu"):
        tree.write(sent, script="", instance_groups=groups(gpu=["algo-1"])).plan()


def test_mpi_options_go_to_mpirun_and_their_exports_to_the_ranks(tree):
    options = json.dumps("-verbose -x A='b c' --NCCL_DEBUG INFO -x INHERITED --mca btl tcp,self")
    sent = MPI | {"sagemaker_mpi_custom_mpi_options": options}
    plan = tree.write(sent, "algo-2", TWO, script="").plan(gpus=2)
    assert plan.program.distribution.mpi_options == ("-verbose", "--mca", "btl", "tcp,self")
    assert (plan.variables["A"], plan.variables["NCCL_DEBUG"]) == ("b c", "INFO")
    assert [worker.variables["RANK"] for worker in plan.workers] == ["2", "3"]


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"sagemaker_mpi_custom_mpi_options": "-np 3"}, "-np would change"),
        ({"sagemaker_mpi_custom_mpi_options": "-x 'A"}, "cannot be split"),
        ({"sagemaker_mpi_num_processes": 9}, "9 processes do not fit"),
        ({"sagemaker_mpi_num_of_processes_per_host": 0}, "from 1 to 1024"),
    ],
)
def test_impossible_mpi_keys_are_refused(tree, sent, message):
    with pytest.raises(JobError, match=message):
        tree.write(MPI | sent, script="").plan()


@pytest.mark.parametrize(
    ("content", "engine"),
    [
        ({"process_count_per_node": 3, "smp": None}, "torch"),
        ({"process_count_per_node": 3, "mpi_additional_options": None}, "mpi"),
    ],
)
def test_the_v3_tuners_file_decides_the_distribution(tree, content, engine):
    write_driver_file(tree.write(hosts=TWO, script=""), content)
    plan = tree.plan()
    assert (plan.program.distribution.engine, plan.world_size) == (engine, 6)
    assert json.loads(plan.variables["SM_DISTRIBUTED_CONFIG"]) == content


def test_the_v3_tuners_smp_is_refused(tree):
    write_driver_file(tree.write(script=""), {"smp": {"hybrid_shard_degree": 2}})
    with pytest.raises(JobError, match="FSDP"):
        tree.plan()


def test_settings_give_json_and_bare_flags(tree):
    sent = {"tags": '["a", 1.10]', "opts": '{"b": true}', "fp16": "true", "no-aug": "False"}
    settings = {"trainshed_json_arguments": "true", "trainshed_bare_flags": "fp16,no_aug"}
    command = tree.write(sent | settings, script="").plan().program.command
    assert command[3:] == ("--fp16", "--opts", '{"b": true}', "--tags", '["a", 1.10]')
    with pytest.raises(JobError, match="'fp16' is in trainshed_bare_flags"):
        tree.write(settings | {"fp16": "half"}, script="").plan()
