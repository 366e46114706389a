"""build.sh and the demo on other machines than this one, with a stand-in for Docker.

Both take their bash, make and tar from PATH, so macOS's versions can be put there.
"""

import os
import re
import shutil
import subprocess

import pytest

from support.hardware import write_program
from support.trees import PROJECT

# As under the containerd store, an image can be run only by a name that the build gave it.
DOCKER = r"""
cd "$(dirname "$0")"
echo "$*" >>calls
case "$*" in
    info*) [ -n "$ENGINE" ] && echo "$ENGINE" ;;
    *ld-linux*) [ -n "$LEVEL" ] && echo "  x86-64-$LEVEL (supported, searched)" ;;
    build*) echo "$*" | sed -n 's/.*--tag \([^ ]*\).*/\1/p' >name ;;
    run*) echo "$*" | grep -qF " $(cat name) sh " && tar -t -f - >job && exit "$SMOKE" ;;
esac
"""


@pytest.fixture
def run(tmp_path):
    write_program(tmp_path / "bin/docker", DOCKER)

    def run(*command, engine="x86_64", level="", smoke=0):
        path = f"{tmp_path}/bin:{os.environ['PATH']}"
        variables = os.environ | {"PATH": path, "ENGINE": engine, "LEVEL": level}
        variables["SMOKE"] = str(smoke)
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        done.calls = (tmp_path / "bin/calls").read_text().splitlines()
        done.verbs = [call.split()[0] for call in done.calls]
        return done

    return run


@pytest.mark.parametrize(("smoke", "verbs"), [(0, ["run", "tag", "rmi"]), (3, ["run", "rmi"])])
def test_the_image_is_tried_under_a_name_that_is_then_removed(run, tmp_path, smoke, verbs):
    done = run(PROJECT / "build.sh", "gpu", "--cuda=12", smoke=smoke)
    assert (done.returncode, done.verbs) == (smoke, ["info", "build", *verbs])
    assert done.calls[-1] == f"rmi {(tmp_path / 'bin/name').read_text().strip()}"
    assert "./code/imports.py" in (tmp_path / "bin/job").read_text().split()


@pytest.mark.parametrize(
    ("level", "framework", "said", "builds"),
    [
        ("v2", "all", "without AVX, which TensorFlow needs", False),
        ("", "torch", "could not run an x86-64 container", False),
        ("v2", "torch", "the build is slow", True),
        ("v3", "all", "the build is slow", True),
    ],
)
def test_an_emulation_that_would_fail_is_refused_first(run, level, framework, said, builds):
    done = run(PROJECT / "build.sh", "gpu", "--framework", framework, engine="aarch64", level=level)
    assert said in done.stderr
    assert (done.returncode == 0, "build" in done.verbs) == (builds, builds)


@pytest.mark.parametrize(("engine", "said"), [("aarch64", "Rosetta"), ("", "needs a Docker")])
def test_a_mac_that_cannot_run_the_demo_is_told_before_any_install(run, tmp_path, engine, said):
    for name in ("Makefile", "build.sh", "pyproject.toml"):
        shutil.copy(PROJECT / name, tmp_path)
    shutil.copytree(PROJECT / "docker/locks", tmp_path / "docker/locks")
    write_program(tmp_path / "bin/uname", "echo Darwin")
    write_program(tmp_path / ".venv/bin/python", "exit 1")
    write_program(tmp_path / ".venv/bin/pip", "touch installed")
    done = run("make", "demo", engine=engine, level="v2")
    assert done.returncode == 2
    assert said in done.stderr
    assert not (tmp_path / "installed").exists()


def test_no_pattern_has_an_empty_alternative_which_macos_rejects():
    patterns = re.findall(r"=~ (\S+)", (PROJECT / "build.sh").read_text())
    assert patterns
    assert [each for each in patterns if re.search(r"(^|[(|])\||\|(\)|$)", each)] == []
