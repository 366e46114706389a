"""Curves, progress and SageMaker's metrics from the lines that frameworks print.

The lines have the form of real runs' logs, with shorter bars and fewer digits.
"""

import re
import sys

import pytest

import trainshed
from support.trees import PROJECT
from trainshed.client.handle import LogLine, Status
from trainshed.client.report.evidence import Evidence
from trainshed.client.report.page import write_report
from trainshed.client.script_metrics import USUAL_DEFINITIONS
from trainshed.client.terminal import Terminal

TRAINER_4 = """
  0%|          | 0/20 [00:00<?, ?it/s]
{'loss': 0.8, 'grad_norm': nan, 'learning_rate': 4e-05, 'rewards/margins': -0.1, 'epoch': 0.5}
 50%|█████     | 10/20 [00:06<00:06,  1.66it/s]
 75%|███████▌  | 3/4 [00:01<00:00,  2.35it/s]
{'eval_loss': 0.7, 'eval_runtime': 2.4, 'epoch': 1.0}
{'loss': 0.6, 'grad_norm': 0.4, 'learning_rate': 1.5e-05, 'rewards/margins': 0.2, 'epoch': 1.5}
"""
TRAINER_5 = re.sub(r": ([^,}]+)", r": '\1'", TRAINER_4)
_LAST_EVALUATION = """\
100%|██████████| 20/20 [00:14<00:00,  1.58it/s]
 50%|█████     | 2/4 [00:00<00:00,  3.32it/s]
"""
TRAINER_END = """
{'train_runtime': '16.9', 'train_loss': '0.76', 'epoch': '2'}
***** eval metrics *****
  eval_accuracy           =      0.625
  eval_runtime            = 0:00:02.40
  perplexity              =    12.5
"""
LIGHTNING = """
Sanity Checking: |          | 0/? [00:00<?, ?it/s]
Epoch 0: 100%|██████████| 10/10 [00:05<00:00,  1.99it/s, v_num=0, train_loss=0.800]
Validation DataLoader 0:  10%|█         | 1/10 [00:00<00:02,  3.97it/s]
Epoch 1:  30%|███       | 3/10 [00:01<00:03,  1.99it/s, v_num=0, train_loss=6e-5, val_loss=0.700]
Epoch 1: 100%|██████████| 10/10 [00:05<00:00,  1.99it/s, v_num=0, train_loss=0.400, val_loss=0.700]
Epoch 1: 100%|██████████| 10/10 [00:07<00:00,  1.32it/s, v_num=0, train_loss=0.400, val_loss=0.500]
┃        Test metric        ┃       DataLoader 0        ┃
┡━━━━━━━━━━━━━━━━━━━━━━━━━━━╇━━━━━━━━━━━━━━━━━━━━━━━━━━━┩
│         test_acc          │           0.75            │
"""
_BAR = "\x1b[32m━━━━\x1b[0m\x1b[37m━━━━\x1b[0m"
KERAS_3 = f"""
Epoch 1/2
\x1b[1m1/5\x1b[0m {_BAR} \x1b[1m2s\x1b[0m 500ms/step - loss: 0.9000
\x1b[1m5/5\x1b[0m {_BAR} \x1b[1m3s\x1b[0m 500ms/step - loss: 0.8000 - val_loss: 0.7000
Epoch 2/2
5/5 - 2s - 350ms/step - loss: 6.0000e-04 - val_loss: 0.5000
"""
KERAS_2 = """
Epoch 1/2
1/5 [=====>........................] - ETA: 2s - loss: 0.9000
5/5 [==============================] - 3s 500ms/step - loss: 0.8000 - val_loss: 0.7000
Epoch 2/2
5/5 - 1s - loss: 6.0000e-04 - val_loss: 0.5000 - 605ms/epoch - 121ms/step
"""
KERAS_EVALUATES = "5/5 - 0s - 11ms/step - loss: 0.1000\n"

