"""What `trainshed run` keeps and loses when its hosts go."""

import json
import os
import tarfile
from pathlib import Path

import pytest

import trainshed
from support.containers import ENGINES
from support.processes import wait_until
from trainshed.client.report.evidence import gather

PRELUDE = """
    import os, pathlib, signal, sys, time
    model = pathlib.Path(os.environ["SM_MODEL_DIR"])
    folder, rank = model.parent / "checkpoints", os.environ["SM_CURRENT_HOST_RANK"]
    found = {path.name: path.read_text() for path in sorted(folder.iterdir())}
    print("rank", rank, "found", found)
"""
SAVES_TWICE = f"""{PRELUDE}
    if found:
        sys.exit()
    signal.signal(signal.SIGTERM, lambda *_: ((folder / f"late-{{rank}}").touch(), sys.exit()))
    (model / rank).touch()
    (folder / f"shard-{{rank}}").write_text(rank)
    while not (folder / f"shard-{{rank}}.sagemaker-uploaded").exists():
        time.sleep(0.05)
    # Rank 1 gives the cue, once rank 0's shard is stored too.
    while rank == "1" and not os.path.exists(model / "go"):
        time.sleep(0.05)
    print("ready", rank)
    time.sleep(600)
"""


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fault", ["spot", "spot-kill"])
def test_every_new_host_gets_all_that_was_stored(run, tmp_path, engine, fault):
    options = ("--hosts=2", f"--engine={engine}", f"--fault={fault}", "--fault-on-line=ready 1")
    command = run(SAVES_TWICE, *options)
    command.wait_for("ready 0")
    (max((tmp_path / "run/hosts").iterdir()) / "model/go").touch()
    assert command.wait() == 0
    stored = {"late-0": "", "late-1": ""} if fault == "spot" else {}
    stored |= {"shard-0": "0", "shard-1": "1"}
    resumed = command.log.split("Resuming on new hosts")[1]
    assert all(f"rank {rank} found {stored}" in resumed for rank in "01")
    assert "different content" not in command.log
    earlier = tmp_path / "run/earlier/1"
    assert (earlier / "model.tar.gz").exists() == (fault == "spot")
    assert not list(earlier.glob("hosts/*/checkpoints"))


def test_the_logs_and_curves_span_an_interruption_but_not_an_earlier_run(run, tmp_path):
    assert run("print('metrics: step=9 loss=9')", "--engine=processes").wait() == 0
    script = f"""{PRELUDE}
    (folder / "last").touch()
    print("metrics: step=2 loss=0.25" if found else "metrics: step=1 loss=0.5")
    time.sleep(0 if found else 600)
    """
    assert run(script, "--engine=processes", "--fault=spot", "--fault-on-line=loss").wait() == 0
    assert gather(trainshed.LocalRun(tmp_path / "run")).by_step == {"loss": {1: 0.5, 2: 0.25}}


def test_hosts_that_vanish_lose_the_uploads_that_were_under_way(run):
    script = f"""{PRELUDE}
    last = max(map(int, found), default=None)
    for step in range(0 if found else 10**6):
        (folder / str(step)).touch()
        print("saved", step)
        time.sleep(0.02)
    print("resumed from", last)
    """
    command = run(script, "--engine=processes", "--fault=spot-kill", "--fault-on-checkpoint")
    assert command.wait() == 0
    last_saved = int(command.log.rpartition("saved ")[2].split()[0])
    assert 0 <= int(command.log.split("resumed from ")[1].split()[0]) < last_saved


@pytest.mark.parametrize("engine", ENGINES)
def test_the_first_checkpoint_is_a_cue_and_a_log_beside_it_is_not(run, engine):
    script = f"""{PRELUDE}
    (folder / "events.out.tfevents.1").touch()
    while not (folder / "events.out.tfevents.1.sagemaker-uploaded").exists():
        time.sleep(0.05)
    time.sleep(1)
    (folder / "weights").touch()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(sorted(os.listdir(folder))[2:])))
    time.sleep(600)
    """
    command = run(script, f"--engine={engine}", "--fault=stop", "--fault-on-checkpoint")
    assert command.wait() == 143
    assert "['weights', 'weights.sagemaker-uploaded']" in command.log


