"""Checkpoints that the first release wrote still resume, and lead to the losses that it reached.

Each archive in format_1/ has the checkpoint that the image of commit 8a1eb31 left after four steps
of the job below, and as expected.json the losses of its unbroken run of eight.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from support.translation import TINY
from support.trees import PROJECT

ARCHIVES = Path(__file__).with_name("format_1")
EXAMPLES = PROJECT / "examples"


def glue_job(folder, _corpus, steps):
    data = shutil.copytree(EXAMPLES / "glue" / "data", folder)
    config = data / "tiny-bert" / "config.json"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 32}
    config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
    sent = {"trainshed_model": "glue", "config_name": "tiny-bert", "max_steps": steps}
    sent |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "logging_steps": 1}
    return sent, {"training": data}


def fairseq_job(_folder, corpus, steps):
    sent = TINY | {"encoder-embed-dim": 8, "encoder-ffn-embed-dim": 8, "dropout": 0}
    return sent | {"max-update": steps, "log-interval": 1, "max-len-b": 2}, {"training": corpus}


def albert_job(start, steps):
    """`start` is a very small model, which the archive has too."""
    sent = {"trainshed_model": "albert", "load_from": "huggingfacepreds", "max_seq_length": 16}
    sent |= {"total_steps": steps, "warmup_steps": 20, "learning_rate": 0.5, "log_frequency": 1}
    channels = {"training": EXAMPLES / "albert" / "data", "model_name_or_path": start}
    return sent | {"batch_size": 4, "skip_xla": True, "num_eval_batches": 1}, channels


def restore(name, tree):
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        archive.extractall(tree.checkpoints, filter="data")
    return json.loads((tree.checkpoints / "expected.json").read_text())


def assert_resumed(tree, log, expected):
    assert "000001-step-4 is from an earlier trainshed" in log
    assert "metrics: step=3 " not in log
    losses = [row["loss"] for row in tree.history if "loss" in row]
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "job"), [("glue", glue_job), ("fairseq", fairseq_job)])
def test_the_torch_loops_resume(hosts, tree, corpus, tmp_path, name, job):
    sent, channels = job(tmp_path / "data", corpus, 8)
    expected = restore(name, tree.write(sent, channels=channels))
    assert hosts.run(tree) == [0]
    assert_resumed(tree, hosts.last[0].log, expected)


def test_glue_holds_nothing_out_of_a_single_file_that_it_has_trained_on(hosts, tree, tmp_path):
    sent, channels = glue_job(tmp_path / "data", None, 6)
    (tmp_path / "data" / "validation.csv").unlink()
    expected = restore("glue", tree.write(sent, channels=channels))
    for steps in (6, 8):  # The second time, the checkpoint is of format 2.
        assert hosts.run(tree.write(sent | {"max_steps": steps}, channels=channels)) == [0]
        assert "the checkpoint has trained on all of them" in hosts.last[0].log
    assert "metrics: step=6 " not in hosts.last[0].log
    assert [row["loss"] for row in tree.history] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("labels", [["-", "neutral"], ["[0, 2]", "[1]"]], ids=["snli", "lists"])
def test_glue_keeps_classes_that_a_new_job_would_not_have(hosts, tree, tmp_path, labels):
    """They take the places of the archive's two classes, so the losses are the same."""
    sent, channels = glue_job(tmp_path / "data", None, 6)
    for file in (tmp_path / "data").glob("*.csv"):
        text = file.read_text().replace(",label", ",gold_label")
        for old, new in zip(("complaint", "praise"), labels, strict=True):
            text = text.replace(f",{old}\n", f',"{new}"\n')
        file.write_text(text)
    expected = restore("glue", tree.write(sent, channels=channels))
    manifest = tree.checkpoints / "000001-step-4" / "manifest.json"
    content = json.loads(manifest.read_text())
    content["identity"]["list of labels"] = labels
    manifest.write_text(json.dumps(content))
    for steps in (6, 8):  # The second time, the checkpoint is of format 2.
        assert hosts.run(tree.write(sent | {"max_steps": steps}, channels=channels)) == [0]
        assert f"-step-{steps - 2}.\n" in hosts.last[0].log
    assert [row["loss"] for row in tree.history] == pytest.approx(expected, rel=1e-4)


@pytest.mark.container
def test_the_horovod_loop_resumes(network, tree):
    sent, channels = albert_job(tree.checkpoints / "start", 8)
    expected = restore("albert", tree.write(sent, channels=dict.fromkeys(channels)))
    container = network.start(tree, mounts=channels)
    assert container.wait() == 0
    assert_resumed(tree, container.log, expected)
