"""Fits the workers' CUDA build to the host's GPUs, driver and network, or refuses the job."""

import os
from collections.abc import Mapping
from pathlib import Path

from ..contract.errors import JobError
from ..contract.gpus import CudaBuild, Gpu, forward_compatibility_problem, read_cuda_build
from ..contract.job import Job
from ..contract.machine import Machine
from .distribution import WarningNote
from .program import Program

_LEAST_DRIVER = {12: 525, 13: 580}
"""For each major version of CUDA, whose minor versions are compatible."""
_V100 = 70
_GPU_INSTANCES = ("ml.g", "ml.p", "local_gpu")
_OFF_SWITCH = "trainshed_gpu_check=false starts the job anyway."


def fit_hardware(job: Job, machine: Machine, program: Program) -> tuple[dict[str, str], list[str]]:
    """The variables that the workers need for it, and notes for the log."""
    environment = {**job.environment, **program.variables}
    build = read_cuda_build(program.python)
    folders, notes = [], _harmful_to_efa(environment) if machine.efa_devices else []
    if machine.gpu_details.visible:
        hosts = program.team.hosts
        if job.settings.require_efa and len(hosts) > 1 and job.cluster.current_host in hosts:
            _require_efa(machine, environment)
        notes.insert(0, _describe(machine))
        if not build and machine.frameworks:
            warning = "this image's frameworks cannot use GPUs. Use `trainshed build gpu`."
            notes.append(WarningNote(warning))
    try:
        _check_driver(job, machine, has_cuda_build=build is not None)
        if build and needs_forward_compatibility(machine, build):
            folders.append(machine.compatibility_folder)
            notes.append(
                f"The driver is too old for CUDA {build.cuda}: using forward compatibility."
            )
    except JobError as error:
        if job.settings.gpu_check:
            raise JobError(f"{error} {_OFF_SWITCH}") from None
        notes.append(WarningNote(str(error)))
    if not build:
        return {}, notes
    # With this environment's libcudart.so, which AWS's NCCL plugin opens.
    folders.append(Path(program.python).parent.parent / "lib" / "cuda")
    search_path = [*map(str, folders), *environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, dict.fromkeys(search_path)))}, notes


def needs_forward_compatibility(machine: Machine, build: CudaBuild) -> bool:
    """Refuses GPUs and drivers on which the build cannot run at all."""
    _check_kernels(machine, build)
    return _needs_newer_driver(machine, build)


def nccl_log_is_readable(environment: Mapping[str, str]) -> bool:
    """Whether the job's own variables leave `train` a way to see which network NCCL takes."""
    level = environment.get("NCCL_DEBUG", "INFO").upper()
    return level in ("INFO", "TRACE") and "NCCL_DEBUG_FILE" not in environment


def _describe(machine: Machine) -> str:
    visible = machine.gpu_details.visible
    kinds = ", ".join(f"{visible.count(gpu)} x {_name(gpu)}" for gpu in dict.fromkeys(visible))
    return (
        f"GPUs: {kinds}, with driver {machine.gpu_details.driver}. "
        f"EFA devices: {len(machine.efa_devices)}."
    )


def _name(gpu: Gpu) -> str:
    return f"{gpu.name} (sm_{gpu.capability})" if gpu.capability else gpu.name


def _check_driver(job: Job, machine: Machine, has_cuda_build: bool) -> None:
    """SageMaker checks a host's GPUs, and replaces it, only after the job has failed."""
    gpus, instance_type = machine.gpu_details, str(job.cluster.config.get("current_instance_type"))
    if not gpus.problem:
        return
    is_gpu_instance = instance_type.startswith(_GPU_INSTANCES)
    if gpus.are_missing and is_gpu_instance:
        fault = f"The GPUs of this {instance_type} are gone"
    elif not gpus.are_missing and (is_gpu_instance or has_cuda_build):
        fault = "The GPU driver does not work"
    else:
        return
    raise JobError(
        f"{fault}: nvidia-smi says {gpus.problem!r}.\n"
        "The job would train on the CPU. Start it again, to get another host."
    )


def _check_kernels(machine: Machine, build: CudaBuild) -> None:
    for gpu in machine.gpu_details.visible:
        if gpu.capability and not build.runs_on(gpu.capability):
            remedy = (
                "Use `trainshed build gpu --cuda 12`, or a newer instance type."
                if gpu.capability == _V100
                else "Use an instance type with one of those."
            )
            raise JobError(
                f"This image's {build.framework} has no kernels for the {_name(gpu)}.\n"
                f"It has {', '.join(f'sm_{each}' for each in build.binaries)}. {remedy}"
            )


def _needs_newer_driver(machine: Machine, build: CudaBuild) -> bool:
    """Refuses, if the image's own cannot serve."""
    driver, least = machine.gpu_details.driver, _LEAST_DRIVER[build.cuda]
    branch = driver.partition(".")[0]
    if not machine.gpu_details.visible or not branch.isdecimal() or int(branch) >= least:
        return False
    too_old = (
        f"The host's NVIDIA driver {driver} is too old for CUDA {build.cuda}, which needs {least}"
    )
    if int(branch) < min(_LEAST_DRIVER.values()):  # Forward compatibility serves none of these.
        raise JobError(f"{too_old}.\nUse a host with a newer driver.")
    if problem := forward_compatibility_problem(machine.compatibility_folder):
        raise JobError(
            f"{too_old}, and {problem}.\nUse `trainshed build gpu --cuda 12`, or a newer driver."
        )
    return True


def _require_efa(machine: Machine, environment: Mapping[str, str]) -> None:
    if not machine.efa_devices:
        raise JobError(
            "trainshed_require_efa: this host has no EFA device.\nUse an instance type to which "
            "SageMaker gives one, such as ml.p4d.24xlarge, and run the job in a VPC."
        )
    if not nccl_log_is_readable(environment):
        raise JobError(
            "trainshed_require_efa needs NCCL's log. Leave NCCL_DEBUG_FILE unset, and NCCL_DEBUG "
            "unset or INFO."
        )


def _harmful_to_efa(environment: Mapping[str, str]) -> list[str]:
    return [
        WarningNote(f"the job sets {name}, which AWS advises against with EFA.")
        for name in sorted(environment)
        if name.startswith("RDMAV_") or name in ("NCCL_PROTO", "NCCL_ALGO")
    ]
