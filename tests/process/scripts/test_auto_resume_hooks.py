"""What auto_resume does to a script before any framework trains."""

import subprocess
import sys

import pytest

from trainshed.resumable import epochs

FAKE_TRAINER = "class Trainer:\n    def train(self):\n        print('trained')\n"


def test_a_script_without_a_framework_loads_nothing_more(hosts, tree):
    script = "import sys; print('loaded', sorted(n for n in sys.modules if 'resume' in n))"
    assert hosts.run(tree.write({"trainshed_auto_resume": True}, script=script)) == [0]
    assert "loaded []" in hosts.last[0].log


def test_a_release_that_was_not_tested_is_left_alone(hosts, tree):
    script = "from transformers.trainer import Trainer\nTrainer().train()\nTrainer().train()"
    tree.write({"trainshed_auto_resume": True}, script=script)
    (tree.code / "transformers").mkdir()
    (tree.code / "transformers/__init__.py").write_text("__version__ = '4.30.2'")
    (tree.code / "transformers/trainer.py").write_text(FAKE_TRAINER)
    assert hosts.run(tree) == [0]
    assert hosts.last[0].log.count("trained\n") == 2
    assert tree.job_record["warnings"][0] == (
        "auto_resume cannot keep the work of Trainer.train: it was tested with transformers "
        "4.57 and 5.27, and the script has 4.30.2."
    )


def test_a_script_sees_only_its_own_checkpoints(hosts, tree):
    script = """
    import glob, os, pathlib, shutil
    folder = os.environ["SAGEMAKER_BASE_DIR"] + "/checkpoints"
    assert os.listdir(folder) == [path.name for path in pathlib.Path(folder).rglob("*")] == ["own"]
    assert glob.glob(folder + "/*") == [folder + "/own"]
    shutil.copytree(folder, os.environ["SM_MODEL_DIR"], dirs_exist_ok=True)
    shutil.rmtree(folder)
    """
    (tree.write(script=script).checkpoints / "trainshed-resume/fit").mkdir(parents=True)
    (tree.checkpoints / "own").touch()
    assert hosts.run(tree) == [0]
    assert [path.name for path in tree.model.iterdir()] == ["own"]


def test_a_python_without_trainshed_can_import_the_loops_module(hosts, tree, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    tree.write(
        script="from trainshed.resumable import epochs\nprint(len(list(epochs(3, []))), 'left')"
    )
    assert hosts.run(tree.start_with("run.sh", f"{tmp_path}/bare/bin/python main.py")) == [0]
    assert "3 left" in hosts.last[0].log


def test_outside_a_job_the_loop_only_counts():
    found = [(epoch, *batch) for epoch, batches in epochs(2, "ab", best={}) for batch in batches]
    assert found == [(0, 0, "a"), (0, 1, "b"), (1, 0, "a"), (1, 1, "b")]
    with pytest.raises(TypeError, match="best, of type float, has no state_dict"):
        epochs(2, "ab", best=0.5)


@pytest.mark.parametrize(
    ("options", "is_on"),
    [
        ("", True),
        ("sagemaker: {checkpoints: false}", False),
        ("sagemaker: {checkpoints: false}\nenvironment: {TRAINSHED_MAX_RESTARTS: '1'}", True),
    ],
)
def test_a_rehearsal_decides_as_the_cloud_would(run, tmp_path, options, is_on):
    with (tmp_path / "job.yaml").open("a") as file:
        file.write(f"\n{options}")
    command = run("import os; print('on:', 'JOB_AUTO_RESUME' in os.environ)", "--engine=processes")
    assert command.wait() == 0
    assert f"on: {is_on}" in command.log
