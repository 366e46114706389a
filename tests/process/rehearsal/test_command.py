"""The `trainshed` command, with both kinds of host."""

import json
import os
import signal
import subprocess
import sys
import tarfile

import pytest

import trainshed
from support.containers import ENGINES, docker
from support.processes import BIN
from support.trees import PROJECT


@pytest.mark.parametrize("engine", ENGINES)
def test_run_merges_what_the_hosts_made(run, tmp_path, engine):
    script = """
        import json, os, pathlib
        env = os.environ
        number = json.loads(env["SM_HOSTS"]).index(env["SM_CURRENT_HOST"])
        text = pathlib.Path(env["SM_CHANNEL_TRAINING"], "input").read_text()
        pathlib.Path(env["SM_MODEL_DIR"], f"part-{number}").write_text(text)
        pathlib.Path(env["SM_OUTPUT_DATA_DIR"], "same-name").write_text(str(number))
        print("I am number", number)
    """
    command = run(script, "--hosts", "2", "--engine", engine)
    assert command.wait() == 0
    assert "2 | I am number 1" in command.log
    assert "different content to 1 name, " in command.log
    assert "output/data/same-name" in command.log
    with tarfile.open(tmp_path / "run" / "model.tar.gz") as model:
        assert model.getnames() == ["part-0", "part-1"]
        assert model.extractfile("part-1").read() == b"hello"
    assert len(list((tmp_path / "run" / "output" / "trainshed").iterdir())) == 2
    assert {path.lstat().st_uid for path in (tmp_path / "run").rglob("*")} == {os.getuid()}


@pytest.mark.parametrize("engine", ENGINES)
def test_run_ends_with_the_jobs_code_and_reason(run, engine):
    command = run("import sys; sys.exit('no such column')", "--hosts", "2", "--engine", engine)
    assert command.wait() == 1
    assert "Failed with exit code 1" in command.log.split("The job failed")[-1]
    assert "no such column" in command.log.split("Failed with exit code 1")[-1]


def test_a_setting_that_a_remedy_names_is_given_in_the_job_files_terms(run):
    script = "import argparse; argparse.ArgumentParser().parse_args(['True'])"
    command = run(script, "--engine", "processes")
    assert command.wait() == 2
    assert "In a job file, trainshed_bare_flags is settings.bare_flags." in command.log


@pytest.mark.parametrize("engine", ENGINES)
def test_ctrl_c_is_a_stop_and_the_next_run_finds_the_checkpoint(run, tmp_path, engine):
    script = """
        import os, pathlib, signal, sys, time
        saved = pathlib.Path(os.environ["SM_MODEL_DIR"]).parent / "checkpoints" / "saved"
        if saved.exists():
            sys.exit()
        signal.signal(signal.SIGTERM, lambda *_: (saved.touch(), sys.exit()))
        print("waiting")
        time.sleep(600)
    """
    options = ("--engine", engine, "--output", folder := tmp_path / "my run;")
    command = run(script, *options)
    command.wait_for("waiting")
    command.process.send_signal(signal.SIGINT)
    assert command.wait() == 143
    assert f"To resume: trainshed resume '{folder}'\n" in command.log
    assert f"--output '{folder}'\n" in command.log
    assert run(script, *options).wait() == 0
    assert "waiting" in next((folder / "earlier/1/logs").iterdir()).read_text()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("fault", "exit_code", "ending"),
    [
        ("stop", 143, "Stopped."),
        ("kill-rank", 137, "main.py was killed by SIGKILL"),
        ("lose-host", 255, "was lost: its connection closed"),
        ("freeze-host", 255, "was lost: it has been silent"),
    ],
)
def test_a_fault_is_rehearsed(run, tmp_path, engine, fault, exit_code, ending):
    script = "import time; time.sleep(600)"
    command = run(script, "--hosts=2", f"--engine={engine}", f"--fault={fault}", "--fault-after=2")
    assert command.wait() == exit_code
    assert ending in command.log.split("trainshed: Fault: ")[1]
    assert not (tmp_path / "run" / "earlier").exists()


