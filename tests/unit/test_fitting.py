"""What the plan makes of a script's code: its launchers, its use of MPI, its strategy."""

import json
import textwrap

import pytest

from trainshed.contract.code import find_entry
from trainshed.contract.job import read_job
from trainshed.contract.machine import Machine
from trainshed.dispatch.plan import make_plan

TORCH = {"sagemaker_torch_distributed_enabled": "true"}
SERVERS = {"sagemaker_parameter_server_enabled": "true"}
RUNS = "import os, subprocess, sys\n"


def plan_of(tree, files, sent=TORCH, host="algo-1", environment=None):
    """The first file is the entry point. Each of the two hosts has four GPUs."""
    script = next(iter(files))
    tree.write(sent | {"sagemaker_program": script}, host, ["algo-1", "algo-2"])
    for name, text in files.items():
        (tree.code / name).parent.mkdir(parents=True, exist_ok=True)
        (tree.code / name).write_text(textwrap.dedent(text))
    machine = Machine(8, 4, ("lo", "eth0"), "/env/bin/python")
    return make_plan(read_job(tree, environment or {}), machine, find_entry(tree.code, script))


def warnings_of(plan):
    return "\n".join(note for note in plan.notes if note.startswith("Warning: "))


@pytest.mark.parametrize(
    "files",
    [
        {"run.sh": "cd src && A=1 exec torchrun \\\n --nnodes 2 fit.py"},
        {"run.sh": "python -u -m torch.distributed.run --nnodes=2 fit.py"},
        {"run.sh": 'CMD="accelerate launch fit.py"\n$CMD'},
        {"run.sh": "deepspeed --num_nodes 2 --no_ssh fit.py"},
        {"run.sh": "bash $HERE/bin/go.sh", "bin/go.sh": "uv run torchrun $ARGUMENTS fit.py"},
        {"main.py": RUNS + "subprocess.run(['accelerate', 'launch'] + sys.argv[1:])"},
        {"main.py": RUNS + "subprocess.run([sys.executable, '-m', 'torch.distributed.run', *a])"},
        {"main.py": RUNS + "sys.exit(os.system(f'''\n  torchrun {options} fit.py'''))"},
        {"main.py": RUNS + "os.system('sh ./go.sh')", "go.sh": "torchrun fit.py"},
    ],
)
def test_a_launcher_is_started_once_on_each_host_and_has_the_port(tree, files):
    plan = plan_of(tree, files)
    (worker,) = plan.workers
    assert worker.variables["TORCHELASTIC_USE_AGENT_STORE"] == "False"
    assert (plan.services, warnings_of(plan)) == ((), "")


@pytest.mark.parametrize(
    "files",
    [
        {"run.sh": "# torchrun fit.py\necho torchrun fit.py\npython fit.py --deepspeed ds.json"},
        {"run.sh": "pip install accelerate deepspeed -q\npython fit.py --strategy=deepspeed --x"},
        {"main.py": '"""Usage:\ntorchrun --nproc_per_node 8 main.py"""\n' + RUNS},
        {"main.py": RUNS + "print('torchrun main.py')\nraise OSError('torchrun main.py')"},
        {"main.py": RUNS + "subprocess.run(['pip', 'install', *['deepspeed']])"},
        {"main.py": RUNS + "KINDS = ['deepspeed', 'fsdp']"},
        {"main.py": RUNS + "this is not Python \0"},
    ],
)
def test_a_mention_of_a_launcher_changes_nothing(tree, files):
    plan = plan_of(tree, files)
    assert len(plan.workers) == 4
    assert [service.name for service in plan.services] == ["store"]
    assert not warnings_of(plan)


@pytest.mark.parametrize(
    ("shell", "sent", "processes", "warning"),
    [
        ("torchrun fit.py", {"trainshed_processes_per_host": 3}, 3, "runs it 3 times"),
        ('[ -z "$RANK" ] && exec torchrun --no-python $0', {}, 4, "runs it 4 times"),
        ("torchrun --standalone fit.py", {}, 1, "a model of its own"),
        ("accelerate launch --num_processes 1 fit.py", {}, 4, "runs it 4 times"),
        ("deepspeed fit.py", {}, 1, "a model of its own"),
    ],
)
def test_a_launcher_that_cannot_be_fitted_is_warned_of(tree, shell, sent, processes, warning):
    plan = plan_of(tree, {"run.sh": shell}, TORCH | sent)
    assert len(plan.workers) == processes
    assert warning in warnings_of(plan)


