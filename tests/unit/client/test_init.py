"""`init`: its templates, and the job file that it writes for someone's script."""

import os
from pathlib import Path

import pytest

import trainshed
from trainshed import JobError
from trainshed.client.jobfile.job_file import read_job_file
from trainshed.client.jobfile.rehearsal import container_rehearsal
from trainshed.dispatch.catalog import built_in_models

TEMPLATES = ["torch", "trainer", "lightning", "keras"]
TEMPLATES += [model.name for model in built_in_models().values()]


@pytest.fixture
def drafted(write):
    def drafted(script, **more):
        write({"train.py": script, **more})
        return read_job_file(trainshed.init())

    return drafted


def arguments(file):
    command = container_rehearsal(file, 1, 0).check().program.command
    return list(command[command.index("train.py") + 1 :])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_stands_alone_and_can_be_submitted(tmp_path, name):
    job = trainshed.init("new/project", name)
    assert trainshed.request(job)["ResourceConfig"]["InstanceType"].startswith("ml.m5")
    for channel in read_job_file(job).channels.values():
        assert channel.local.is_relative_to(tmp_path / "new/project")


def test_an_empty_folder_gets_the_torch_template():
    assert trainshed.init() == Path("job.yaml")
    assert sorted(os.listdir()) == ["job.schema.json", "job.yaml", "train.py"]
    assert "import torch\n" in Path("train.py").read_text()


@pytest.mark.parametrize(
    ("mine", "template"), [("job.yaml", None), ("train.py", "keras"), ("data/mine.csv", "glue")]
)
def test_nothing_is_written_if_something_is_in_the_way(write, mine, template):
    write({mine: "mine"})
    with pytest.raises(JobError, match="is already there, so nothing was written"):
        trainshed.init(template=template)
    assert {str(p): p.read_text() for p in Path().rglob("*") if p.is_file()} == {mine: "mine"}


@pytest.mark.parametrize(
    ("files", "options", "problem"),
    [
        ({}, {"template": "tourch"}, "Did you mean 'torch'"),
        ({"a.py": "", "b.py": ""}, {}, "Choose one with --script: a.py, b.py"),
        ({"a.py": ""}, {"script": "b.py"}, "there is no b.py"),
        ({"a.py": "print 1"}, {}, "a.py cannot be read as Python: .*line 1"),
        ({"a.py": ""}, {"script": "a.py", "template": "torch"}, "not both"),
        ({"file": ""}, {"folder": "file/below"}, "No project can be started in file/below"),
    ],
)
def test_a_refusal_says_why(write, files, options, problem):
    write(files)
    with pytest.raises(JobError, match=problem):
        trainshed.init(**options)
    assert sorted(os.listdir()) == sorted(files)


@pytest.mark.parametrize(
    ("files", "script"),
    [
        ({"main.py": "", "generate.py": "parser.parse_args()", "setup.py": ""}, "main.py"),
        ({"fit.py": "if __name__ == '__main__': ...", "model.py": ""}, "fit.py"),
        ({"src/train.py": "", "src/data.py": ""}, "src/train.py"),
        ({"on: yes #1.py": ""}, "on: yes #1.py"),
    ],
)
def test_a_folder_with_a_script_gets_only_a_job_file(write, files, script):
    write(files)
    assert read_job_file(trainshed.init()).script == script
    assert {str(path) for path in Path().rglob("*.*")} == {*files, "job.yaml"}


@pytest.mark.parametrize(
    ("code", "distribution"),
    [
        ("import sklearn", "none"),
        ("import horovod.torch as hvd", "mpi"),
        ("dist.init_process_group('gloo')", "torch"),
        ("dist.init_process_group('gloo')\nmp.spawn(main)", "none"),
        ("from transformers import Trainer\nTrainer().train()", "torch"),
        ("import lightning as L\nL.Trainer().fit()", "torch"),
        ("tf.distribute.MultiWorkerMirroredStrategy()", "mirrored"),
    ],
)
def test_the_distribution_follows_the_code_that_the_script_imports(drafted, code, distribution):
    assert drafted("import helper", **{"helper.py": code}).spec.distribution == distribution


