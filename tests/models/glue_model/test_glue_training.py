"""What one process learns, writes and refuses."""

import json
import shutil
import tarfile

import pytest

from support.classifiers import COMPARABLE, weights
from support.processes import BIN, Logged
from support.trees import PROJECT
from support.weights import largest_difference

GLUE = {"trainshed_model": "glue"}


def test_the_example_learns_and_its_model_loads_in_a_pipeline(tmp_path):
    import transformers

    command = [BIN / "trainshed", "run", PROJECT / "examples/glue/job.yaml", "--engine=processes"]
    assert Logged([*command, "--output", tmp_path / "run"], tmp_path / "log").wait() == 0
    assert json.loads((tmp_path / "run/output/results.json").read_text())["accuracy"] > 0.9
    with tarfile.open(tmp_path / "run" / "model.tar.gz") as model:
        model.extractall(tmp_path / "model", filter="data")
    classify = transformers.pipeline("text-classification", str(tmp_path / "model"))
    answers = classify(["the film was lovely", "the meal was really awful"])
    assert [answer["label"] for answer in answers] == ["praise", "complaint"]


def test_the_steps_are_those_of_transformers_own_trainer(hosts, tree, channels, reviews, tmp_path):
    import csv

    import transformers

    sent = COMPARABLE | {"per_device_train_batch_size": 16, "train_sampling_strategy": "sequential"}
    assert hosts.run(tree.write(sent, channels=channels())) == [0]

    folder = channels()["model_name_or_path"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with (reviews / "train.csv").open() as file:
        rows = list(csv.DictReader(file))[: sent.pop("max_train_samples")]
    examples = [{**tokenizer(row["text"]), "label": int(row["label"] == "praise")} for row in rows]
    transformers.set_seed(42)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    del sent["trainshed_model"]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **sent)
    transformers.Trainer(
        model, arguments, train_dataset=examples, processing_class=tokenizer
    ).train()
    assert largest_difference(weights(tree), model.state_dict()) < 2e-5


def test_it_writes_run_glues_files_and_keeps_checkpoints_out_of_the_model(unsplit):
    tree = unsplit()
    everything = json.loads((tree.output_data / "all_results.json").read_text())
    for phase in ("train", "eval"):
        own = json.loads((tree.output_data / f"{phase}_results.json").read_text())
        assert own.items() <= everything.items()
    assert everything["eval_f1"] == tree.results["f1"]
    account = tree.job_record["account"]
    assert account["is_exact"]
    assert account["parts"]["computing"] + account["parts"]["data"] >= everything["train_runtime"]
    assert json.loads((tree.output_data / "trainer_state.json").read_text())["global_step"] == 9
    assert (tree.output_data / "predict_results_None.txt").read_text().count("\n") == 42
    assert any((tree.output_data / "tensorboard").iterdir())
    assert {file.suffix for file in tree.model.iterdir()} == {".json", ".md", ".safetensors"}


def test_a_regression_from_an_archive_stops_early_and_keeps_its_best(
    hosts, tree, channels, tmp_path
):
    shutil.make_archive(tmp_path / "packed" / "model", "gztar", channels()["model_name_or_path"])
    sent = {"task_name": "STS-B", "early_stopping_patience": 2, "num_train_epochs": 50}
    sent |= {
        "learning_rate": 0.01,
        "optim": "adafactor",
        "dataloader_num_workers": 1,
        "report_to": "all",
    }
    tree.write(
        sent,
        channels={"train": None, "validation": None, "model_name_or_path": tmp_path / "packed"},
    )
    for split, scores in (("train", (0.5, 4.5)), ("validation", (2.0, -1.5))):
        rows = [
            f"the film\t{word}\t{score}\n"
            for word, score in zip(("bad", "good"), scores, strict=True)
        ]
        (tree.data / split / "rows.txt").write_text(
            "sentence1\tsentence2\tscore\n" + "".join(rows * 8)
        )
    assert hosts.run(tree) == [0]
    assert "'report_to' is not needed" in hosts.last[0].log
    losses = [row["eval_loss"] for row in tree.history if "eval_loss" in row]
    assert 3 <= len(losses) < 50
    assert tree.results["eval_loss"] == pytest.approx(min(losses[:-1]))
    assert {"pearson", "spearmanr", "combined_score"} < tree.results.keys()


def test_a_checkpoint_is_not_taken_by_another_model(hosts, tree, channels, unsplit):
    sent = COMPARABLE | {"per_device_train_batch_size": 16, "max_steps": 12}
    shutil.copytree(
        unsplit().checkpoints, tree.write(sent, channels=channels("roberta")).checkpoints
    )
    assert hosts.run(tree) == [255]
    assert "was made for another model" in tree.headline


def test_a_task_comes_from_the_hubs_parquet_files(hosts, tree, channels, tmp_path):
    import pandas

    cached = tmp_path / "hub" / "datasets--nyu-mll--glue"
    (folder := cached / "snapshots" / ("0" * 40) / "sst2").mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    for split, labels in (("validation", [0, 1]), ("test", [-1, -1])):
        table = pandas.DataFrame({"sentence": ["bad", "good"], "label": labels, "idx": [0, 1]})
        table.to_parquet(folder / f"{split}-00000-of-00001.parquet")
    sent = {
        "task_name": "sst2",
        "cache_dir": cached.parent,
        "model_name_or_path": channels()["model_name_or_path"],
    }
    assert hosts.run(tree.write(sent), HF_HUB_OFFLINE="1") == [0]
    assert tree.results["eval_samples"] == 2
    assert "tive\n1\t" in (tree.output_data / "predict_results_sst2.txt").read_text()


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"task_name": "mrpc"}, "train.csv, line 2: there is no column 'sentence1'"),
        ({"task_name": "sst2"}, "train.csv, line 2: the label 'praise' is unknown"),
        ({"label_column": "lable"}, "no column 'lable'. Did you mean 'label'?"),
    ],
)
def test_bad_input_is_named(hosts, tree, channels, sent, cause):
    assert hosts.run(tree.write(GLUE | sent, channels=channels())) == [255]
    assert cause in tree.headline


def test_a_model_that_cannot_be_fetched_is_named_with_the_way_round(hosts, tree, reviews, tmp_path):
    channels = {"training": shutil.copytree(reviews, tmp_path / "reviews")}
    tree.write(GLUE | {"model_name_or_path": "roberta-large"}, channels=channels)
    (channels["training"] / "roberta_large").mkdir()
    assert hosts.run(tree, HF_ENDPOINT="http://127.0.0.1:9", HF_HOME=str(tmp_path)) == [255]
    assert tree.headline.startswith("roberta-large could not be fetched")
    assert "Under network isolation, put the model's files in a channel" in tree.reason
    assert "Did you mean 'roberta_large'?" in tree.reason


def test_optimize_moves_layers_away_from_large_embeddings():
    import torch
    import transformers

    from trainshed_models.glue.stages import divide

    with torch.device("meta"):
        config = transformers.RobertaConfig(vocab_size=50265)
        model = transformers.RobertaForSequenceClassification(config)
    assert divide(model, 2, "speed") == [range(6), range(6, 12)]
    assert divide(model, 2, "memory") == [range(4), range(4, 12)]