def test_a_bare_torchrun_is_told_of_the_hosts_and_the_gpus(tree):
    variables = plan_of(tree, {"run.sh": "torchrun fit.py"}, host="algo-2").variables
    told = [variables[f"PET_{name}"] for name in ("NNODES", "NODE_RANK", "NPROC_PER_NODE")]
    assert told == ["2", "1", "4"]


@pytest.mark.parametrize(
    ("shell", "environment"),
    [
        (". /other/bin/activate\npython fit.py", {}),
        ("pip install torch==2.1\npython fit.py", {}),
        ("python fit.py", {"TORCHELASTIC_USE_AGENT_STORE": "False"}),
    ],
)
def test_rank_0_keeps_the_store_if_torch_may_differ_or_the_job_says_so(tree, shell, environment):
    plan = plan_of(tree, {"run.sh": shell}, environment=environment)
    assert plan.services == ()
    assert plan.workers[0].variables["TORCHELASTIC_USE_AGENT_STORE"] == "False"


@pytest.mark.parametrize(
    ("helper", "has_mpirun", "engine"),
    [
        ("def f():\n    from mpi4py import MPI", True, "mpi"),
        ("import horovod.torch", False, "torch"),
        ("import torch", True, "torch"),
    ],
)
def test_pytorchddp_uses_mpirun_for_code_that_needs_it(tree, tmp_path, helper, has_mpirun, engine):
    if has_mpirun:
        (tmp_path / "mpirun").touch(0o755)
    files = {"main.py": "import helper", "helper.py": helper}
    sent = {"sagemaker_pytorch_ddp_enabled": "true"}
    plan = plan_of(tree, files, sent, environment={"PATH": str(tmp_path)})
    assert plan.program.distribution.engine == engine


@pytest.mark.parametrize(
    ("options", "environment", "included"),
    [
        ("", {}, {"btl", "oob"}),
        ("-mca btl_tcp_if_exclude lo", {}, {"oob"}),
        ("--mca oob_tcp_if_exclude lo -x OMPI_MCA_btl_tcp_if_exclude=lo", {}, set()),
        ("", {"OMPI_MCA_oob_tcp_if_exclude": "lo"}, {"btl"}),
    ],
)
def test_interfaces_are_not_included_where_the_job_excludes_some(
    tree, options, environment, included
):
    sent = {"sagemaker_mpi_enabled": "true", "sagemaker_mpi_custom_mpi_options": options}
    names = plan_of(tree, {"main.py": ""}, sent, environment=environment).variables
    assert {name.split("_")[2] for name in names if name.endswith("_if_include")} == included


@pytest.mark.parametrize(
    ("code", "first", "is_waited_for", "program"),
    [
        ("tf.distribute.Server(cluster)", "master", True, "main.py"),
        ("tf.estimator.RunConfig(ParameterServerStrategy())", "master", True, "main.py"),
        ("ParameterServerStrategy(resolver)", "chief", False, "parameter_server.py"),
        ("tf.distribute.Server(c); ParameterServerStrategy(r)", "chief", False, "main.py"),
        (
            "c['chief'] = c.pop('master'); Server(c); ParameterServerStrategy",
            "master",
            False,
            "main.py",
        ),
    ],
)
def test_the_first_task_is_named_as_the_code_expects(tree, code, first, is_waited_for, program):
    plan = plan_of(tree, {"main.py": code}, SERVERS, "algo-2")
    for process in (*plan.workers, *plan.services):
        assert json.loads(process.variables["TF_CONFIG"])["cluster"][first] == ["algo-1:2222"]
    assert plan.trains == is_waited_for
    assert plan.program.command[-1].endswith(program)
