"""A built-in model's served answers are those that its own job's evaluation got.

The tests of albert and faster-rcnn, which train only in the image, check theirs.
"""

import base64
import csv
import importlib
import json
import math
import shutil

import numpy as np
import pytest
from make_data import write_tables

from support.classifiers import write_model
from support.documents import PREFIXES, invoices
from support.documents import write_model as write_layout_model
from support.processes import Hosts
from support.serving import Loaded
from support.translation import TINY
from support.trees import Tree
from trainshed.serve.plan import find_predictor
from trainshed_models.layoutlm.manifests import Classes, read_entries
from trainshed_models.layoutlm.textract import read_pages
from trainshed_models.layoutlm.windows import label_words

CSV, LINES = "text/csv", "application/jsonlines"


def train(folder, hyperparameters, **channels):
    tree = Tree(folder / "ml").write(hyperparameters, channels=channels)
    assert Hosts(folder).run(tree) == [0]
    return tree


def serve(folder, name, **variables):
    assert find_predictor(folder, {}) == (f"trainshed_models.{name}.serving", "torch")
    module = importlib.import_module(f"trainshed_models.{name}.serving")
    return Loaded(module.load, folder, **variables)


def test_fairseq_translates_as_it_did_for_bleu(tmp_path, corpus):
    tree = train(tmp_path, TINY | {"max-update": 120}, training=corpus)
    model = serve(tree.model, "fairseq")
    reply = model.post((corpus / "test.de").read_text() + "\n", "text/plain")
    *served, blank = (answer["translation_text"] for (answer,) in reply.lines)
    assert served == (tree.output_data / "translations.en").read_text().splitlines()
    assert len(set(served)) > 5 and blank == ""
    assert "the model takes 1024" in model.post({"inputs": "Hund " * 1100}).error[1]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """It takes pairs, in columns with names of their own, and cuts most of them."""
    folder = tmp_path_factory.mktemp("glue")
    write_tables(folder / "data")
    for file in (folder / "data").glob("*.csv"):
        _, *rows = csv.reader(file.read_text().splitlines())
        pairs = [[f" {text}", rows[n - 1][0], label] for n, (text, label) in enumerate(rows)]
        with file.open("w") as table:
            csv.writer(table).writerows([["Claim", "Reply", "label"], *pairs])
    sent = {"trainshed_model": "glue", "max_seq_length": 12, "max_steps": 4, "learning_rate": 0.01}
    return train(
        folder, sent, training=folder / "data", model_name_or_path=write_model(folder / "m")
    )


def served_loss(model, tree):
    with (tree.data / "training" / "validation.csv").open() as file:
        rows = list(csv.DictReader(file))
    answers = model.post({"inputs": rows, "parameters": {"top_k": None}}).json
    pairs = zip(rows, answers, strict=True)
    scores = [
        each["score"] for row, both in pairs for each in both if each["label"] == row["label"]
    ]
    return -sum(map(math.log, scores)) / len(rows)


def test_glue_gives_its_evaluations_loss_and_predictions(classifier):
    model = serve(classifier.model, "glue")
    assert served_loss(model, classifier) == pytest.approx(
        classifier.results["eval_loss"], abs=1e-5
    )
    reply = model.post((classifier.data / "training" / "test.csv").read_text(), CSV)
    predicted = (classifier.output_data / "predict_results_None.txt").read_text().splitlines()[1:]
    assert [answer["label"] for (answer,) in reply.lines] == [row.split()[1] for row in predicted]
    assert "trained on pairs" in model.post({"inputs": "one text"}).error[1]


def test_a_glue_export_without_notes_is_cut_where_it_is_told(classifier, tmp_path):
    folder = shutil.copytree(classifier.model, tmp_path / "model")
    (folder / "serving.json").unlink()
    request = {"inputs": {"text": "the film was awful " * 3, "text_pair": "the book was superb"}}
    expected = serve(classifier.model, "glue").post(request).json
    assert serve(folder, "glue", TRAINSHED_MAX_SEQ_LENGTH="12").post(request).json == expected
    assert serve(folder, "glue").post(request).json != expected


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("invoices")
    invoices.write_invoices(folder)
    return {name: folder / name for name in ("textract", "images", "train", "validation")}


