"""build.sh's arguments, and its push to stand-ins for ECR."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest

from support.containers import IMAGE, docker
from support.hardware import write_program
from support.registry import Registry
from support.trees import PROJECT

NO_CREDENTIALS = {
    **{name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name},
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_CONFIG_FILE": os.devnull,
}
# Python and the dispatcher alone, since compressing the whole image would take minutes.
SMALL_IMAGE = f"""
FROM {IMAGE} AS whole
RUN mkdir -p /small/tmp && cp -a --parents /bin /lib /lib64 /usr/lib64 /usr/bin/python3* \\
    /usr/bin/sh /usr/bin/dash /usr/lib/python3.11 /opt/trainshed/bin /opt/trainshed/lib \\
    /opt/trainshed/dispatcher/bin/python* /opt/trainshed/dispatcher/pyvenv.cfg \\
    /opt/trainshed/dispatcher/lib/python3.11/site-packages/trainshed.pth /small \\
    && ldd /usr/bin/python3 /usr/bin/tar /usr/lib/python3.11/lib-dynload/_ctypes.* \\
        | grep -o '=> /[^ ]*' | cut -c4- | sed s,^,/usr, | xargs cp -L --parents -t /small \\
            /usr/bin/tar /usr/bin/mkdir /usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2
FROM scratch
COPY --from=whole /small /
ENV PATH=/opt/trainshed/bin:/usr/bin
CMD ["train"]
"""


def build(*arguments, project=PROJECT, **options):
    options.setdefault("env", NO_CREDENTIALS)
    return subprocess.run(
        [project / "build.sh", *arguments], capture_output=True, text=True, **options
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--help", "--requirements FILE"),
        (
            "gpu --dry-run",
            r"CUDA=13 .*EFA_URL=https://efa-installer.amazonaws.com/.*-1\.51\.0\.tar.*SHA256=8399",
        ),
        ("gpu --dry-run --efa-url=http://mirror/a?b=c", r"EFA_URL=http://mirror/a\\\?b=c "),
        (
            "gpu --dry-run --no-efa --cuda 12 --framework torch",
            "(?s)EFA_URL= .*trainshed:gpu-torch-cuda12",
        ),
        (f"gpu --dry-run --efa-url=x --efa-sha256={'a' * 64}", "EFA_SHA256=a{64} "),
        ("gpu --dry-run --framework tensorflow", "(?s)CUDA=12 .*trainshed:gpu-tensorflow\\."),
        ("cpu --dry-run --push --repository mine", "(?s)linux/amd64.*repository mine, as: cpu"),
    ],
)
def test_help_and_a_dry_run_need_no_credentials_and_no_docker(tmp_path, arguments, expected):
    write_program(tmp_path / "docker", "exit 9")
    done = build(*arguments.split(), env=NO_CREDENTIALS | {"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert done.returncode == 0
    assert re.search(expected, done.stdout)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gpu --cuda 11", "13 or 12"),
        ("gpu --cuda", "--cuda needs a value"),
        ("cpu --no-efa", "for the gpu image"),
        ("gpu --no-efa --efa-url x", "disagree"),
        ("gpu --efa-url x --efa-sha256 abc", "64 hexadecimal digits"),
        ("cpu --region cn-north-1", "needs --push"),
        ("cpu --requirements absent.txt", "no file absent.txt"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    done = build(*arguments.split())
    assert done.returncode == 2
    assert cause in done.stderr


@pytest.fixture
def push_script():
    spec = importlib.util.spec_from_file_location("push", PROJECT / "docker" / "push.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("region", ["eu-west-1", "cn-north-1", "us-gov-west-1"])
def test_the_repository_is_made_once_in_the_regions_own_registry(
    push_script, moto, monkeypatch, capsys, region
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.url)
    uris = {push_script.open_repository("regional", region)[0] for _ in range(2)}
    assert [uri.startswith(f"123456789012.dkr.ecr.{region}.") for uri in uris] == [True]
    assert capsys.readouterr().err.count("Created the repository") == 1


def test_a_push_goes_to_the_region_in_which_submit_looks(push_script, moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.url)
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert ".eu-north-1." in push_script.open_repository("by-variable", "")[0]
    assert ".eu-west-2." in push_script.open_repository("by-variable", "eu-west-2")[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"Architecture": "arm64"}, "linux/arm64"),
        ({"Descriptor": {"mediaType": "oci"}}, "manifest is oci"),
    ],
)
def test_an_image_that_sagemaker_would_refuse_is_not_pushed(push_script, change, cause):
    with pytest.raises(SystemExit, match=cause):
        push_script.check_image({"Os": "linux", "Architecture": "amd64"} | change)


@pytest.mark.container
def test_missing_credentials_end_a_push_before_the_build():
    done = build("cpu", "--push", "--registry=127.0.0.1:9")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch("The image cannot be pushed: there are no AWS credentials.*\n", done.stderr)


@pytest.fixture
def registry(tmp_path, moto):
    registry = Registry(tmp_path, moto)
    yield registry
    registry.stop()


@pytest.mark.container
def test_a_push_logs_in_and_tags_the_commit_and_the_pulled_image_trains(
    registry, network, tree, tmp_path
):
    project = tmp_path / "project"
    shutil.copytree(PROJECT / "docker", project / "docker")
    shutil.copy(PROJECT / "build.sh", project)
    (project / "Dockerfile.gpu").write_text(SMALL_IMAGE)
    (project / "docker/smoke/code/imports.py").write_text("")
    (project / "docker/smoke/input/config/hyperparameters.json").write_text(
        '{"sagemaker_program": "imports.py"}'
    )
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "Source"]):
        subprocess.run(["git", "-C", project, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output(
        ["git", "-C", project, "rev-parse", "--short=12", "HEAD"], text=True
    )
    calls = tmp_path / "calls"
    write_program(
        tmp_path / "bin/docker", f'echo "$*" >>{calls}; exec {shutil.which("docker")} "$@"'
    )
    environment = registry.environment | {
        "PYTHON": sys.executable,
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
    }
    # A name that no real build of the GPU image is likely to have, so that none loses its tag.
    tag = "gpu-tensorflow-cuda12-shared-key"
    arguments = ["gpu", "--framework=tensorflow", "--cuda=12", "--shared-ssh-key", "--push"]
    done = build(*arguments, f"--registry={registry.host}", project=project, env=environment)
    uris = [f"{registry.host}/trainshed:{each}" for each in (tag, f"{tag}-{commit.strip()}")]
    try:
        assert done.returncode == 0, done.stderr
        assert done.stdout.splitlines()[-2:] == uris
        assert "--password-stdin" in calls.read_text()
        assert registry.password not in calls.read_text() + done.stdout + done.stderr
        assert registry.ecr.describe_repositories(repositoryNames=["trainshed"])["repositories"]
        assert "vnd.docker.distribution.manifest.v2" in registry.media_type("trainshed", tag)

        docker("rmi", f"trainshed:{tag}", *uris)
        subprocess.run(["docker", "pull", uris[1]], env=environment, check=True)
        tree.write(script="open('/opt/ml/model/weights', 'w').write('trained')")
        assert network.start(tree, image=uris[1], command=()).wait() == 0
        assert (tree.model / "weights").read_text() == "trained"
    finally:
        docker("rmi", "--force", f"trainshed:{tag}", *uris, check=False)


@pytest.mark.container
@pytest.mark.parametrize("requirement", ["iniconfig==2.0.0", "torch==1.13.1"])
def test_requirements_are_baked_in_unless_they_replace_the_framework(tmp_path, requirement):
    (tmp_path / "my packages.txt").write_text(f"\ufeff# Mine\r\n{requirement}\r\n")
    # The script would take the name of the image that the other tests use.
    image = f"trainshed-test:requirements-{os.getpid()}"
    write_program(
        tmp_path / "docker",
        f'[ "$1" = tag ] && set -- tag "$2" {image}; exec {shutil.which("docker")} "$@"',
    )
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = build("cpu", "--requirements", "my packages.txt", cwd=tmp_path, env=environment)
    if requirement.startswith("torch"):
        assert done.returncode == 1
        assert re.search(r"The image must keep .*torch==2", done.stderr)
    else:
        try:
            shown = docker("run", "--rm", "--network=none", image, "pip", "show", "iniconfig")
        finally:
            docker("rmi", image, check=False)
        assert "2.0.0" in shown.stdout


def test_the_stages_that_both_dockerfiles_have_are_equal():
    def stages(flavour):
        text = (PROJECT / f"Dockerfile.{flavour}").read_text()
        return dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)\n\n", text, re.M | re.S))

    cpu, gpu = stages("cpu"), stages("gpu")
    shared = cpu.keys() & gpu.keys()
    assert shared == {"system", "builder", "fairseq", "trainshed"}
    assert {name: cpu[name] for name in shared} == {name: gpu[name] for name in shared}
