"""Finding GPUs and EFA, and what is refused before any worker starts."""

import os

import pytest

from support.hardware import (
    A100,
    TENSORFLOW,
    TORCH_13,
    V100,
    write_environment,
    write_infiniband,
    write_libcuda,
    write_nvidia_smi,
    write_program,
)
from trainshed.contract.efa import find_efa_devices, read_counters
from trainshed.contract.errors import JobError
from trainshed.contract.gpus import CudaBuild, Gpu, find_gpus

SELFTEST = {"trainshed_model": "selftest"}
TWO = ["algo-1", "algo-2"]


@pytest.fixture
def plan(tree, tmp_path):
    """Plans the selftest in a GPU image, on a host whose nvidia-smi gives these answers."""

    def plan(gpus, driver="580.95.05", sent=None, hosts=None, environment=None, **machine):
        if gpus:
            write_nvidia_smi(tmp_path, gpus, driver)
        found = find_gpus({"PATH": str(tmp_path), **(environment or {})})
        machine.setdefault("frameworks", {"torch": write_environment(tmp_path / "torch", TORCH_13)})
        tree.write(SELFTEST | (sent or {}), hosts=hosts)
        return tree.plan(environment, gpus=len(found.visible), gpu_details=found, **machine)

    return plan


@pytest.mark.parametrize(
    ("chosen", "capabilities"),
    [(None, [80, 70, 80]), ("1,0", [70, 80]), ("", []), ("-1", []), ("1,7,0", [70]),
     ("GPU-1a, GPU-9", [70]), ("MIG-x", [80])],
)  # fmt: skip
def test_gpus_are_seen_as_cuda_would(tmp_path, chosen, capabilities):
    write_nvidia_smi(tmp_path, [A100, V100, A100])
    variables = {} if chosen is None else {"CUDA_VISIBLE_DEVICES": chosen}
    found = find_gpus({"PATH": str(tmp_path), **variables})
    assert [gpu.capability for gpu in found.visible] == capabilities


def test_a_driver_that_cannot_name_the_capability_still_lists_its_gpus(tmp_path):
    write_nvidia_smi(tmp_path, [V100], "470.57.02")
    assert find_gpus({"PATH": str(tmp_path)})[:2] == ((Gpu(V100[1], None),), "470.57.02")


@pytest.mark.parametrize(
    ("build", "runs", "does_not"),
    [(TORCH_13, [75, 89, 103, 121], [70, 61, 110, 130]), (TENSORFLOW, [70, 75, 120], [37, 52])],
)
def test_a_binary_serves_its_generation_and_ptx_all_later_ones(build, runs, does_not):
    assert list(filter(CudaBuild(**build).runs_on, runs + does_not)) == runs


