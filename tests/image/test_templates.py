"""The script templates of `init` learn on two hosts, and report it in lines that are read."""

import tarfile

import pytest

import trainshed
from support.containers import IMAGE
from trainshed.client.report.finals import final_metrics


@pytest.mark.container
@pytest.mark.parametrize(
    ("template", "model", "score"),
    [
        ("torch", "model.pt", "val_accuracy"),
        ("trainer", "model.safetensors", "eval_accuracy"),
        ("lightning", "model.ckpt", "val_accuracy"),
        ("keras", "model.keras", "val_accuracy"),
    ],
)
def test_a_template_learns(tmp_path, template, model, score):
    job = trainshed.init(tmp_path / "project", template)
    changes = {"image": IMAGE, "hosts": 2, "epochs": 3}
    run = trainshed.run(job, changes, output=tmp_path / "run", engine="docker")
    assert run.status().state == "Completed"
    assert final_metrics(run)[score] > 0.4  # Chance is 0.1.
    with tarfile.open(run.status().model) as archive:
        assert model in archive.getnames()
