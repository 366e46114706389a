"""Which environment a job gets, in an image that has one for each framework."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.hardware import (
    TENSORFLOW,
    TORCH_13,
    V100,
    write_environment,
    write_nvidia_smi,
    write_program,
)
from support.trees import PROJECT
from trainshed.contract.code import find_entry
from trainshed.contract.imports import implied_frameworks


@pytest.mark.parametrize(
    ("script", "files", "implied"),
    [
        ("a.py", {"a.py": "import os, tensorflow as tf"}, {"tensorflow": "a.py"}),
        ("a.py", {"a.py": "\ufefffrom keras import layers\r\n"}, {"tensorflow": "a.py"}),
        ("a.py", {"a.py": "def f():\n\timport horovod.torch as hvd"}, {"torch": "a.py"}),
        ("a.py", {"a.py": "from horovod import tensorflow as hvd"}, {"tensorflow": "a.py"}),
        ("a.py", {"a.py": "# import torch\nimport numpy", "b.py": "import torch"}, {}),
        ("a.py", {"a.py": "import torch, b", "b.py": "import tensorflow"}, {"torch": "a.py"}),
        ("a.py", {"a.py": "import torch\nimport keras"}, {"torch": "a.py", "tensorflow": "a.py"}),
        (
            "ci/a.py",
            {
                "ci/a.py": "from nets import (\n    one,\n    two,\n)",
                "nets/two.py": "import a\nfrom .deep.er import x",
                "nets/deep/er.py": "import tensorflow.keras",
            },
            {"tensorflow": "nets/deep/er.py"},
        ),
        (
            "run.sh",
            {"run.sh": "python x/b.py", "x/b.py": "import tf_keras"},
            {"tensorflow": "x/b.py"},
        ),
        (
            "p.main",
            {"setup.py": "", "src/p/main.py": "import keras"},
            {"tensorflow": "src/p/main.py"},
        ),
    ],
)
def test_the_imports_nearest_to_the_entry_point_decide(tmp_path, script, files, implied):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert implied_frameworks(tmp_path, find_entry(tmp_path, script)) == implied


@pytest.fixture(scope="module")
def dispatcher(tmp_path_factory):
    """Laid out as the GPU image is. Each framework's Python only says that it was called."""
    root = tmp_path_factory.mktemp("image")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "dispatcher"], check=True)
    packages = next((root / "dispatcher").glob("lib/*/site-packages"))
    (packages / "trainshed").symlink_to(PROJECT / "trainshed")
    (packages / "trainshed_models").symlink_to(PROJECT / "entrypoints")
    (root / "dispatcher/frameworks").mkdir()
    for build in (TORCH_13, TENSORFLOW):
        name = build["framework"]
        write_program(
            write_environment(root / name, build) / "bin/python", f'echo "{name} runs $*"'
        )
        (root / "dispatcher/frameworks" / name).symlink_to(root / name)
    return root / "dispatcher/bin/python"


@pytest.mark.parametrize(
    ("script", "sent", "framework", "why"),
    [
        ("import tensorflow", {}, "tensorflow", "main.py imports it"),
        (
            "import tensorflow",
            {"trainshed_framework": "torch"},
            "torch",
            "trainshed_framework says so",
        ),
        ("import sklearn", {}, "torch", "its code imports neither framework"),
    ],
)
def test_the_script_and_its_requirements_get_one_environment(
    hosts, tree, dispatcher, script, sent, framework, why
):
    (tree.write(sent, script=script).code / "requirements.txt").write_text("six")
    host = hosts.start(tree, dispatcher)
    assert host.wait() == 0
    assert f"The script gets the {framework} environment: {why}" in host.log
    assert f"{framework} runs -m pip install" in host.log
    command = json.loads(tree.record("algo-1").read_text())["plan"]["command"]
    assert Path(command[0]).parts[-3] == framework


@pytest.mark.parametrize(("script", "exit_code"), [("import tensorflow", 0), ("import torch", 255)])
def test_a_v100_is_judged_by_the_environment_that_the_script_gets(
    hosts, tree, dispatcher, tmp_path, script, exit_code
):
    folder = write_nvidia_smi(tmp_path, [V100]).parent
    host = hosts.start(tree.write(script=script), dispatcher, PATH=f"{folder}:/usr/bin:/bin")
    assert host.wait() == exit_code
    assert ("has no kernels for the Tesla V100" in host.log) == bool(exit_code)
    assert (" runs " in host.log) != bool(exit_code)