_TRAINER_CURVES = {
    "loss": [(0.5, 0.8), (1.5, 0.6)],
    "grad_norm": [(1.5, 0.4)],
    "learning_rate": [(0.5, 4e-05), (1.5, 1.5e-05)],
    "rewards/margins": [(0.5, -0.1), (1.5, 0.2)],
    "eval_loss": [(1, 0.7)],
    "eval_runtime": [(1, 2.4)],
}
_KERAS_CURVES = {"loss": [(0.2, 0.9), (1, 0.8), (2, 6e-4)], "val_loss": [(1, 0.7), (2, 0.5)]}
_LIGHTNING_CURVES = {
    "train_loss": [(1, 0.8), (1.3, 6e-5), (2, 0.4), (2, 0.4)],
    "val_loss": [(1, 0.7), (2, 0.5)],
}


def evidence_of(log, regexes=None):
    """Another host and another rank print the same."""
    lines = [
        LogLine(host, tag + text)
        for text in log.splitlines()
        for host, tag in (("algo-1", ""), ("algo-1", "[rank 1] "), ("algo-2", ""))
    ]
    evidence = Evidence(Status("job", "Completed", 0, 2))
    evidence.read_logs(lines, regexes or {})
    return evidence


def curves_of(log, axis="epoch"):
    curves = evidence_of(log).from_frameworks.by_axis[axis]
    return {name: [(round(x, 6), y) for x, y in curve.items()] for name, curve in curves.items()}


@pytest.mark.parametrize(
    ("log", "curves"),
    [
        pytest.param(TRAINER_4, _TRAINER_CURVES, id="Trainer 4"),
        pytest.param(TRAINER_5 + TRAINER_END, _TRAINER_CURVES, id="Trainer 5"),
        pytest.param(LIGHTNING, _LIGHTNING_CURVES, id="Lightning"),
        pytest.param(KERAS_2 + KERAS_EVALUATES, _KERAS_CURVES, id="Keras 2"),
        pytest.param(KERAS_3 + KERAS_EVALUATES, _KERAS_CURVES, id="Keras 3"),
        pytest.param("5/5 - 2s - 35ms/step - loss: 0.5", {"loss": [(1, 0.5)]}, id="one epoch"),
        pytest.param("{'seed': 1, 'epoch': 3}\nEpoch 1/2\n3/4 - 12 files", {}, id="others"),
    ],
)
def test_a_frameworks_lines_give_curves(log, curves):
    assert curves_of(log) == curves


@pytest.mark.parametrize(
    ("log", "name"),
    [(TRAINER_5 + TRAINER_END, "loss"), (LIGHTNING, "train_loss"), (KERAS_3, "loss")],
    ids=["Trainer", "Lightning", "Keras"],
)
def test_a_second_fit_follows_the_first(log, name):
    first = curves_of(log)[name]
    assert curves_of(log + log)[name] == first + [(x + 2, y) for x, y in first]


def test_a_restart_replaces_what_it_repeats_and_a_rounded_epoch_loses_nothing():
    rows = [(0.1, 9), (0.1, 8), (0.2, 7), (0.3, 6), (0.2, 5)]
    log = "\n".join(str({"loss": loss, "epoch": epoch}) for epoch, loss in rows)
    assert curves_of(log) == {"loss": [(0.1, 9), (0.1, 8), (0.2, 5)]}


def test_lightning_counts_batches_where_an_epoch_has_no_length():
    line = "Epoch {}: |          | {}/? [00:01<00:00, 9.9it/s, v_num=0, loss={}]\n"
    log = line.format(0, 40, 3) + line.format(0, 90, 2) + line.format(1, 10, 1)
    assert curves_of(log, "batch") == {"loss": [(40, 3), (90, 2), (100, 1)]}


def test_closing_summaries_are_the_final_metrics():
    assert evidence_of(TRAINER_END + LIGHTNING).from_frameworks.results == {
        "train_runtime": 16.9,
        "train_loss": 0.76,
        "eval_accuracy": 0.625,
        "perplexity": 12.5,
        "test_acc": 0.75,
    }


