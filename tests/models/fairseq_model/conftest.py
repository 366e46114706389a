import os
import subprocess

import pytest

from support.processes import BIN
from trainshed.contract.builtin_protocol import WORKSPACE_VARIABLE
from trainshed_models.fairseq.declaration import MODEL
from trainshed_models.shared.run import Run


@pytest.fixture
def make_run(tree, tmp_path, monkeypatch):
    """Rank 0's view of a job, in this process: for checks that need no training."""
    made = []

    def make(hyperparameters, **channels):
        plan = tree.write(hyperparameters, channels=channels or {"training": None}).plan(cpus=1)
        workspace = tmp_path / f"workspace-{len(made)}"
        workspace.mkdir()
        variables = {**plan.variables, **plan.workers[0].variables}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables | {WORKSPACE_VARIABLE: str(workspace)})
            given = [argument[2:].split("=", 1) for argument in plan.program.command[3:]]
            made.append(Run(MODEL, MODEL.parse_options(given)))
        return made[-1]

    monkeypatch.setattr("sys.argv", ["fairseq"])
    return make


@pytest.fixture(scope="session")
def data_bins(corpus, tmp_path_factory):
    """The corpus as fairseq-preprocess binarises it, in both formats."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("mmap", "cached")}
    for name, folder in folders.items():
        command = [BIN / "fairseq-preprocess", "-s", "de", "-t", "en", "--joined-dictionary"]
        command += [f"--{split}pref={corpus / split}" for split in ("train", "valid", "test")]
        command += ["--destdir", folder, "--dataset-impl", name]
        subprocess.run(command, check=True, capture_output=True)
    return folders
