"""Stand-ins for what only a GPU host has: nvidia-smi, a driver's library, and EFA in sysfs."""

import json
import subprocess
from pathlib import Path

A100, V100 = ("8.0", "NVIDIA A100-SXM4-40GB"), ("7.0", "Tesla V100-SXM2-16GB")
TORCH_13 = {"framework": "torch", "cuda": 13, "binaries": [75, 80, 86, 90, 100, 120], "ptx": []}
TENSORFLOW = {"framework": "tensorflow", "cuda": 12, "binaries": [60, 70, 80, 89, 90], "ptx": [90]}


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def write_nvidia_smi(folder, gpus, driver="580.95.05"):
    """Like the real one, it knows no compute_cap before driver 510."""

    def answer(third_column):
        rows = (f"GPU-{n}ab, {driver}, {third_column(n)}, {gpu[1]}" for n, gpu in enumerate(gpus))
        return "printf '%s\\n' " + " ".join(f"'{row}'" for row in rows)

    refusal = """echo 'Field "compute_cap" is not a valid field to query.'; exit 2"""
    capable = answer(lambda n: gpus[n][0]) if driver >= "510" else refusal
    cases = f"case $1 in *compute_cap*) {capable};; *) {answer(str)};; esac"
    return write_program(folder / "nvidia-smi", cases)


def write_environment(folder, build):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cuda.json").write_text(json.dumps({"format": 1, **build}))
    return folder


def write_libcuda(folder, answer):
    """One whose cuInit gives that answer."""
    folder.mkdir()
    source = f"int cuInit(unsigned flags) {{ return {answer}; }}"
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


def write_infiniband(sysfs, name, vendor="0x1d0f", device="0xefa1", **counters):
    folder = sysfs / "class" / "infiniband" / name
    files = {"device/vendor": vendor, "device/device": device}
    files |= {f"ports/1/hw_counters/{counter}": value for counter, value in counters.items()}
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{content}\n")
    return folder


def write_nvml(folder):
    source = Path(__file__).with_name("nvml.c")
    command = ["gcc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, check=True)
    return folder