@pytest.mark.container
def test_containers_get_shared_memory_and_are_removed(run, tmp_path):
    script = """
        import shutil
        assert shutil.disk_usage("/dev/shm").total > 2**29
    """
    assert run(script, "--hosts", "2").wait() == 0
    ours = ("--quiet", "--filter", f"label=trainshed.run={tmp_path / 'run'}")
    assert docker("ps", "--all", *ours).stdout == docker("network", "ls", *ours).stdout == ""


@pytest.mark.container
def test_files_that_the_job_gave_to_another_user_come_back(run, tmp_path):
    script = "import os; open('/opt/ml/model/m', 'w'); os.chown('/opt/ml/model/m', 4321, 4321)"
    assert run(script).wait() == 0
    assert (tmp_path / "run/hosts/algo-1/model/m").stat().st_uid == os.getuid()


def test_without_an_engine_the_hosts_are_processes_and_it_says_so(run, tmp_path):
    command = run("", "--hosts", "2", DOCKER_HOST=f"unix://{tmp_path}/absent.sock")
    assert command.wait() == 0
    assert "No Docker engine answers, so the hosts run as local processes" in command.log


@pytest.mark.parametrize(
    ("name", "message"), [("output", "is not empty"), ("run.json", "its run.json is not ours")]
)
def test_a_folder_that_is_not_a_runs_is_left_alone(run, tmp_path, name, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(theirs := '{"format": 1, "result": 0.9}')
    command = run("", "--engine", "processes")
    assert command.wait() == 255
    assert message in command.log
    assert {path.name: path.read_text() for path in (tmp_path / "run").iterdir()} == {name: theirs}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_live_runs_folder_is_refused_even_after_its_command_is_killed(run, tmp_path, engine):
    script = """
        import os, time
        print("waiting")
        while not os.path.exists("go"):
            time.sleep(0.1)
    """
    first = run(script, "--engine", engine)
    first.wait_for("waiting")
    try:
        for _ in range(2):
            second = run(script, "--engine", engine)
            assert second.wait() == 255
            assert "belongs to a run that is still going" in second.log
            first.process.kill()
            first.wait()
        assert not (tmp_path / "run" / "earlier").exists()
    finally:
        (next((tmp_path / "run" / "hosts").iterdir()) / "code" / "go").touch()
        if engine == "docker":
            ours = ("--quiet", "--filter", f"label=trainshed.run={tmp_path / 'run'}")
            docker("rm", "--force", *docker("ps", "--all", *ours).stdout.split())
            docker("network", "rm", *docker("network", "ls", *ours).stdout.split())


def test_earlier_runs_keep_their_endings_and_no_secret(run, tmp_path):
    script = "import sys; sys.exit(f'refused {sys.argv[2]}')"
    folder, secret = tmp_path / "run", "--set=hyperparameters.token=swordfish"
    assert run(script, "--engine=processes", secret).wait() == 1
    (folder / "earlier" / "1-best").mkdir(parents=True)
    assert run("", "--engine=processes", secret).wait() == 0
    assert "refused ******" in trainshed.LocalRun(folder / "earlier" / "1").status().reason
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if b"swordfish" in path.read_bytes()] == []


def test_plan_shows_every_process_and_starts_nothing(tmp_path):
    job = PROJECT / "examples" / "fairseq" / "job.yaml"
    command = [BIN / "trainshed", "plan", job, "--hosts", "3", "--gpus", "2"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.startswith("toy-translation: fairseq, multi-host, 6 processes on 3 hosts\n")
    last_host = printed.split("\nalgo-3\n")[1]
    assert "--lr=5e-3" in last_host
    assert "SM_CURRENT_HOST=algo-3" in last_host
    assert "process of rank 5:" in last_host
    assert " LOCAL_RANK=1" in last_host
    assert not list(tmp_path.iterdir())


def test_plan_refuses_what_train_would(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps({"model": "fairseq"}))
    command = [BIN / "trainshed", "plan", "job.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 255
    assert result.stderr.startswith("trainshed: Channel 'training' is missing")


def test_help_imports_none_of_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", BIN / "trainshed", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {
        line.split("|")[-1].strip().partition(".")[0] for line in result.stderr.splitlines()
    }
    assert "click" in imported
    assert not imported & {"boto3", "botocore", "docker", "jinja2", "pydantic", "rich", "yaml"}
    assert all(f"\n  {name} " in result.stdout for name in ("submit", "logs", "stop", "report"))