def test_the_page_draws_them_unless_the_user_has_defined_the_name(tmp_path):
    evidence = evidence_of(TRAINER_5, {"loss": r"'loss': '(\S+)',"})
    page = write_report(evidence, tmp_path / "page.html").read_text()
    assert re.findall(r"<b>(\S+)</b> <span class=\"quiet\">by ([^<]+)", page) == [
        ("loss", "log line"),
        *((title, "epoch") for title in ("learning_rate", "rewards/margins")),
    ]
    assert page.count("</i>loss 0.6<") == 1
    assert "eval_loss</span><b>0.7<" in page and "grad_norm</span><b>0.4<" in page


@pytest.mark.parametrize(
    ("log", "lines", "status"),
    [
        (TRAINER_5, 7, "50%, step 10, 0:00:06 left"),
        (TRAINER_5 + _LAST_EVALUATION, 10, "100%, step 20, 0:00:00 left"),
        (LIGHTNING, 5, "30% of epoch 1, 0:00:03 left"),
        (KERAS_2, 3, "10%, epoch 1 of 2, 0:00:04 left"),
        (KERAS_3, 3, "10%, epoch 1 of 2, 0:00:04 left"),
    ],
    ids=["Trainer", "its end", "Lightning", "Keras 2", "Keras 3"],
)
def test_the_terminal_shows_their_progress(capsys, monkeypatch, log, lines, status):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    Terminal().show(log.encode().splitlines()[:lines], "algo-1")
    assert capsys.readouterr().out.endswith(f"] {status}")


def definitions(write, own):
    write({"main.py": ""})
    options = {"instance_type": "ml.m5.large", "metrics": own}
    request = trainshed.request({"script": "main.py", "sagemaker": options})
    return {d["Name"]: d["Regex"] for d in request["AlgorithmSpecification"]["MetricDefinitions"]}


@pytest.mark.parametrize(
    ("log", "last_values"),
    [
        (TRAINER_4, {"loss": 0.6, "eval_loss": 0.7, "learning_rate": 1.5e-5, "epoch": 1.5}),
        (TRAINER_5, {"loss": 0.6, "eval_loss": 0.7, "learning_rate": 1.5e-5, "epoch": 1.5}),
        (TRAINER_END, {"train_loss": 0.76, "eval_accuracy": 0.625, "loss": None}),
        (LIGHTNING, {"train_loss": 0.4, "val_loss": 0.5, "loss": None}),
        (KERAS_2, {"loss": 6e-4, "val_loss": 0.5}),
        (KERAS_3, {"loss": 6e-4, "val_loss": 0.5}),
        ("metrics: step=1 loss=0.5 eval_loss=0.7", {"loss": 0.5, "eval_loss": 0.7}),
    ],
    ids=["Trainer 4", "Trainer 5", "summary", "Lightning", "Keras 2", "Keras 3", "ours"],
)
def test_submit_defines_regexes_that_read_them(write, log, last_values):
    regexes = definitions(write, {})
    for name, value in last_values.items():
        found = re.findall(regexes[name], log)
        assert (float(found[-1]) if found else None) == value


def test_a_users_definitions_win_and_the_rest_fit_in(write):
    own = {f"mine_{number}": "(1)" for number in range(37)} | {"loss": "(2)"}
    assert definitions(write, own) == own | {
        name: USUAL_DEFINITIONS[name] for name in ("train_loss", "eval_loss")
    }


def test_every_usual_name_is_in_the_manual():
    table = (PROJECT / "docs" / "reports.md").read_text().split("| Kind | Names |")[1]
    assert set(re.findall(r"`(\S+)`", table.split("\n\n")[0])) == USUAL_DEFINITIONS.keys()


@pytest.mark.parametrize("absurd", ["0", "9" * 5000, "1e999"], ids=["zero", "long", "infinite"])
def test_absurd_numbers_leave_the_other_curves_whole(absurd):
    garbled = re.sub(r"\d+(\.\d+)?", absurd, TRAINER_5 + TRAINER_END + LIGHTNING + KERAS_2)
    assert curves_of(garbled + "{'my_loss': 2, 'epoch': 1}")["my_loss"] == [(1, 2)]
