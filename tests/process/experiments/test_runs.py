"""`list`, `resume`, `download`, `compare` and `shell`, for runs on this machine."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import trainshed
from support.containers import ENGINES, IMAGE
from support.processes import BIN, Logged
from trainshed import JobError

TOKEN = "hf_abcdefgh"


def run(overrides=None, **options):
    return trainshed.run("job.yaml", overrides, engine="processes", **options)


def log_of(job):
    return "\n".join(line.text for line in job.logs())


def test_a_failed_run_is_listed_and_goes_on_as_it_was_but_for_the_change(project, command):
    first = run()
    failed = run({"hyperparameters.fail_at": 3, "lr": "3e-1"}, output="elsewhere/b")
    header, newest, older = command("list", "--local").stdout.splitlines()
    assert header.split() == ["NAME", "STATE", "AGE", "HARDWARE", "METRIC", "REASON"]
    assert newest.startswith("elsewhere/b ")
    assert all(text in newest for text in ("Failed", "val_loss=0.5", "ValueError: a bad batch"))
    assert older.split()[:2] == [first.path.name, "Completed"]
    rows = json.loads(command("list", "-l", "--state=completed", "--json").stdout)
    assert [(row["name"], row["value"]) for row in rows] == [(first.path.name, 0.5333)]
    assert command("status", first.path.name).returncode == 0
    assert json.loads(command("status", "--json").stdout)["state"] == "Failed"

    (project / "job.yaml").unlink()
    resumed = command("resume", "--set", "fail_at=0", "--json")
    assert json.loads(resumed.stdout)["metrics"]["val_loss"] == 0.3333
    assert "from step 2 hello" in log_of(failed)
    lines = [json.loads(line) for line in command("logs", "--json").stdout.splitlines()]
    assert {"host": "127.0.0.1", "text": "from step 2 hello token of 0"} in lines
    assert "has completed" in command("resume").stderr
    assert [path.name for path in (failed.path / "earlier").iterdir()] == ["1"]
    assert json.loads(command("stop", "--json").stdout)["was_running"] is False
    assert Path(json.loads(command("report", "--json").stdout)["page"]).parent == failed.path


def test_a_run_keeps_no_secret_and_gets_it_again_from_its_file_or_its_user(project):
    with (project / "job.yaml").open("a") as file:
        file.write(f"environment: {{HF_TOKEN: {TOKEN}}}\n")
    ended = run({"hyperparameters.db_password": "s3cr3t-pass"})
    facts = (ended.path / "run.json").read_text()
    assert TOKEN not in facts and "s3cr3t" not in facts
    assert "<dt>db_password</dt><dd>******</dd>" in ended.report("page.html").read_text()
    with pytest.raises(JobError, match=r"Add --set hyperparameters\.db_password=VALUE"):
        trainshed.resume(ended, {"steps": 4})
    for steps in (4, 5):
        trainshed.resume(ended, {"steps": steps, "db_password": "s3cr3t-pass"})
        assert f"from step {steps - 1} hello token of {len(TOKEN)}" in log_of(ended)


def test_resume_takes_the_fixed_code_or_else_the_runs_own_copy(project, write):
    write({"src/main.py": "raise SystemExit(3)"})
    ended = run({"source": "src"})
    write({"src/main.py": "print('fixed'); raise SystemExit(4)"})
    assert trainshed.resume().status().exit_code == 4
    shutil.rmtree("src")
    assert trainshed.resume().status().exit_code == 4
    assert "fixed" in log_of(ended)


def test_a_run_of_the_first_release_is_listed_compared_and_resumed(project, write, command):
    with tarfile.open(Path(__file__).parents[1] / "rehearsal/run_of_0.1.0.tar.xz") as archive:
        archive.extractall("trainshed-runs")
    config = project / "trainshed-runs/run/hosts/algo-1/input/config"
    sent = {"sagemaker_program": "main.py", "lr": "0.5", "steps": "3", "hub_token": TOKEN}
    (config / "hyperparameters.json").write_text(json.dumps(sent))
    channel = {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated"}
    channels = {"words": channel | {"RecordWrapperType": "None"}}
    (config / "inputdataconfig.json").write_text(json.dumps(channels))
    assert [(row.name, row.state) for row in trainshed.list_jobs(local=True)] == [
        ("run", "Stopped")
    ]
    assert trainshed.compare("run", run()).differences == {
        "hub_token": ["******", None],
        "lr": ["0.5", "1e-1"],
        "hosts": ["2", "1"],
    }
    assert "Add --channel words=FOLDER" in command("resume", "run").stderr
    listing = "import os; print(sorted(os.listdir('../checkpoints')), os.environ['SM_HP_LR'])"
    write({"trainshed-runs/run/hosts/algo-1/code/main.py": listing})
    resumed = command("resume", "run", "--channel=words=data", "--engine=processes")
    assert resumed.returncode == 0
    assert resumed.stdout.count("['last', 'shard-0', 'shard-1'] 0.5") == 2


def test_download_replaces_nothing_and_stays_out_of_the_next_source(project, command):
    ended = run()
    first, second = Path(command("download").stdout.strip()), trainshed.download()
    assert (first.name, second.name) == ("model", "model-2")
    assert [path.read_text() for path in first.iterdir()] == ["lr=0.1"]
    answer = json.loads(command("download", "--what=checkpoints", "-o", "c", "--json").stdout)
    assert (answer["files"], answer["bytes"]) == (["step", "weights"], 7)
    assert (trainshed.download(ended, "output") / "trainshed/127.0.0.1.json").is_file()
    with pytest.raises(JobError, match="not an empty folder"):
        trainshed.download(ended, output="c")
    with pytest.raises(JobError, match="into itself"):
        trainshed.download(ended, "checkpoints", ended.path / "checkpoints/copy")
    shutil.rmtree("c")
    failed = run({"hyperparameters.fail_at": 1})
    assert {path.name for path in failed.path.glob("hosts/*/code/*")} == {"job.yaml", "main.py"}
    with pytest.raises(JobError, match="has no model"):
        trainshed.download(failed, output="m")
    assert not Path("m").exists()


def test_a_run_that_leaves_no_model_says_where_to_save_it(project, command):
    (project / "main.py").write_text("open('model.pt', 'w')")
    ran = command("run", "job.yaml", "--engine=processes", "--hosts=2")
    assert "each host runs its own copy of main.py" in ran.stderr
    assert "Completed. To leave a model, a script must save it in" in ran.stderr
    assert "has no model. To leave a model" in command("download").stderr


def test_compare_shows_the_differences_as_text_and_a_curve_for_each(project, command):
    run()
    with (project / "main.py").open("a") as script:
        script.write("# changed\n")
    run({"lr": 0.3, "hyperparameters.note": "<img src=x>[bold]", "environment.HF_TOKEN": TOKEN})
    table = command("compare").stdout
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines()[1:-2]}
    assert rows["lr"] == ["1e-1", "0.3"] and rows["val_loss"] == ["0.5333", "0.3333"]
    assert rows["environment.HF_TOKEN"] == ["not", "set", "******"]
    assert "<img src=x>[bold]" in table and "code digest" in table and "steps" not in rows
    page = Path("trainshed-runs/compare.html").read_text()
    assert page.count("<svg") == 2 and page.count('class="series serie-1') >= 2
    assert "&lt;img src=x&gt;" in page and '<td class="best">0.3333' in page
    assert json.loads(command("compare", "--json").stdout)["shared"]["steps"] == "3"


@pytest.mark.parametrize("engine", ENGINES)
def test_a_shell_is_beside_a_running_worker_or_on_a_fresh_host(project, command, engine):
    with (project / "job.yaml").open("a") as file:
        file.write(f"image: '{IMAGE}'\n")
    words = [BIN / "trainshed", "run", "job.yaml", f"--engine={engine}", "--output=run"]
    running = Logged([*words, "--hosts=2", "--set=environment.WAIT_AT_LR=0.1"], project / "log")
    look = 'echo $SM_CURRENT_HOST_RANK $SM_HP_LR $(cat "$SM_CHANNEL_WORDS/words") $(ls *.py)'
    look += " $(cat ../checkpoints/step) $PYTHON_PROBE_PREFIX; touch left; exit 7"
    try:
        second = "algo-2" if engine == "docker" else "127.0.0.2"
        running.wait_for(f"{second} | waiting")
        beside = command("shell", "--host", second, "-c", look)
        assert (beside.returncode, beside.stdout) == (7, "1 1e-1 hello main.py 1\n")
        assert "is still running" in command("resume").stderr
        assert "The hosts are" in command("shell", "--host=other").stderr
    finally:
        running.end()
    fresh = command("shell", "run", "-c", look)
    assert (fresh.returncode, fresh.stdout) == (7, "0 1e-1 hello main.py 1\n")
    assert [path.parts[-3] for path in project.rglob("left")] == [second]
    of_file = command("shell", "job.yaml", f"--engine={engine}", "--set=lr=2", "-c", look)
    assert of_file.stdout == "0 2 hello main.py\n"
