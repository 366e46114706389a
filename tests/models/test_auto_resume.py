"""Unmodified torch scripts, stopped again and again, end as unbroken ones do."""

import os
import re

import pytest

from support.resuming import unchanged, with_cases

TORCH = {"sagemaker_torch_distributed_enabled": True}
OTHER_RELEASES = os.environ.get("TEST_RELEASES", "")
"""A folder from `pip install --target`, to try the hooks on another release of a framework."""


@pytest.mark.parametrize(
    ("framework", "count", "cases"),
    [
        ("trainer", 1, "plain workers:3 best:3 by_length stream:2 lora:3 phases"),
        ("trainer", 2, "plain:2 fsdp:2"),
        ("lightning", 1, "plain:2 workers:3 accumulated steps:2 thawing best:3"),
        ("lightning", 2, "plain:2 fsdp:2"),
        ("loop", 1, "plain accumulated careless best unison:3 predicting:2"),
        ("loop", 2, "plain fsdp"),
    ],
)
def test_stops_change_nothing_and_repeat_no_step(hosts, framework, count, cases):
    """Of two hosts, only the second is signalled, and each keeps only its own files."""
    trees = with_cases(hosts.trees(count, TORCH if count > 1 else {}), framework)
    assert hosts.run(*trees, CASES=cases, PYTHONPATH=OTHER_RELEASES) == [0] * count
    assert [tree.results for tree in trees] == [unchanged(cases)] * count


LOOP = """
import os, signal, sys, time, torch
from trainshed.resumable import epochs

model = torch.nn.Linear(1, 1)
rows = torch.tensor([float(word) for word in open(os.environ["SM_CHANNEL_TRAINING"] + "/input")])
state = {"steps": 0}
try:
    for epoch, batches in epochs(3, rows, model=model, state=state):
        for index, row in batches:
            state["steps"] += 1
            print("took step", state["steps"])
            PLANTED
finally:
    open(os.environ["SM_MODEL_DIR"] + "/model", "a").write(f"{state['steps']} ")
"""
ONCE = "if state['steps'] == 3 and not os.path.exists('once'): open('once', 'w'); "


def write_loop(tree, planted="pass", **hyperparameters):
    tree.write(
        hyperparameters, channels={"training": None}, script=LOOP.replace("PLANTED", planted)
    )
    (tree.data / "training/input").write_text("1\n2\n")
    tree.checkpoints.mkdir(exist_ok=True)
    return tree


def steps_in(host):
    return [int(step) for step in re.findall(r"took step (\d+)", host.log)]


def test_a_stop_exports_nothing_and_only_the_same_job_resumes(hosts, tree):
    write_loop(tree, ONCE + "os.kill(os.getpid(), signal.SIGTERM)", rate=1)
    assert hosts.run(tree) == [143]
    assert list(tree.model.iterdir()) == []

    (tree.data / "training/input").write_text("1\n3\n")
    (tree.code / "helper.py").touch()
    tree.write({"rate": 2, "sagemaker_program": "main.py"}, channels={"training": None})
    assert hosts.run(tree, TRAINSHED_AUTO_RESUME="true", TRAINSHED_MAX_RESTARTS="1") == [255]
    assert tree.job_record["restarts"] == 0
    for part in (
        "hyperparameter rate is '1'",
        "its code",
        "channel training",
        "other training data",
    ):
        assert part in tree.reason

    assert hosts.run(tree) == [0]
    assert steps_in(hosts.last[0]) == [1, 2, 3, 4, 5, 6]
    assert "Training starts over" in tree.job_record["warnings"][0]

    (tree.code / "helper.py").unlink()
    write_loop(tree, ONCE + "os.kill(os.getpid(), signal.SIGTERM)", rate=1)
    assert hosts.run(tree) == [0]
    assert steps_in(hosts.last[0]) == [4, 5, 6]


def test_a_restart_resumes_and_one_command_run_twice_is_two_fits(hosts, tree):
    settings = {"trainshed_max_restarts": 1, "trainshed_checkpoint_every": 1e-6}
    planted = "if os.path.exists('second'):\n                " + ONCE + "os.kill(os.getpid(), 9)"
    write_loop(tree, planted, **settings)
    tree.start_with("run.sh", "set -e; rm -f second; python main.py; touch second; python main.py")
    assert hosts.run(tree) == [0]
    assert steps_in(hosts.last[0]) == [1, 2, 3, 4, 5, 6, 1, 2, 3, 3, 4, 5, 6]


def test_a_save_keeps_none_of_the_loops_tensors_alive(hosts, tree):
    script = """
    import torch, weakref
    from trainshed.resumable import epochs

    def train():
        for epoch, batches in epochs(1, range(3)):
            for _ in batches:
                output = torch.ones(3)
        last = weakref.ref(output)
        del output
        print("The last output is", last())

    train()
    """
    tree.write(script=script).checkpoints.mkdir(exist_ok=True)
    assert hosts.run(tree) == [0]
    assert "saved step 3" in hosts.last[0].log and "The last output is None" in hosts.last[0].log