def test_layoutlm_tags_words_as_its_evaluation_did(tmp_path, pages):
    sent = PREFIXES | {
        "num_labels": 4,
        "max_seq_length": 24,
        "max_steps": 1,
        "learning_rate": 0,
    }
    start = write_layout_model(tmp_path / "start", "layoutlmv3")
    tree = train(
        tmp_path, sent | {"trainshed_model": "layoutlm"}, model_name_or_path=start, **pages
    )
    model = serve(tree.model, "layoutlm")
    numbers, truth, guesses = model.predictor.model.config.label2id, [], []
    for entry in read_entries(pages["validation"].iterdir(), "labels", Classes(4)):
        name = entry.source_ref.rpartition("/")[2]
        file = pages["textract"] / name / "consolidated.json"
        image = base64.b64encode((pages["images"] / name).read_bytes()).decode()
        inputs = {"textract": json.loads(file.read_text()), "images": [image]}
        answer, (words,) = model.post({"inputs": inputs}).json, read_pages(file)
        assert [each["word"] for each in answer] == [word.text for word in words]
        truth += label_words(words, entry.annotations, 3).tolist() if words else []
        guesses += [numbers[each["entity"]] for each in answer]
    truth, guesses = np.array(truth), np.array(guesses)
    right = ((truth == guesses) & (truth < 3)).sum()
    assert len(truth) == tree.results["n_words"] and 0 < tree.results["f1"] < 1
    assert right / (guesses < 3).sum() == pytest.approx(tree.results["precision"])
    assert right / (truth < 3).sum() == pytest.approx(tree.results["recall"])
    assert "looks at the pages" in model.post(file.read_bytes()).error[1]
    assert model.post({"Blocks": 3}).error == (
        400,
        "The input: expected a Textract response, which has a list of 'Blocks'.",
    )


def test_a_pretrained_layoutlm_guesses_a_masked_word(tmp_path, pages):
    import torch
    import transformers

    sent = {"trainshed_model": "layoutlm", "task_name": "mlm", "max_steps": 1}
    start = write_layout_model(tmp_path / "start", "layoutlm")
    tree = train(tmp_path, sent, model_name_or_path=start, textract=pages["textract"])
    model = serve(tree.model, "layoutlm")
    response = json.loads((pages["textract"] / "train-00.png" / "consolidated.json").read_text())
    assert "only pretrained" in model.post(response).error[1]
    line = next(block for block in response["Blocks"] if block["BlockType"] == "LINE")
    word = next(block for block in response["Blocks"] if block["BlockType"] == "WORD")
    line["Relationships"][0]["Ids"], word["Text"] = [word["Id"]], "[MASK]"
    response["Blocks"][0]["Relationships"][0]["Ids"] = [line["Id"]]
    (answer,) = model.post([{"Blocks": [response["Blocks"][0], line, word]}]).json
    tokenizer = model.predictor.tokenizer
    ids = [tokenizer.cls_token_id, tokenizer.mask_token_id, tokenizer.sep_token_id]
    boxes = [[0] * 4, [int(1000 * edge) for edge in answer["box"].values()], [1000] * 4]
    plain = transformers.LayoutLMForMaskedLM.from_pretrained(tree.model)
    scores = (
        plain(input_ids=torch.tensor([ids]), bbox=torch.tensor([boxes])).logits[0, 1].softmax(0)
    )
    best = {
        "token_str": tokenizer.decode(scores.argmax()),
        "score": pytest.approx(scores.max().item()),
    }
    assert answer["guesses"][0] == best


def test_layoutlm_normalises_texts_as_its_evaluation_did(tmp_path):
    rows = [{"source": f"{letter} and what is cut", "target": letter * 2} for letter in "abcdefgh"]
    (tmp_path / "pairs").mkdir()
    (tmp_path / "pairs" / "all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sent = {"trainshed_model": "layoutlm", "task_name": "seq2seq", "max_steps": 30}
    sent |= {"learning_rate": 0.02, "max_seq_length": 4, "max_target_length": 6}
    channels = dict.fromkeys(("train", "validation"), tmp_path / "pairs")
    tree = train(
        tmp_path, sent, model_name_or_path=write_layout_model(tmp_path / "m", "t5"), **channels
    )
    answers = serve(tree.model, "layoutlm").post([row["source"] for row in rows]).json
    right = [
        each["generated_text"] == row["target"] for each, row in zip(answers, rows, strict=True)
    ]
    assert np.mean(right) == tree.results["acc"] > 0