def test_a_cue_that_never_comes_is_named(run):
    # Only the lines of `train` itself have it.
    options = ("--engine=processes", "--fault=stop", "--fault-on-line=Starting main.py")
    command = run("import time; time.sleep(1)", *options)
    assert command.wait() == 0
    assert "No line of the log contained 'Starting main.py'." in command.log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fault-on-checkpoint"], "need a --fault"),
        (["--fault=stop", "--fault-on-line=x", "--fault-on-checkpoint"], "only one of"),
        (["--fault=stop", "--fault-on-line="], "takes some text"),
    ],
)
def test_a_cue_that_cannot_work_is_refused(run, tmp_path, options, message):
    command = run("", *options)
    assert command.wait() == 255
    assert message in command.log
    assert not (tmp_path / "run").exists()


def test_clashes_are_told_in_one_line_and_restored_files_are_none(run):
    script = f"""{PRELUDE}
    for place in (model, model.parent / "output/data", folder) if not found else ():
        (place / "same").write_text("alike")
        (place / "own").write_text(rank)
    if found and rank == "0":
        (folder / "own").write_text("only one host writes")
        (folder / "latest").symlink_to("own")
    """
    first = run(script, "--engine=processes", "--hosts=2")
    assert first.wait() == 0
    (line,) = [line for line in first.log.splitlines() if "different content" in line]
    assert "3 names" in line
    assert line.endswith("'model/own', 'output/data/own', 'checkpoints/own'.")
    second = run(script, "--engine=processes", "--hosts=2")
    assert second.wait() == 0
    assert "different content" not in second.log
    assert "the checkpoints hold links, such as 'latest'" in second.log


def test_a_store_that_fails_is_no_success_and_the_next_run_has_the_work(run, tmp_path):
    script = f"""{PRELUDE}
    (folder / "weights").write_text("work")
    """
    assert run("", "--engine=processes").wait() == 0
    (obstacle := tmp_path / "run/.checkpoints.upload").mkdir()
    failed = run(script, "--engine=processes")
    assert failed.wait() == 255
    assert "exit code 255: The checkpoints could not be copied to the store" in failed.log
    obstacle.rmdir()
    again = run(script, "--engine=processes")
    assert again.wait() == 0
    assert "found {'weights': 'work'}" in again.log


def test_what_hosts_save_after_their_command_is_killed_is_resumed(run, tmp_path):
    script = f"""{PRELUDE}
    if not found:
        (folder / "weights").write_text("early")
        while not os.path.exists("go"):
            time.sleep(0.05)
        (folder / "weights").write_text("late")
    """
    first = run(script, "--engine=processes")
    wait_until((tmp_path / "run/checkpoints/weights").exists, "the first upload")
    first.process.kill()
    first.wait()
    (tmp_path / "run/hosts/127.0.0.1/code/go").touch()
    wait_until(lambda: run(script, "--engine=processes").wait() == 0, "the folder to be free")
    lines = [line.text for line in trainshed.LocalRun(tmp_path / "run").logs()]
    assert "rank 0 found {'weights': 'late'}" in lines


def test_a_run_that_had_no_agent_reports_and_resumes_with_every_hosts_files(run, tmp_path):
    """Version 0.1.0 made this folder. Each of two hosts wrote its rank to `last` and its shard."""
    with tarfile.open(Path(__file__).with_name("run_of_0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path)
    os.utime(tmp_path / "run/hosts/algo-2/checkpoints/last")  # The first host's wins even so.
    old = trainshed.LocalRun(tmp_path / "run")
    assert (old.status().state, old.status().hosts) == ("Stopped", 2)
    assert "Another host was told to stop" in old.report(tmp_path / "page.html").read_text()
    command = run(PRELUDE, "--engine=processes", "--hosts=2")
    assert command.wait() == 0
    assert command.log.count("found {'last': '0', 'shard-0': '0', 'shard-1': '1'}") == 2
    assert (tmp_path / "run/earlier/1/hosts/algo-2/checkpoints/last").read_text() == "1"
    assert json.loads((tmp_path / "run/run.json").read_text())["format"] == 1
