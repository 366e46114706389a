"""Real jobs that meet another job's checkpoints, other hosts, and a full disk."""

import contextlib
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.classifiers import COMPARABLE, assert_same_training, weights
from support.containers import docker
from trainshed.contract.errors import JobError
from trainshed_models.glue.declaration import MODEL
from trainshed_models.shared.hugging_face.arguments import _refuse_other_checkpoint

JOB = COMPARABLE | {"per_device_train_batch_size": 16}
SETTING = "trainshed_on_checkpoint_mismatch"
OTHER_LABEL = {"praise": "complaint", "complaint": "praise"}


@pytest.fixture
def corrected(reviews, tmp_path):
    """The reviews, with one label changed in each split."""
    folder = shutil.copytree(reviews, tmp_path / "corrected")
    for file in (folder / "train.csv", folder / "validation.csv"):
        header, first, *rest = file.read_text().splitlines()
        text, _, label = first.rpartition(",")
        file.write_text("\n".join([header, f"{text},{OTHER_LABEL.get(label, 'praise')}", *rest]))
    return {"training": folder}


def test_a_rerun_names_what_differs_and_can_start_over(hosts, tree, channels, unsplit, corrected):
    from safetensors.torch import load_file, save_file

    model = shutil.copytree(channels()["model_name_or_path"], hosts.folder / "model")
    halved = {name: each / 2 for name, each in load_file(model / "model.safetensors").items()}
    save_file(halved, model / "model.safetensors", {"format": "pt"})
    others = corrected | {"model_name_or_path": model}
    sent = JOB | {"seed": 7, "max_steps": 8, "token": "hf_MadeUpForThisTest"}
    shutil.copytree(unsplit().checkpoints, tree.write(sent, channels=others).checkpoints)
    assert hosts.run(tree) == [255]
    assert (
        "it had other starting weights; it had other training data; its seed is 42, and this "
        "job's is 7; its step, 9, is past this job's limit."
    ) in tree.headline
    assert hosts.run(tree.write(sent | {SETTING: "start_over"}, channels=others)) == [0]
    assert "metrics: step=1 " in hosts.last[0].log
    assert sorted(path.name for path in tree.checkpoints.iterdir()) == [
        *("000001-step-9", "000002-step-8")
    ]
    saved = (file for file in tree.checkpoints.rglob("*") if file.is_file())
    assert not [file for file in saved if b"MadeUp" in file.read_bytes()]


def test_resuming_on_other_validation_data_forgets_the_best_score(hosts, tree, channels, corrected):
    # With "greater is better", the first evaluation's loss stays the best.
    sent = JOB | {"load_best_model_at_end": True, "eval_steps": 2, "greater_is_better": True}
    assert hosts.run(tree.write(sent | {"max_steps": 4}, channels=channels())) == [0]
    assert hosts.run(tree.write(sent | {SETTING: "resume"}, channels=channels() | corrected)) == [0]
    assert "it had other validation data. It is resumed all the same." in hosts.last[0].log
    state = json.loads((tree.output_data / "trainer_state.json").read_text())
    assert state["best_global_step"] >= 4


def test_more_hosts_go_on_to_the_unbroken_result(hosts, tree, channels, unsplit, tmp_path):
    assert hosts.run(tree.write(JOB | {"save_steps": 4}, channels=channels())) == [0]
    moved = {
        name: shutil.copytree(folder, tmp_path / name, copy_function=shutil.copy)
        for name, folder in channels().items()
    }
    trees = hosts.trees(2, JOB | {"save_steps": 2, "per_device_eval_batch_size": 3}, channels=moved)
    for host in trees:
        shutil.copytree(tree.checkpoints / "000001-step-4", host.checkpoints / "000001-step-4")
    assert hosts.run(*trees) == [0, 0]
    assert "The batch size stays the checkpoint's 16 in all" in hosts.last[0].log
    assert_same_training(trees[0], unsplit())
    assert [path.name for path in trees[1].checkpoints.iterdir()] == ["000001-step-4"]


@pytest.mark.container
def test_a_pipeline_on_a_full_disk_trains_on_and_keeps_its_model_at_a_stop(network, tree, channels):
    sent = JOB | {"max_steps": 10**6, "save_steps": 2, "mp_parameters": "partitions=2"}
    tree.write(sent | {"trainshed_processes_per_host": 2}, channels=dict.fromkeys(channels()))
    small = ["--tmpfs", "/opt/ml/checkpoints:size=16k,mode=1777"]
    container = network.start(tree, mounts=channels(), options=small)
    container.wait_for("metrics: step=5 ")
    docker("stop", "-t", "120", container.name)
    assert container.wait() == 143
    step = re.search(r"Stopping at step (\d+)", container.log)[1]
    failure = "could not be written to /opt/ml/checkpoints: No space left on device"
    assert f"Warning: The checkpoint of step 2 {failure}" in container.log
    assert f"Warning: The checkpoint of step {step} {failure}" in container.log
    assert weights(tree)


@pytest.mark.parametrize(
    ("file", "name", "cause"),
    [
        ("data/checkpoint-500/trainer_state.json", "checkpoint-500", "is of transformers' Trainer"),
        ("saves/checkpoint-500/trainer_state.json", "../saves", "is of transformers' Trainer"),
        ("data/earlier/000001-step-4/manifest.json", "earlier", "not in the job's checkpoint"),
        ("saves/000001-step-4/manifest.json", "../saves", None),
        ("data/train.csv", "True", None),
    ],
)
def test_a_checkpoint_that_resume_from_checkpoint_names_is_not_passed_over(
    tmp_path, file, name, cause
):
    (tmp_path / "data").mkdir()
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    run = SimpleNamespace(
        model=MODEL, channels={"training": tmp_path / "data"}, checkpoint_folder=tmp_path / "saves"
    )
    with pytest.raises(JobError, match=cause) if cause else contextlib.nullcontext():
        _refuse_other_checkpoint(run, "resume_from_checkpoint", Path(name))


@pytest.mark.parametrize(
    ("model_type", "fp16", "precision"),
    [("t5", None, "fp32"), ("mt5", None, "fp32"), ("t5", True, "fp16"), ("bert", None, "fp16")],
)
def test_t5_gets_fp16_only_if_it_is_asked_for(monkeypatch, model_type, fp16, precision):
    from trainshed_models.shared.hugging_face.hardware import Hardware, torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    args = SimpleNamespace(use_cpu=False, bf16=None, fp16=fp16, tf32=None, full_determinism=False)
    hardware = Hardware(SimpleNamespace(local_rank=0, say=print), args)
    hardware.fit_to(SimpleNamespace(model_type=model_type))
    assert hardware.precision == precision
