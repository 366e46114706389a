"""A run's copies of its model, and `clean`."""

import json
import os
import shutil
from pathlib import Path

import pytest

import trainshed
from support.processes import BIN, Logged
from trainshed import JobError

SIZE = 2**21


def run(output, **changes):
    overrides = {f"hyperparameters.{key}": value for key, value in changes.items()}
    overrides["hyperparameters.weight_bytes"] = SIZE
    return trainshed.run("job.yaml", overrides, output=output, engine="processes")


def names_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.is_dir()}


def test_equal_files_share_their_room_and_a_resumed_run_leaves_the_earlier_model(project):
    ended = trainshed.run(
        "job.yaml", {"hosts": 2, "hyperparameters.weight_bytes": SIZE}, engine="processes"
    )
    copies = list(ended.path.rglob("weights"))
    assert len(copies) == 5 and len({path.stat().st_ino for path in copies}) == 1
    trainshed.resume(ended, {"lr": 0.2})
    assert (ended.path / "earlier/1/hosts/127.0.0.1/model/weights").read_bytes()[:6] == b"lr=0.1"
    assert (ended.path / "checkpoints/weights").read_bytes()[:6] == b"lr=0.2"


def test_clean_takes_only_copies_until_it_is_asked_for_more(project, command):
    done, _ = run("done"), run("failed", fail_at=3)
    model = Path("done/hosts/127.0.0.1/model")
    (model / "notes").write_text("not in the archive")
    before = names_in("done")
    assert command("clean", "--checkpoints", "--dry-run").returncode == 0
    assert names_in("done") == before
    assert "Checkpoints take 2.1 MB" in command("clean").stderr
    assert before - names_in("done") == {
        "hosts/127.0.0.1/model/weights",
        "hosts/127.0.0.1/checkpoints/weights",
        "hosts/127.0.0.1/checkpoints/step",
    }
    assert trainshed.clean(what="checkpoints", older_than_days=1) == []
    rows = {
        row["name"]: row for row in json.loads(command("clean", "--checkpoints", "--json").stdout)
    }
    assert rows["done"]["freed"] == SIZE + len("lr=0.1") + len("3")
    assert "may be all of its work" in rows["failed"]["note"]
    assert Path("failed/checkpoints/step").read_text() == "2"
    assert (trainshed.download(done) / "weights").stat().st_size > SIZE
    trainshed.clean("failed", what="checkpoints")
    assert not Path("failed/checkpoints").exists()
    assert "add --yes" in command("clean", "--everything").stderr
    Path("done/mine.txt").write_text("mine")
    assert "stay: mine.txt" in command("clean", "--everything", "--yes").stdout
    assert names_in("done") == {"mine.txt"} and not Path("failed").exists()


def test_clean_follows_no_link_and_trusts_no_damaged_archive(project, write):
    ended = run("run")
    archive = ended.path / "model.tar.gz"
    archive.write_bytes(archive.read_bytes()[:-2000])
    shutil.move("run/checkpoints", "other-disk")
    Path("run/checkpoints").symlink_to("../other-disk")
    write({"archive/hosts/a/input/data/words/a": "a"})
    Path("run/earlier").mkdir()
    Path("run/earlier/1").symlink_to("../../archive")
    Path("run/downloads").symlink_to("../data")
    write({"trainshed-runs/theirs/run.json": "{}", "trainshed-runs/theirs/downloads/a": "a"})
    trainshed.clean()
    assert len(list(ended.path.glob("hosts/*/*/weights"))) == 2
    trainshed.clean(what="everything")
    assert names_in("other-disk") == {"step", "weights"} and names_in("data") == {"words"}
    assert names_in("archive") == {"hosts/a/input/data/words/a"}
    assert names_in("trainshed-runs/theirs") == {"run.json", "downloads/a"}
    for name in ("trainshed-runs/theirs", "./data", "some-job"):
        with pytest.raises(JobError, match=r"not the folder of a run|not a run on this machine"):
            trainshed.clean(name, what="everything")


def test_clean_leaves_what_may_be_running(project, write):
    script = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    first_release = json.dumps({"format": 1, "name": "old", "metrics": {}})
    write({"main.py": script, "old/run.json": first_release, "old/logs/algo-1.log": ""})
    words = [BIN / "trainshed", "run", "job.yaml", "--engine=processes", "--output=run"]
    running = Logged(words, project / "log")
    try:
        running.wait_for("waiting")
        rows = trainshed.clean("run", "old", what="everything")
        running.process.kill()  # Its host goes on.
        running.wait()
        rows += trainshed.clean("run", what="everything")
        assert [row.is_skipped for row in rows] == [True] * 3
        assert trainshed.list_jobs(local=True)[0].phase == "Abandoned"
        assert os.listdir("run/logs") and os.listdir("old/logs")
    finally:
        Path("run/hosts/127.0.0.1/code/go").touch()
