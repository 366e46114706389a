"""Tables give the same examples however they were saved, or an error that gives the line."""

import bz2
import gzip
from types import SimpleNamespace

import numpy as np
import pandas
import pytest

from support.samples import sample
from trainshed.contract.errors import JobError
from trainshed_models.glue.examples import Columns
from trainshed_models.glue.labels import Labels, labels_of, labels_of_model
from trainshed_models.glue.scores import score
from trainshed_models.glue.tasks import TASKS

ROWS = [
    ('He said "no", twice', "1"),
    ("Ünïcode; and\ttabs", "0"),
    ("two\nlines", "1"),
    ("007", "0"),
]
TABLE = pandas.DataFrame({"Text": [t for t, _ in ROWS], "Label": [int(n) for _, n in ROWS]})
SAVED = {
    "a.csv": TABLE.to_csv(index=False).encode(),
    "index.csv": TABLE.to_csv().encode(),
    "excel.CSV": ("sep=;\n" + TABLE.to_csv(index=False, sep=";"))
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "utf16.txt": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "quoted.tsv": TABLE.to_csv(index=False, sep="\t", quoting=1).encode(),
    "floats.csv": b"\n" + TABLE.astype({"Label": float}).to_csv(index=False).encode() + b"\n,\n",
    "title.csv": b"Reviews,\n,\nExported on 3 May, by me\n" + TABLE.to_csv(index=False).encode(),
    "title.tsv": b'"Best" reviews, May\n\n' + TABLE.to_csv(index=False, sep="\t").encode(),
    "a.csv.gz": gzip.compress(TABLE.to_csv(index=False).encode()),
    "bzip2.csv": bz2.compress(TABLE.to_csv(index=False).encode()),
    "a.jsonl": TABLE.to_json(orient="records", lines=True).encode("utf-8-sig"),
    "list.json": TABLE.to_json(orient="records", indent=2).encode(),
    "indented.jsonl": "\n".join(row.to_json(indent=1) for _, row in TABLE.iterrows()).encode(),
    "a.parquet": TABLE.to_parquet(),
}


