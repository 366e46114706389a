"""When auto_resume is on, what it compares, and what a rehearsal makes of the log."""

import json

import pytest

from trainshed.client.local.repeats import account_of_repeats, read_life


def orders(tree, hyperparameters, environment=None):
    variables = tree.write(hyperparameters, script="").plan(environment).variables
    return json.loads(variables.get("JOB_AUTO_RESUME", "null"))


@pytest.mark.parametrize(
    ("has", "settings", "on_mismatch"),
    [
        (None, {}, None),
        ("folder", {}, "start_over"),
        ("config", {}, "start_over"),
        (None, {"max_restarts": 1}, "start_over"),
        (None, {"auto_resume": True}, "refuse"),
        ("folder", {"auto_resume": False, "max_restarts": 1}, None),
        ("folder", {"on_checkpoint_mismatch": "refuse"}, "refuse"),
    ],
)
def test_it_is_on_where_work_can_be_lost_and_refuses_only_if_asked(
    tree, has, settings, on_mismatch
):
    tree.write()
    if has == "folder":
        tree.checkpoints.mkdir()
    elif has == "config":
        tree.checkpoint_config.write_text('{"LocalPath": "/elsewhere"}')
    found = orders(tree, {f"trainshed_{name}": value for name, value in settings.items()})
    assert (found and found["on_mismatch"]) == on_mismatch


def test_secrets_and_names_of_this_job_are_not_compared(tree):
    given = {"lr": 0.1, "api_key": "sk-9f8e7d6c5b4a", "output_dir": "a", "trainshed_auto_resume": 1}
    given["model_dir"] = "s3://bucket/job-7/model"
    found = orders(tree, given, {"TRAINING_JOB_NAME": "job-7"})
    expected = {"lr": "0.1", "api_key": "******", "output_dir": None, "model_dir": None}
    assert (found["hyperparameters"], found["every"]) == (expected, 600)


def said(*texts):
    return "".join(f"trainshed: auto_resume: Trainer.train {text}\n" for text in texts)


BEGINS = "starts from the beginning. It saves"
BAR = " 45%|####5     | 45/100 [00:09<00:11,  5.00it/s]\n{'loss': '0.5', 'epoch': '0.45'}\n"


@pytest.mark.parametrize(
    ("before", "after", "account"),
    [
        (
            said(BEGINS, "saved step 7.", "stops at step 7."),
            said("resumes at step 7."),
            "It resumed at step 7, and 0 steps were repeated.",
        ),
        (
            said(BEGINS, "saved step 40.") + BAR,
            said("resumes at step 40."),
            "It resumed at step 40, and at least 5 steps were repeated.",
        ),
        (
            said(BEGINS, "saved step 9.", BEGINS, "stops at step 4."),
            said("was finished at step 9,", "resumes by itself at step 3."),
            "It resumed at step 3, and 1 step was repeated.",
        ),
        (
            said(BEGINS, "stops at step 7."),
            said(BEGINS),
            "Warning: the job began again from nothing, and 7 steps were repeated.",
        ),
        (
            "metrics: step=10 loss=1\nStopping at step 12.\n",
            "Resuming from /opt/ml/checkpoints/000001-step-12.\nmetrics: step=20 loss=1\n",
            "It resumed at step 12, and 0 steps were repeated.",
        ),
        (
            "Epoch 1\nEpoch 3\n",
            "Epoch 3\n",
            "Its log had reached epoch 3, and went on from epoch 3.",
        ),
        ("step=1\nstep=9\n", "step=1\n", "Warning: the job began again from nothing. Its log had"),
        ("working\n", "working\n", "The job's log does not show whether it resumed"),
    ],
)
def test_a_rehearsal_counts_the_repeated_steps(tmp_path, before, after, account):
    lives = []
    for text in (before, after):
        (tmp_path / "log").write_text(text)
        lives.append(read_life(tmp_path / "log"))
    assert account_of_repeats(*lives, had_checkpoints=True).startswith(account)
