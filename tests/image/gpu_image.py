"""The GPU image, on CPUs. Only `make test-gpu-image` builds it, and names this file."""

import json
import os

import pytest

from support.containers import docker
from support.hardware import A100, write_nvidia_smi
from support.processes import BIN, Logged
from support.trees import PROJECT

IMAGE = os.environ.get("TEST_IMAGE", "trainshed:gpu")
SHORT = {
    "fairseq": "max-update=20",
    "albert": "total_steps=20",
    "faster-rcnn": "max_steps=5",
    "glue": "max_steps=10",
    "layoutlm": "max_steps=10",
    "llm": "max_steps=10",
    "selftest": "seconds=1",
}


def in_image(*command):
    return docker("run", "--rm", "--network=none", IMAGE, *command).stdout


@pytest.mark.parametrize(
    ("framework", "is_cuda"),
    [("torch", "torch.version.cuda"), ("tensorflow", "tensorflow.test.is_built_with_cuda()")],
)
def test_a_script_gets_a_cuda_build_and_a_horovod_with_nccl(network, framework, is_cuda):
    script = f"""
        import {framework}, horovod.{framework} as hvd
        assert {is_cuda} and hvd.nccl_built()
        hvd.init()
        assert hvd.allreduce({framework}.ones(1), op=hvd.Sum).numpy().tolist() == [2]
    """
    trees = network.trees(2, {"sagemaker_mpi_enabled": "true"}, script=script)
    assert network.run(*trees, image=IMAGE, root=True) == [0, 0]
    if len(in_image("ls", "/opt/trainshed/dispatcher/frameworks").split()) > 1:
        assert f"gets the {framework} environment: main.py imports it" in network.last[1].log


@pytest.mark.parametrize("model", SHORT)
def test_a_built_in_model_runs_its_example(tmp_path, model):
    command = [
        BIN / "trainshed",
        "run",
        PROJECT / "examples" / model / "job.yaml",
        "--engine=docker",
    ]
    command += [f"--set=image={IMAGE}", f"--set=hyperparameters.{SHORT[model]}"]
    assert Logged([*command, "--output", tmp_path / "run"], tmp_path / "log").wait() == 0
    assert json.loads((tmp_path / "run/output/results.json").read_text())["step"] > 0


@pytest.mark.parametrize(("model", "framework"), [("selftest", "torch"), ("albert", "tensorflow")])
def test_a_model_does_not_fall_back_to_the_cpu_of_a_gpu_host(network, tree, model, framework):
    tree.write({"trainshed_model": model}, channels={"training": None})
    options = [f"--volume={write_nvidia_smi(tree.root, [A100])}:/usr/bin/nvidia-smi"]
    mounts = {"training": PROJECT / "examples" / "albert" / "data"}
    assert network.start(tree, mounts=mounts, options=options, image=IMAGE).wait() == 255
    assert f"has GPUs, but {framework} cannot use them" in tree.headline


def test_it_asks_for_the_driver_and_keeps_its_own_off_the_library_path():
    variables = dict(line.split("=", 1) for line in in_image("env").splitlines())
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert variables["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility"
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"]
    assert "compat" not in variables["LD_LIBRARY_PATH"]
    assert not [name for name in variables if name.startswith(("FI_", "RDMAV_", "NCCL_"))]
    ask = (
        "from trainshed.contract import gpus, machine; import ctypes; ctypes.CDLL('libcudart.so');"
        "print(gpus.forward_compatibility_problem(machine.Machine.compatibility_folder))"
    )
    # The real library loads, and finds no device here.
    assert "(cuInit: 100)" in in_image("/opt/trainshed/dispatcher/bin/python", "-c", ask)


def test_its_own_driver_is_of_the_last_branch_that_serves_r550_and_r575():
    assert "libcuda.so.590." in in_image("ls", "/opt/trainshed/dispatcher/cuda-compat")


@pytest.mark.parametrize(
    ("framework", "modules"),
    [
        ("torch", "datasets, evaluate, lightning, peft, pytorch_lightning, torchvision, trl"),
        ("tensorflow", "datasets, evaluate, tensorboard, tf_keras"),
    ],
)
def test_what_published_scripts_import_loads(framework, modules):
    python = f"/opt/trainshed/{framework}/bin/python"
    assert in_image(python, "-c", f"import {modules}; print('loaded')") == "loaded\n"


def test_nothing_of_the_build_is_left():
    names = ("nvcc", "cmake", "ccache", "*.whl", "*.deb", "libcudart_static.a", "ssh_host_*")
    patterns = [word for name in names for word in ("-o", "-name", name)][1:]
    found = in_image("find", "/", "-xdev", "-type", "f", "(", *patterns, ")").split()
    assert [path for path in found if not path.startswith("/usr/share/python-wheels")] == []
    assert (
        in_image("sh", "-c", "find /tmp /root/.cache /var/lib/apt/lists /cuda -type f; true") == ""
    )