def read(path, task=None, with_labels=True):
    args = SimpleNamespace(task_name=task, text_columns=None, label_column=None, problem_type=None)
    return list(Columns(args).read([path], with_labels))


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_examples(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert [(*each.texts, each.label) for each in read(tmp_path / name)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"text,label\na,1\nb,c,0\n", "line 3: expected 2 columns"),
        ("a.csv", b'text,label\na,1\n"b,0\nc,1\n', "line 3: its quotes do not match"),
        ("a.csv", b"text,label\na,\n", "line 2: expected one label"),
        ("a.csv", b"text,label,Text\na,1,b\n", "line 1: the header has the column 'text' twice"),
        ("a.csv", b"text,label\n\xe9,1\n", "line 2: not UTF-8"),
        ("a.csv", b"good,1\nbad,0\n", "there is no column 'label'"),
        ("a.csv", b"review,aspect\nflimsy,quality\ndear,price\n", "there is no column 'label'"),
        ("a.csv", b"Title\n\ntext,label\na,1\nb\n", "line 5: expected 2 columns"),
        ("a.tsv", b'id\ttext\tlabel\n1\t"a\n2\tb" c\t0\n', "line 2: expected 3 columns"),
        ("a.csv", b"a,b,c,label\n1,2,3,4\n", "not clear which of the columns"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "b"', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": null, "label": 1}', "line 1: expected text"),
        ("a.parquet", SAVED["a.parquet"][:-9], "not a whole Parquet file"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JobError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("task", "content", "value"),
    [
        ("cola", 'gj04\t0\t*\t"a\n', 0),
        ("sst2", 'sentence\tlabel\n"a\t1\n', 1),
        ("mrpc", '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t"a\tb"\n', 1),
        ("qqp", 'id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\t"a\tb"\t0\n', 0),
        ("stsb", 'index\tgenre\tsentence1\tsentence2\tscore\n0\tnews\t"a\tb"\t3.800\n', 3.8),
        ("mnli", 'sentence1\tsentence2\tlabel1\tgold_label\n"a\tb"\tneutral\tcontradiction\n', 2),
        ("qnli", 'index\tquestion\tsentence\tlabel\n0\t"a\tb"\tnot_entailment\n', 1),
        ("rte", 'index\tsentence1\tsentence2\tlabel\n0\t"a\tb"\tentailment\n', 0),
        ("wnli", 'index\tsentence1\tsentence2\tlabel\n0\t"a\tb"\t1\n', 1),
    ],
)
def test_each_task_reads_glues_own_layout(tmp_path, task, content, value):
    (tmp_path / "train.tsv").write_text(content)
    (example,) = read(tmp_path / "train.tsv", task)
    assert example.texts == ['"a', 'b"'][: len(TASKS[task].texts)]
    assert Labels(TASKS[task].labels, TASKS[task].labels).value(example) == value


def test_a_row_may_be_quoted_over_lines_where_other_quotes_are_text(tmp_path):
    rows = ["question1\tquestion2\tis_duplicate", 'a\t"b\n"\t0', '"c\nd\ne"\tf\t1', '"g" h\t"i"\t0']
    (tmp_path / "train.tsv").write_text("\n".join(rows))
    assert [(*each.texts, each.label) for each in read(tmp_path / "train.tsv", "qqp")] == [
        *(("a", "b", "0"), ("c\nd\ne", "f", "1"), ('"g" h', '"i"', "0"))
    ]


@pytest.mark.parametrize(
    ("task", "header", "kept"),
    [
        ("mnli", "premise,hypothesis,label", ["neutral"]),
        (None, "sentence1,sentence2,gold_label", ["-1", "neutral"]),
        (None, "sentence1,sentence2,label", ["-", "-1", "neutral"]),
    ],
)
def test_only_inference_data_loses_its_rows_without_an_agreed_label(tmp_path, task, header, kept):
    (tmp_path / "a.csv").write_text(f"{header}\na,b,-\nc,d,-1\ne,f,neutral\n")
    assert [each.label for each in read(tmp_path / "a.csv", task)] == kept


@pytest.mark.parametrize(
    ("folder", "task", "rows"),
    [("MRPC", "mrpc", 3668), ("RTE", "rte", 2490), ("SST-2", "sst2", 67349)],
)
def test_the_real_files_lose_no_row_and_no_quote(folder, task, rows):
    path = sample(f"data/glue/{folder}/train.tsv")
    examples = read(path, task)
    assert len(examples) == rows
    assert sum(
        text.count('"') for each in examples for text in each.texts
    ) == path.read_text().count('"')


@pytest.mark.parametrize(
    ("given", "names"),
    [("10 9 9", ["9", "10"]), ("b a", ["a", "b"]), ("1 2.5 0", ()), ("1.5 2.5 oops", ())],
)
def test_labels_are_classes_unless_they_are_fractions(given, names):
    examples = [SimpleNamespace(place="", label=label) for label in given.split()]
    assert labels_of(examples, None).names == names


def test_a_label_in_another_spelling_does_not_become_a_class():
    examples = [
        SimpleNamespace(place=f"line {n}", label=x) for n, x in enumerate(["no", "yes", "Yes."])
    ]
    with pytest.raises(
        JobError, match=r"line 2: the label 'Yes\.' would be a class apart from 'yes'"
    ):
        labels_of(examples, None)


def labelled(*labels):
    return [SimpleNamespace(place=f"line {n}", label=label) for n, label in enumerate(labels, 1)]


@pytest.mark.parametrize(
    "given",
    [
        ("[0, 2]", "[1]", "[]"),
        ("[0 2]", "[1]", "[]"),
        ("['a', 'c, d']", '["b"]', "[]"),
        ("['a' 'c']", "b", "[]"),
        ("[c, a]", "[b]", "[]"),
        ("[1, 0, 1]", "[0, 1, 0]", "[0, 0, 0]"),
        ("[1. 0. 1.]", "[0.0, 1.0, 0.0]", "[false, false, false]"),
        ("a|c", "b", "", "a", "c"),
    ],
)
def test_lists_of_labels_give_their_members_as_the_classes(given):
    examples = labelled(*given)
    trained = labels_of(examples, None)
    for labels in (trained, labels_of_model(trained.names, True, examples)):
        assert (labels.problem_type, len(labels.names)) == ("multi_label_classification", 3)
        assert [labels.classes(each) for each in examples[:3]] == [[0, 2], [1], []]


@pytest.mark.parametrize(
    ("given", "problem_type"),
    [
        (("[bug]", "[idea]"), None),
        (("Food, drink", "Food"), None),
        (("[0, 2]", "[1]"), "single_label_classification"),
    ],
)
def test_a_bracket_or_a_comma_may_be_part_of_one_label(given, problem_type):
    assert labels_of(labelled(*given), problem_type) == Labels(sorted(given))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (("3", "5", "3,5"), "line 3: the label '3,5' may be two classes or a fraction"),
        (("[0.2, 0.8]", "[0.6, 0.4]"), "must have classes, and not fractions"),
        (("[0, 1, 1]", "[1, 0]"), "line 2: expected a 0 or a 1 for each of 3 classes"),
        (("['bug', 'ui']", "['Bug']"), "line 2: the label 'Bug' would be a class apart"),
    ],
)
def test_unclear_lists_are_refused(given, cause):
    with pytest.raises(JobError, match=cause):
        list(map(labels_of(labelled(*given), None).classes, labelled(*given)))


def test_a_models_labels_are_known_in_any_case_and_by_number():
    labels = labels_of_model(["NEGATIVE", "POSITIVE"], False, ())
    assert list(map(labels.value, labelled("positive", "Negative", "1"))) == [1, 0, 1]
    with pytest.raises(JobError, match="the label '1' is unknown"):
        labels_of_model(["0", "2", "5"], False, ()).value(*labelled("1"))


def test_the_metrics_have_their_textbook_values():
    truth, guess = np.array([1, 1, 1, 0, 0]), np.array([1, 1, 0, 1, 0])
    names = ("accuracy", "f1", "matthews_correlation", "pearson", "spearmanr")
    assert list(score(names, truth, guess, 1).values()) == pytest.approx([0.6, 2 / 3, *[1 / 6] * 3])
    assert score(["pearson"], truth, np.ones(5), 1) == {"pearson": 0}
