"""`status`, `logs`, `stop` and the Python API, for a run on this machine."""

import json
import subprocess

import pytest

import trainshed
from support.containers import ENGINES
from support.processes import BIN, PATIENCE, Logged
from trainshed.client.api import find_job

SAVES_WHEN_LET = """
    import os, pathlib, signal, sys, time
    saved = pathlib.Path(os.environ["SM_MODEL_DIR"]).parent / "checkpoints" / "saved"
    if saved.exists():
        sys.exit(print("resumed"))
    def save(*_):
        while not os.path.exists("go"):
            time.sleep(0.05)
        saved.touch()
        sys.exit(print("saved"))
    signal.signal(signal.SIGTERM, save)
    print("waiting")
    time.sleep(600)
"""


@pytest.fixture
def command(tmp_path):
    def command(*words):
        options = {"capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run([BIN / "trainshed", *words], cwd=tmp_path, **options)

    return command


def let_it_save(tmp_path):
    for code in tmp_path.glob("run/hosts/*/code"):
        (code / "go").touch()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_live_run_is_seen_and_stopped_from_elsewhere(run, command, tmp_path, engine):
    running = run(SAVES_WHEN_LET, f"--engine={engine}")
    running.wait_for("waiting")
    assert command("status", "run").stdout == "job: InProgress\n"
    assert "Stopping job." in command("stop", "run").stderr
    assert "nothing to stop: job is Stopping" in command("stop", "run").stderr
    let_it_save(tmp_path)
    assert trainshed.LocalRun(tmp_path / "run").wait().state == "Stopped"
    assert running.wait() == 143
    logs = command("logs", "run", "--follow")
    assert logs.returncode == 143
    assert logs.stdout == next(tmp_path.glob("run/logs/*")).read_text()
    assert f"To resume: trainshed resume {tmp_path / 'run'}" in logs.stderr
    assert json.loads(command("status", "run", "--json").stdout)["exit_code"] == 143
    again = run(SAVES_WHEN_LET, f"--engine={engine}")
    assert again.wait() == 0
    assert "resumed" in again.log


def test_following_goes_on_across_a_spot_interruption(run, tmp_path):
    running = run(SAVES_WHEN_LET, "--engine=processes", "--fault=spot", "--fault-on-line=waiting")
    running.wait_for("Fault:")
    follower = Logged([BIN / "trainshed", "logs", tmp_path / "run", "-f"], tmp_path / "followed")
    try:
        follower.wait_for("waiting")
        let_it_save(tmp_path)
        assert follower.wait() == running.wait() == 0
    finally:
        follower.end()
    whole = "".join(path.read_text() for path in sorted(tmp_path.glob("run/**/logs/*")))
    assert follower.log == whole + "trainshed: job: Completed\n"


def test_nothing_waits_for_a_run_whose_command_was_killed(run, command, tmp_path):
    script = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    running = run(script, "--engine=processes")
    running.wait_for("waiting")
    running.process.kill()
    running.wait()
    try:
        assert trainshed.LocalRun(tmp_path / "run").wait().state == "InProgress"
        assert "waiting" in command("logs", "run", "--follow").stdout
        stop = command("stop", "run")
        assert stop.returncode == 255
        assert "cannot be stopped. The command that ran it has gone" in stop.stderr
    finally:
        let_it_save(tmp_path)


def test_only_a_runs_folder_hides_a_job_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job-1").mkdir()
    assert isinstance(find_job("job-1"), trainshed.SageMakerJob)
    with pytest.raises(trainshed.JobError, match="not the folder of a run"):
        find_job("./job-1")
    (tmp_path / "job-1/run.json").write_text('{"format": 1, "name": "job", "metrics": {}}')
    assert find_job("job-1").path == tmp_path / "job-1"
