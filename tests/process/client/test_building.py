"""What `trainshed build` asks of Docker, which a stand-in records."""

import filecmp
import json
import os
from pathlib import Path

import pytest

import trainshed
from support.hardware import write_program
from support.trees import PROJECT
from trainshed import JobError

DOCKER = r"""
seen=$(dirname "$0")
case $1 in
    info) echo x86_64 ;;
    login) cat >/dev/null ;;
    image) echo '[{"Os": "linux", "Architecture": "amd64"}]' ;;
    run) cat >/dev/null; exit "${SMOKE:-0}" ;;
    build)
        for word; do
            case $word in id=requirements,*) cat "${word#*src=}" >>"$seen/requirements" ;; esac
        done
        rm -rf "$seen/context"; cp -a "$word" "$seen/context" ;;
esac
"""


@pytest.fixture(autouse=True)
def seen(tmp_path, monkeypatch, write):
    write_program(tmp_path / "bin/docker", DOCKER)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    write({"src/main.py": "import keras"})
    return tmp_path / "bin"


def job(**keys):
    return {"name": "mine", "script": "main.py", "source": "src", **keys}


def test_docker_gets_what_a_checkout_would_give_it(seen, command):
    assert json.loads(command("build", "--json").stdout) == [{"image": "trainshed:cpu", "uris": []}]
    context = seen / "context"
    for name in ("docker", "entrypoints", "trainshed/supervise", "trainshed/launchers"):
        for path in (PROJECT / name).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                copy = context / path.relative_to(PROJECT)
                assert filecmp.cmp(path, copy, shallow=False)
                assert os.access(path, os.X_OK) == os.access(copy, os.X_OK), path
    assert (context / "Dockerfile.cpu").read_text() == (PROJECT / "Dockerfile.cpu").read_text()


def test_requirements_stay_out_of_the_image_that_other_projects_share(seen, write, capsys):
    listed = "one==1\n-r more/b.txt # too\n-e .\nown @ file:///own\n"
    write({"src/requirements.txt": listed, "src/more/b.txt": "two>=2\n"})
    images = [each.image for each in trainshed.build(job())]
    assert images == ["trainshed:cpu", "trainshed:cpu-for-mine"]
    assert (seen / "requirements").read_text() == "one==1\ntwo>=2\n"
    assert "set `image: trainshed:cpu-for-mine`" in capsys.readouterr().err
    assert [each.image for each in trainshed.build(job(image=images[1]))] == images[1:]


def test_a_push_sends_the_image_that_submit_will_name(account):
    image = "trainshed:gpu-torch-cuda12-for-mine"
    options = {"image": image, "instance_type": "ml.g5.xlarge", "region": "eu-west-1"}
    ((name, (uri, fixed)),) = trainshed.build(job(sagemaker=options), push=True)
    request = trainshed.request(job(sagemaker=options))
    assert (name, uri) == (image, request["AlgorithmSpecification"]["TrainingImage"])
    assert len(fixed.removeprefix(f"{uri}-")) == 12


@pytest.mark.parametrize(
    ("target", "options", "problem"),
    [
        (job(image="python:3.12"), {}, "not one of trainshed's images"),
        (job(), {"framework": "torch"}, "With --framework=torch, it would not be"),
        (job(image="trainshed:gpu"), {}, "Name the image trainshed:gpu-tensorflow"),
        (job(), {"requirements": "circle.txt"}, "circle.txt includes itself"),
        (job(), {"requirements": "absent.txt"}, "cannot be read: .*absent.txt"),
        ("gpu", {"cuda": "11"}, "has failed"),
        ("cpu", {"project": "a b"}, "has failed"),
    ],
)
def test_a_refusal_comes_before_any_build(seen, write, target, options, problem):
    write({"src/requirements.txt": "one", "circle.txt": "-r circle.txt"})
    with pytest.raises(JobError, match=problem):
        trainshed.build(target, **options)
    assert not Path(seen, "context").exists()


def test_an_image_whose_trial_job_fails_is_a_failed_build(monkeypatch):
    monkeypatch.setenv("SMOKE", "3")
    with pytest.raises(JobError, match="has failed"):
        trainshed.build("cpu")