def test_a_rank_is_planned_for_each_visible_gpu_with_no_obsolete_variable(plan, tmp_path):
    efa = (write_infiniband(tmp_path, "rdmap16s27"),)
    chosen = {"CUDA_VISIBLE_DEVICES": "3,1", "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}
    planned = plan([V100, A100, V100, A100], hosts=TWO, environment=chosen, efa_devices=efa)
    assert [worker.variables["LOCAL_RANK"] for worker in planned.workers] == ["0", "1"]
    assert planned.notes == (
        f"GPUs: 2 x {A100[1]} (sm_80), with driver 580.95.05. EFA devices: 1.",
    )
    variables = planned.variables
    assert variables["LD_LIBRARY_PATH"] == f"{tmp_path}/torch/lib/cuda:/usr/local/nvidia/lib64"
    assert variables["NCCL_SOCKET_IFNAME"] == variables["GLOO_SOCKET_IFNAME"] == "eth0"
    named = {name for name in variables if name.startswith(("FI_", "RDMAV_", "NCCL_", "CUDA_"))}
    assert named == {"NCCL_DEBUG", "NCCL_SOCKET_IFNAME"}
    harmful = plan([A100], environment={"RDMAV_FORK_SAFE": "1"}, efa_devices=efa)
    assert "RDMAV_FORK_SAFE, which AWS advises against" in harmful.notes[-1]


def test_a_gpu_without_kernels_is_refused_unless_the_check_is_off(plan):
    with pytest.raises(JobError, match=r"(?s)no kernels for the Tesla V100.*sm_75.*--cuda 12"):
        plan([V100])
    assert "no kernels" in plan([V100], sent={"trainshed_gpu_check": "false"}).notes[-1]


def test_forward_compatibility_serves_only_a_driver_that_is_too_old(plan, tmp_path):
    working = write_libcuda(tmp_path / "working", 0)

    def first_library_folder(driver):
        variables = plan([A100], driver, compatibility_folder=working).variables
        return variables["LD_LIBRARY_PATH"].split(":")[0]

    assert first_library_folder("535.183.01") == str(working)
    assert first_library_folder("580.65.06") != str(working)


def test_a_driver_that_stays_too_old_is_refused(plan, tmp_path):
    failing = write_libcuda(tmp_path / "failing", 803)
    with pytest.raises(JobError, match=r"(?s)565.57.01 is too old for CUDA 13.*803.*--cuda 12"):
        plan([A100], "565.57.01", compatibility_folder=failing)


@pytest.mark.parametrize("build", [TORCH_13, TORCH_13 | {"cuda": 12}])
def test_forward_compatibility_is_not_tried_where_it_cannot_serve(plan, tmp_path, build):
    machine = {
        "frameworks": {"torch": write_environment(tmp_path / "other", build)},
        "compatibility_folder": write_libcuda(tmp_path / "working", 0),
    }
    with pytest.raises(JobError, match=r"470.57.02 is too old .*\d\.\nUse a host with a newer"):
        plan([A100], "470.57.02", **machine)


def test_a_broken_driver_is_refused_but_a_host_without_gpus_is_not(plan, tmp_path):
    write_program(tmp_path / "nvidia-smi", "echo 'No devices were found'; exit 6")
    assert plan(None).world_size == 1
    write_program(tmp_path / "nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    with pytest.raises(JobError, match=r"driver does not work.*version mismatch"):
        plan(None)


@pytest.mark.parametrize("answer", ["echo 'No devices were found'; exit 6", "exit 0"])
@pytest.mark.parametrize("script", [None, "import torch"], ids=["our image", "the user's own"])
def test_a_gpu_instance_without_its_gpus_is_refused(tree, tmp_path, answer, script):
    found = find_gpus({"PATH": str(write_program(tmp_path / "nvidia-smi", answer).parent)})
    ours = {} if script else {"torch": write_environment(tmp_path / "torch", TORCH_13)}

    def plan_on(instance_type):
        tree.write({} if script else SELFTEST, script=script, current_instance_type=instance_type)
        return tree.plan(gpu_details=found, frameworks=ours)

    with pytest.raises(JobError, match=r"GPUs of this ml\.g5\.xlarge are gone.*No devices"):
        plan_on("ml.g5.xlarge")
    assert plan_on("ml.c5.xlarge").world_size == 1


def test_the_cpu_image_warns_on_a_gpu_host(plan, tmp_path):
    assert "cannot use GPUs" in plan([A100], frameworks={"torch": tmp_path / "cpu"}).notes[-1]


def test_efa_is_found_by_its_pci_ids_and_its_counters_are_summed(tmp_path):
    write_infiniband(tmp_path, "efa_0", tx_bytes=5, rx_bytes=1)
    write_infiniband(tmp_path, "rdmap16s27", device="0xefa2", tx_bytes=7)
    write_infiniband(tmp_path, "mlx5_0", "0x15b3", "0x101b", tx_bytes=100)
    write_infiniband(tmp_path, "efa_fake", device="0xec20")
    devices = find_efa_devices(tmp_path)
    assert [device.name for device in devices] == ["efa_0", "rdmap16s27"]
    assert [read_counters(devices)[name] for name in ("tx_bytes", "rx_bytes")] == [12, 1]


def test_require_efa_refuses_what_it_could_not_enforce(plan, tmp_path):
    required = {"sent": {"trainshed_require_efa": "true"}, "hosts": TWO}
    with pytest.raises(JobError, match="has no EFA device"):
        plan([A100], **required)
    efa = (write_infiniband(tmp_path, "efa_0"),)
    with pytest.raises(JobError, match="needs NCCL's log"):
        plan([A100], environment={"NCCL_DEBUG": "WARN"}, efa_devices=efa, **required)


def test_unequal_gpu_counts_end_every_host_before_any_worker_starts(hosts, tmp_path):
    sent = {"sagemaker_torch_distributed_enabled": "true", "trainshed_processes_per_host": 1}
    trees = hosts.trees(2, sent, script="open('started', 'w')")
    started = []
    for tree, count in zip(trees, (8, 7), strict=True):
        folder = write_nvidia_smi(tmp_path / str(count), [A100] * count).parent
        started.append(hosts.start(tree, PATH=f"{folder}:{os.environ['PATH']}"))
    assert [host.wait() for host in started] == [255, 255]
    assert "different numbers of GPUs: 8 on 127.0.0.1, 7 on 127.0.0.2" in trees[1].headline
    assert not any((tree.code / "started").exists() for tree in trees)