def test_weights_that_the_loop_has_replaced_are_not_kept_alive(hosts, tree):
    script = """
    import copy, torch, weakref
    from trainshed.resumable import epochs

    def train():
        model = torch.nn.Linear(1, 1)
        weights, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
        for epoch, batches in epochs(2, range(1), model=model):
            for _ in batches:
                old = weakref.ref(weights["bias"]), weakref.ref(twin)
                weights, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
                print("Alive:", [each() for each in old])

    train()
    """
    tree.write({"trainshed_checkpoint_every": 1e-6}, script=script).checkpoints.mkdir(exist_ok=True)
    assert hosts.run(tree) == [0]
    assert "saved step 1" in hosts.last[0].log
    assert hosts.last[0].log.count("Alive: [None, None]") == 2


def test_a_corpus_among_the_loops_variables_is_not_saved(hosts, tree):
    write_loop(tree, "corpus = 'x' * 20_000_000")
    assert hosts.run(tree) == [0]
    assert 0 < sum(path.stat().st_size for path in tree.checkpoints.rglob("*.pickle")) < 10**6


def test_batches_and_weights_that_never_change_are_not_saved(hosts, tree):
    script = """
    import copy, torch
    from trainshed.resumable import epochs

    model = torch.nn.Linear(1000, 1000)
    pretrained, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9)
    for epoch, batches in epochs(1, range(2), model=model, optimizer=optimizer):
        for _ in batches:
            batch = {"inputs": torch.ones(1000, 1000)}
            outputs = [model(batch["inputs"])]
            outputs[0].mean().backward()
            optimizer.step()
            own = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    """
    tree.write(script=script).checkpoints.mkdir(exist_ok=True)
    assert hosts.run(tree) == [0]
    assert 0 < sum(path.stat().st_size for path in tree.checkpoints.rglob("*.pickle")) < 10**6


def test_a_save_that_fails_is_a_warning(hosts, tree):
    assert hosts.run(write_loop(tree, "state['format'] = lambda: 0")) == [0]
    assert "The checkpoint of step 6 could not be written" in tree.job_record["warnings"][0]
    assert (tree.model / "model").read_text() == "6 "


def test_a_scripts_own_handler_hears_the_stop_but_cannot_finish_the_fit(hosts, tree):
    write_loop(tree, ONCE + "os.kill(os.getpid(), signal.SIGTERM)")
    handler = "signal.signal(signal.SIGTERM, lambda *_: print('own handler'))\ntry:"
    script = tree.code / "main.py"
    script.write_text(script.read_text().replace("try:", handler))
    assert hosts.run(tree) == [143]
    assert hosts.last[0].log.count("own handler") == 1
    assert list(tree.model.iterdir()) == []


def test_a_rehearsal_says_that_no_step_was_repeated(run, tmp_path):
    (tmp_path / "my data/input").write_text("1\n" * 10)
    script = LOOP.replace("PLANTED", "time.sleep(0.1)")
    command = run(script, "--engine=processes", "--fault=spot", "--fault-on-line=took step 2")
    assert command.wait() == 0
    assert steps_in(command) == list(range(1, 31))
    assert re.search(r"It resumed at step \d+, and 0 steps were repeated", command.log)


RESUMES_ITSELF = """
import os, signal, torch, transformers
from transformers.trainer_utils import get_last_checkpoint

class Model(torch.nn.Linear):
    def forward(self, x):
        print("took step", trainer.state.global_step + 1)
        if trainer.state.global_step == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": super().forward(x).sum()}

folder = os.environ["SAGEMAKER_BASE_DIR"] + "/checkpoints"
arguments = transformers.TrainingArguments(folder, max_steps=6, save_steps=2, save_total_limit=1)
trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 64)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
"""


def test_a_trainer_that_resumes_by_itself_keeps_its_checkpoints_and_gains_one(hosts, tree):
    tree.write(script=RESUMES_ITSELF).checkpoints.mkdir()
    assert hosts.run(tree) == [143]
    own = sorted(path.name for path in tree.checkpoints.glob("checkpoint-*"))
    assert own == ["checkpoint-4", "checkpoint-5"]
    assert hosts.run(tree) == [0]
    assert steps_in(hosts.last[0]) == [6]
    assert "Trainer.train resumes by itself at step 5." in hosts.last[0].log


def test_a_lightning_script_that_loads_its_own_weights_is_left_to_train_on(hosts):
    (tree,) = with_cases(hosts.trees(1), "lightning")
    assert hosts.run(tree, CASES="own_weights") == [0]
    assert tree.results == {"own_weights": [[143, 3], [0, 12], [0, 12]]}
