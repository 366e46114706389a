"""Real jobs that meet another job's checkpoints, other hosts, and a full disk."""

import contextlib
import dataclasses
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.classifiers import COMPARABLE, assert_same_training, weights
from support.containers import docker
from support.weights import largest_difference
from trainshed.contract.errors import JobError
from trainshed.dispatch.declaration import options_of
from trainshed_models.glue.declaration import MODEL
from trainshed_models.shared.hugging_face.arguments import (
    NOT_NEEDED,
    NOT_OFFERED,
    _refuse_other_checkpoint,
)
from trainshed_models.shared.hugging_face.options import Arguments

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


def test_each_host_saves_its_own_shards_and_any_hosts_resume_them(hosts, tree, channels):
    from torch.distributed.checkpoint import FileSystemReader

    sent = COMPARABLE | {"fsdp": "full_shard", "save_steps": 4, "eval_steps": 3}
    sent |= {"load_best_model_at_end": True}
    trees = hosts.trees(2, sent, channels=channels())
    assert hosts.run(*trees) == [0, 0]
    assert "The best model is that of step 3." in hosts.last[0].log
    best, losses = weights(trees[0]), [row["loss"] for row in trees[0].history]
    saved = [host.checkpoints / "000001-step-4" for host in trees]
    halves = [(own / f"part-shards/__{n}_0.distcp").stat().st_size for n, own in enumerate(saved)]
    assert halves[0] == pytest.approx(halves[1], rel=0.1)
    assert not list(saved[0].glob("*/__1_*"))
    shards = FileSystemReader(saved[0] / "part-shards").read_metadata().state_dict_metadata
    assert {*best, *(f"{name}/exp_avg" for name in best)} < shards.keys()

    for host in trees:
        for later in host.checkpoints.glob("00000[2-9]*"):
            shutil.rmtree(later)
    tree.write(sent, channels=channels())
    for own in saved:  # One process on a new host, to which the agent has restored everything.
        shutil.copytree(own, tree.checkpoints / own.name, dirs_exist_ok=True)
    assert hosts.run(tree) == [0]
    # Each host now has only the shards that the other needs.
    for own, other in zip(saved, ("first", "second"), strict=True):
        own.rename(hosts.folder / other)
    for own, other in zip(saved, ("second", "first"), strict=True):
        (hosts.folder / other).rename(own)
    assert hosts.run(*trees) == [0, 0]
    assert "Resuming from" in hosts.last[0].log
    for resumed, tolerance in ((trees[0], 0), (tree, 1e-3)):
        assert largest_difference(weights(resumed), best) == 0
        assert [row["loss"] for row in resumed.history] == pytest.approx(losses, tolerance, 0)


@pytest.mark.container
def test_shards_on_a_full_disk_train_on_and_keep_their_model_at_a_stop(network, tree, channels):
    sent = JOB | {"max_steps": 10**6, "save_steps": 2, "fsdp": "full_shard"}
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


def test_the_arguments_that_are_not_offered_are_trainers_own_with_their_defaults():
    from transformers import TrainingArguments

    known = {each.name for each in options_of(Arguments)}
    known |= {old for each in options_of(Arguments) for old in each.older_names}
    known |= {name for names in NOT_NEEDED.values() for name in names}
    theirs = {
        name: "" if each.default is dataclasses.MISSING else str(each.default).lower()
        for each in dataclasses.fields(TrainingArguments)
        if (name := each.name.replace("_", "-")) not in known
    }
    assert theirs == NOT_OFFERED
