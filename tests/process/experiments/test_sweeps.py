"""`sweep` on this machine."""

import json
import signal
from pathlib import Path

import pytest

import trainshed
from support.processes import BIN, Logged
from trainshed import JobError


def test_an_interrupted_sweep_goes_on_with_the_code_that_it_began_with(project, command):
    token = "--set=environment.HF_TOKEN=hf_abcdefgh"
    words = [BIN / "trainshed", "sweep", "job.yaml", "--vary", "lr=0.9,0.3,0.2,x", token]
    sweeping = Logged(
        [*words, "--engine=processes", "--set=environment.WAIT_AT_LR=0.3"], Path("log")
    )
    try:
        sweeping.wait_for("waiting\n")
        (folder,) = Path("trainshed-runs").iterdir()
        assert "is still running" in command("resume", folder).stderr
        assert command("clean", folder, "--everything").returncode == 255
        sweeping.process.send_signal(signal.SIGINT)
        assert sweeping.wait() == 143
    finally:
        sweeping.end()
    assert f"trainshed resume {folder.name}" in sweeping.log
    states = [trial.state for trial in trainshed.Sweep(folder).ranking().trials]
    assert states == ["Completed", "Stopped", "Waiting", "Waiting"]
    assert "hf_abcdefgh" not in (folder / "sweep.json").read_text()
    (project / "main.py").write_text("raise SystemExit('edited')")
    assert "Add --set environment.HF_TOKEN=VALUE" in command("resume", folder.name).stderr
    assert "only a secret" in command("resume", folder.name, "--set=steps=9").stderr

    ended = command("resume", folder.name, token)
    assert ended.returncode == 0
    assert [line.split()[:5] for line in ended.stdout.splitlines()[:4]] == [
        ["RANK", "TRIAL", "lr", "val_loss", "STATE"],
        ["1", "2", "0.3", "0.3333", "Completed"],
        ["2", "3", "0.2", "0.4333", "Completed"],
        ["3", "1", "0.9", "0.9333", "Completed"],
    ]
    assert ended.stdout.splitlines()[4].split()[:4] == ["-", "4", "x", "Failed"]
    starts = [line for line in ended.stderr.splitlines() if line.startswith("from step")]
    assert starts == ["from step 1 hello token of 11", "from step 0 hello token of 11"]
    assert (trainshed.download(folder) / "weights").read_text() == "lr=0.3"
    assert trainshed.compare().differences == {"lr": ["0.3", "0.2", "0.9", "x"]}

    again = command("sweep", folder, "--metric=val_loss", "--goal=max", "--json")
    assert [trial["trial"] for trial in json.loads(again.stdout)["trials"]] == [1, 3, 2, 4]
    assert "Running" not in again.stderr
    assert "one of pace, val_loss" in command("sweep", folder, "--metric=vla_loss").stderr
    assert "--vary is for a new sweep" in command("sweep", folder, "--vary=lr=1").stderr
    assert command("clean", folder, "--everything").returncode == 0
    assert not folder.exists()


def test_a_trial_that_has_diverged_is_not_ranked_by_its_last_number(project, write):
    lines = (
        "print('metrics: step=1 val_loss=0.1'); print('metrics: step=2 val_loss=' + sys.argv[2])"
    )
    write({"main.py": f"import sys; {lines}"})
    ranking = trainshed.sweep("job.yaml", {"lr": ["nan", 0.5]}, engine="processes").ranking()
    assert [(trial.number, ranking.is_ranked(trial)) for trial in ranking.trials] == [
        (2, True),
        (1, False),
    ]
    trainshed.resume(ranking.trials[1].job, {"lr": 0.25})
    assert trainshed.Sweep(ranking.best.job.path.parent).ranking().best.values == {"lr": "0.25"}


@pytest.mark.parametrize(
    ("vary", "options", "problem"),
    [
        ({"rl": [1, 2]}, {}, "--vary rl: 'rl' is not a key here"),
        ({"hosts": [1, 0]}, {}, "--vary hosts: hosts: expected"),
        ({"channels.words": ["data", "absent"]}, {}, "expected a folder or a file"),
        ({"hyperparameters.api_key": ["abcd1234", "efgh5678"]}, {}, "look like secrets"),
        ({"lr": [1, 2]}, {"metric": "pace"}, "Add --goal min or --goal max"),
    ],
)
def test_a_sweep_with_any_faulty_trial_starts_nothing(project, vary, options, problem):
    with pytest.raises(JobError, match=problem):
        trainshed.sweep("job.yaml", vary, engine="processes", **options)
    assert not Path("trainshed-runs").exists()
