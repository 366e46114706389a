"""One table of the user's own: where it is found, what is held out, and lists of labels."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest

from support.classifiers import COMPARABLE, weights
from support.metric_definitions import undefined_scores
from support.weights import largest_difference
from trainshed.contract.errors import JobError
from trainshed_models.glue.data import open_data
from trainshed_models.glue.declaration import MODEL
from trainshed_models.glue.examples import Example
from trainshed_models.glue.held_out import choose
from trainshed_models.glue.labels import labels_of
from trainshed_models.glue.options import GlueOptions
from trainshed_models.shared.hugging_face.arguments import read_arguments

ROWS = [f"ticket {n % 100},{'rare' if n == 7 else n % 2}" for n in range(150) if n != 107]


@pytest.fixture
def opened(tmp_path):
    """The job's data and its log, given the files of the channel training."""

    def open_files(names=("tickets.csv",), rows=ROWS, has_seen_all=False, **sent):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("\n".join(["text,label", *rows]))
        log = []
        run = SimpleNamespace(
            options=MODEL.parse_options([(key, str(value)) for key, value in sent.items()]),
            channels={"training": tmp_path},
            say=log.append,
            warn=log.append,
            say_not_needed=lambda *_: None,
        )
        data = open_data(run, read_arguments(run, GlueOptions))
        if data.lacks_validation:
            data.hold_out(run, data.labels(), has_seen_all)
        return data, "\n".join(log)

    return open_files


def texts(data, split):
    return [each.texts[0] for each in data.examples(split)]


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (["tickets.csv", "README.txt", "notes.txt", "bert/config.json", "bert/vocab.txt"], 1),
        (["export/part-0.csv", "export/part-1.csv"], 2),
    ],
)
def test_a_lone_table_is_the_training_data(opened, names, count):
    data, _ = opened(names)
    assert [file.name for file in data.files["train"]] == [n.split("/")[-1] for n in names[:count]]


def test_two_tables_that_name_no_split_are_refused(opened):
    with pytest.raises(JobError, match=r"has only holdout\.csv, tickets\.csv"):
        opened(["tickets.csv", "holdout.csv"])


def test_a_seeded_tenth_of_the_texts_is_held_out_with_all_its_rows(opened):
    data, log = opened()
    train, held = texts(data, "train"), texts(data, "validation")
    assert (len({*held}), len({*train}), len(train + held)) == (10, 90, len(ROWS))
    assert "the rows of 10 texts are held out" in log
    assert {*texts(opened(rows=ROWS[::-1])[0], "validation")} == {*held}
    assert {*texts(opened(seed=1)[0], "validation")} != {*held}


@pytest.mark.parametrize("seed", range(5))
def test_each_class_gives_its_share(opened, seed):
    data, _ = opened(rows=[f"ticket {n},{int(n < 20)}" for n in range(100)], seed=seed)
    assert sorted(each.label for each in data.examples("validation")) == ["0"] * 8 + ["1"] * 2


def test_every_class_keeps_a_row_to_train_on(opened):
    data, _ = opened(validation_split_percentage=99)
    assert {each.label for each in data.examples("train")} == {"0", "1", "rare"}


@pytest.mark.parametrize(
    "how",
    [
        {"validation_split_percentage": 0},
        {"do_eval": False},
        {"do_train": True},
        {"rows": ROWS[:9]},
        {"has_seen_all": True},
    ],
)
def test_a_job_that_evaluates_nothing_trains_on_all_rows_and_says_so(opened, how):
    data, log = opened(**how)
    assert len(texts(data, "train")) == len(how.get("rows", ROWS))
    assert not data.args.do_eval
    assert "Nothing is evaluated" in log


def test_rows_that_a_checkpoint_has_trained_on_are_never_evaluated(opened):
    with pytest.raises(JobError, match="the checkpoint has trained on all of them"):
        opened(has_seen_all=True, eval_strategy="epoch")


def test_lists_of_labels_train_as_in_transformers_also_in_a_pipeline(
    hosts, tree, channels, tmp_path
):
    import torch
    import transformers
    from sklearn.metrics import f1_score

    words = ("film", "meal", "lovely", "awful")
    lists = [list(each) for size in (1, 2, 3) for each in itertools.permutations(words, size)]
    rows = "".join(json.dumps({"text": " ".join(each), "labels": each}) + "\n" for each in lists)
    (data := tmp_path / "data").mkdir()
    (data / "train.jsonl").write_text(rows)
    shutil.copy(data / "train.jsonl", data / "test.jsonl")
    sent = COMPARABLE | {"max_steps": 20, "learning_rate": 0.02, "validation_split_percentage": 25}
    given = channels() | {"training": data}
    assert hosts.run(tree.write(sent, channels=given)) == [0]
    assert tree.results["train_samples"] == 30
    assert not undefined_scores(MODEL, tree.history)

    sent |= {"mp_parameters": "partitions=2,microbatches=2", "trainshed_processes_per_host": 2}
    staged = type(tree)(tmp_path / "staged").write(sent, channels=given)
    assert hosts.run(staged) == [0]
    assert largest_difference(weights(tree), weights(staged)) < 1e-3

    classify = transformers.pipeline("text-classification", str(tree.model), top_k=None)
    answers = classify([" ".join(each) for each in lists])
    found = [sorted(each["label"] for each in answer if each["score"] > 0.5) for answer in answers]
    lines = (tree.output_data / "predict_results_None.txt").read_text().splitlines()[1:]
    assert [json.loads(line.split("\t")[1]) for line in lines] == found
    assert max(map(len, found)) > 1

    examples = [Example("", [" ".join(each)], json.dumps(each)) for each in lists]
    held_out = choose(examples, labels_of(examples, None), 42, 25)
    held = [each for each, example in zip(lists, examples, strict=True) if example in held_out]
    truth = torch.tensor([[name in each for name in sorted(words)] for each in held]).float()
    batch = classify.tokenizer(list(map(" ".join, held)), padding=True, return_tensors="pt")
    output = classify.model(**batch, labels=truth)
    assert tree.results["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-4)
    for average in ("micro", "macro"):
        expected = f1_score(truth, output.logits > 0, average=average, zero_division=0)
        assert tree.results[f"{average}_f1"] == pytest.approx(expected)