def test_only_defaults_that_arrive_unchanged_are_given(drafted, capsys):
    script = """
        parser.add_argument("-l", "--learning-rate", type=float, default=1e-5)
        parser.add_argument("-n", type=int, default=-3)
        parser.add_argument("--optimizer", default="no")
        parser.add_argument("--amp", action="store_true")
        parser.add_argument("--untyped", default=3)
        parser.add_argument("--shuffle", type=bool, default=False)
        parser.add_argument("--version", default="1.10")
        parser.add_argument("--text", default="true")
        parser.add_argument("--layers", type=int, nargs="+", default=2)
        parser.add_argument("--api_key", default="abcd1234efgh5678")
        parser.add_argument("-wd", type=float, default=0.1)
        parser.add_argument("--device", default=best_device())
        parser.add_argument("--base", required=True)
        parser.add_argument("corpus")
    """
    given = ["--learning-rate", "1.0e-05", "-n=-3", "--optimizer", "no"]
    assert arguments(drafted(script)) == given
    assert "abcd1234" not in Path("job.yaml").read_text()
    notes = capsys.readouterr().err
    assert all(each in notes for each in ("needs base", "needs corpus", "SM_MODEL_DIR"))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("@click.option('--lr', default=0.5)\ndef main(): ...", "--lr 0.5"),
        ("flags.DEFINE_integer('steps', 7, 'How many')", "--steps 7"),
        ("p.add_subparsers().add_parser('a').add_argument('--n', type=int, default=1)", ""),
        ("LightningCLI(Model)", "fit"),
        ("p.add_argument('--save-dir', default='out')", "--save-dir /opt/ml/model"),
        ("p.add_argument('--save', default='a/best.pt')", "--save /opt/ml/model/best.pt"),
        ("p.add_argument('--model_dir'), p.add_argument('--out_dir')", "--out_dir /opt/ml/model"),
        ("p.add_argument('--model-dir', default=os.environ['SM_MODEL_DIR'])", ""),
        (
            "p = HfArgumentParser((Mine, TrainingArguments))\nif args.do_train: ...",
            "--do_train True --output_dir /opt/ml/model",
        ),
    ],
)
def test_each_parser_gets_arguments_that_it_takes(drafted, script, expected):
    assert arguments(drafted(script)) == expected.split()


def test_a_note_names_the_options_for_the_data_and_the_model(drafted, write, capsys):
    write({"data/train.csv": "1"})
    drafted(
        "import argparse; p = argparse.ArgumentParser()\n"
        "p.add_argument('--data', default='data/train.csv'); p.add_argument('--out', default='out')"
    )
    notes = capsys.readouterr().err
    assert "data/train.csv travels with the code" in notes
    assert "set `out: /opt/ml/model`" in notes


@pytest.mark.parametrize(("options", "is_told"), [("", True), ("num_nodes=2", False)])
def test_a_lightning_script_is_told_to_count_its_hosts(drafted, capsys, options, is_told):
    drafted(f"import lightning as L\nL.Trainer({options}).fit()")
    assert ("give the Trainer num_nodes=" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize(("head", "is_told"), [("", True), ("import trainshed.resumable", False)])
def test_a_torch_loop_is_told_how_to_resume(drafted, capsys, head, is_told):
    drafted(f"{head}\nloss.backward()")
    assert ("needs trainshed.resumable.epochs" in capsys.readouterr().err) == is_told


def test_folders_that_the_script_reads_become_channels(drafted, tmp_path, capsys):
    script = """
        parser.add_argument("--data", default="./corpus")
        os.environ["SM_CHANNEL_TEST"], os.environ["SM_CHANNEL_WEIGHTS"]
    """
    file = drafted(script, **{"corpus/a": "", "data/test/b": ""})
    folders = {name: channel.local for name, channel in file.channels.items()}
    assert folders == {"data": tmp_path / "corpus", "test": tmp_path / "data/test"}
    assert arguments(file) == ["--data", "/opt/ml/input/data/data"]
    assert "reads the channel weights" in capsys.readouterr().err
