"""What one process learns, writes and refuses."""

import json
import re
import shutil
import tarfile
from types import SimpleNamespace

import pytest

from support.classifiers import weights
from support.documents import PREFIXES, invoices
from support.processes import BIN, Logged
from support.trees import PROJECT, Tree
from trainshed.contract.errors import JobError
from trainshed_models.layoutlm.declaration import MODEL

NER = PREFIXES | {"num_labels": 4}


def test_the_example_learns_and_transformers_alone_tags_a_page_with_it(tmp_path):
    import transformers
    from PIL import Image

    from trainshed_models.layoutlm.textract import read_pages

    example = PROJECT / "examples" / "layoutlm"
    command = [BIN / "trainshed", "run", example / "job.yaml", "--engine=processes"]
    assert Logged([*command, "--output", tmp_path / "run"], tmp_path / "log").wait() == 0
    results = json.loads((tmp_path / "run/output/results.json").read_text())
    assert min(results[name] for name in ("f1", "f1_amount_due", "focus_acc")) > 0.9
    log = (tmp_path / "log").read_text()
    for regex in (MODEL.metrics["eval_focus_acc"], r"'eval_focus_acc': ([\d.]+)[,}]"):
        assert float(re.findall(regex, log)[-1]) == pytest.approx(results["focus_acc"], rel=1e-5)
    with tarfile.open(tmp_path / "run" / "model.tar.gz") as archive:
        archive.extractall(folder := tmp_path / "model", filter="data")
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    (words,) = read_pages(example / "data/textract/validation-00.png/consolidated.json")
    boxes = [[int(1000 * each) for each in word.box] for word in words]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer([word.text for word in words], boxes=boxes, return_tensors="pt")
    image = Image.open(example / "data/images/validation-00.png").convert("RGB")
    seen = transformers.AutoProcessor.from_pretrained(folder).image_processor(image)
    pixels = seen.convert_to_tensors("pt")["pixel_values"]
    guesses = model(**text, pixel_values=pixels).logits[0].argmax(-1).tolist()
    tags = [model.config.id2label[guesses[text.word_ids().index(n)]] for n in range(len(words))]
    assert tags[:5] == ["Seller", "Seller", "other", "other", "Date"]
    assert tags[-4:] == ["other", "Amount Due", "other", "other"]


def test_v1_starts_as_the_bert_in_an_archive_and_then_pretrains_for_tagging(
    hosts, tree, pages, tiny, tmp_path
):
    import torch
    import transformers

    bert = tiny("bert")["model_name_or_path"]
    packed = shutil.make_archive(tmp_path / "packed" / "model", "gztar", bert)
    shutil.make_archive(tmp_path / "responses" / "all", "tar", pages["textract"].parent, "textract")
    sent = {"task_name": "mlm", "learning_rate": 0, "max_steps": 1, "tim_probability": 0.5}
    sent |= {"model_name_or_path": packed, "model_dir": tmp_path / "elsewhere"}
    assert hosts.run(tree.write(sent, channels={"textract": tmp_path / "responses"})) == [0]
    assert "training takes all 31 responses" in hosts.last[0].log
    assert "'tim_probability' is not needed: this model takes no images" in hosts.last[0].log
    assert (tree.model / "model.safetensors").exists()
    ours, theirs = map(transformers.AutoModelForMaskedLM.from_pretrained, (sent["model_dir"], bert))
    assert type(ours) is transformers.LayoutLMForMaskedLM
    ids, boxes = torch.tensor([[2, 5, 4, 9, 3]]), torch.tensor([[[10, 20, 300, 400]] * 5])
    assert torch.allclose(ours(ids, bbox=boxes).logits, theirs(ids).logits, atol=1e-5)

    sent = NER | {"early_stopping_patience": 2, "metric_for_best_model": "eval_f1_seller"}
    sent |= {"learning_rate": 0.01, "num_train_epochs": 40, "max_train_samples": 9}
    channels = pages | {"model_name_or_path": tmp_path / "elsewhere"}
    second = Tree(tmp_path / "second").write(sent, channels=channels)
    assert hosts.run(second) == [0]
    assert "These start untrained: classifier.bias, classifier.weight\n" in hosts.last[0].log
    assert second.results["train_samples"] == 9
    evaluated = [row for row in second.history if "eval_f1_seller" in row]
    assert [row["step"] for row in evaluated] == list(range(3, second.results["step"] + 1, 3))
    assert 3 <= len(evaluated) < 40
    best = max(evaluated[:-1], key=lambda row: row["eval_f1_seller"])
    assert second.results["eval_loss"] == best["eval_loss"]
    assert {file.suffix for file in second.model.iterdir()} == {".json", ".md", ".safetensors"}
    assert weights(second)["layoutlm.embeddings.y_position_embeddings.weight"].any()


def test_v3_learns_all_three_objectives_and_loads_without_their_heads(hosts, tree, pages, tiny):
    import transformers
    from PIL import Image

    from trainshed_models.layoutlm.family import Family
    from trainshed_models.layoutlm.images import pack_thumbnail, unpack_thumbnail
    from trainshed_models.shared.hugging_face.pretrained import Pretrained

    sent = PREFIXES | {"task_name": "mlm", "learning_rate": 3e-3, "eval_on_start": True}
    channels = pages | tiny("layoutlmv3") | {"validation": pages["train"]}
    assert hosts.run(tree.write(sent | {"num_train_epochs": 6}, channels=channels)) == [0]
    for name in ("eval_mlm_loss", "eval_tia_loss", "eval_tim_loss"):
        assert tree.results[name] < 0.9 * tree.history[0][name]
    model, report = transformers.AutoModelForTokenClassification.from_pretrained(
        tree.model, output_loading_info=True
    )
    assert {*report["missing_keys"]} == {"classifier.weight", "classifier.bias"}
    name = "layoutlmv3.patch_embed.proj.weight"
    assert model.state_dict()[name].equal(weights(tree)[name])

    run = SimpleNamespace(channels=pages | {"model_name_or_path": tree.model}, is_main=False)
    args = SimpleNamespace(task_name="ner", max_seq_length=64)
    args.model_name_or_path = args.config_name = args.tokenizer_name = None
    family = Family(run, args, Pretrained(run, args))
    file = pages["images"] / "train-00.png"
    ours = family.image_input(unpack_thumbnail(pack_thumbnail(file, 1, 32), 32)[None])
    processor = transformers.AutoProcessor.from_pretrained(tree.model)
    theirs = processor(Image.open(file).convert("RGB"), ["a"], boxes=[[0] * 4], return_tensors="pt")
    assert (ours["pixel_values"] - theirs["pixel_values"]).abs().max() < 0.02


def test_seq2seq_is_scored_on_what_the_saved_model_generates(hosts, tree, tiny):
    import transformers

    sent = {"task_name": "seq2seq", "learning_rate": 0.01, "num_train_epochs": 40}
    sent |= {"eval_strategy": "no", "save_strategy": "no", "max_target_length": 9}
    tree.write(sent, channels=tiny("t5") | {"train": None, "validation": None})
    (tree.data / "train" / "pairs.csv").write_text("source,target\n" + "1,one\n2,two\n" * 4)
    rows = "source,target\n1,ONE \n2,two\n2,tw\n1,two\n1,one more than fits\n"
    (tree.data / "validation" / "pairs.csv").write_text(rows)
    assert hosts.run(tree) == [0]
    assert (tree.results["acc"], tree.results["n_examples"]) == (0.4, 5)
    assert "validation data has 5 examples; 1 reach" in hosts.last[0].log
    tokenizer = transformers.AutoTokenizer.from_pretrained(tree.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tree.model)
    written = model.generate(**tokenizer(["2", "1"], return_tensors="pt"))
    assert tokenizer.batch_decode(written, skip_special_tokens=True) == ["two", "one"]
    cut = {"truncation": True, "max_length": 9, "return_tensors": "pt"}
    losses = [
        model(**tokenizer(source, text_target=target, **cut)).loss.item()
        for source, target in (row.split(",") for row in rows.splitlines()[1:])
    ]
    assert tree.results["eval_loss"] == pytest.approx(sum(losses) / 5, rel=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("train-02.png/", "lost.png/", "lost.png/consolidated.json, which does not exist"),
        ('"class_id": 2', '"class_id": 4', "class id 4 does not fit num_labels=4"),
        ('"page-num": 1', '"page-num": 0', "'page-num' is 0, but"),
        ("train-02.png/consolidated", "failed", "failed.json: the Textract job failed"),
    ],
)
def test_a_bad_line_is_named(hosts, tree, pages, tiny, tmp_path, old, new, cause):
    responses = shutil.copytree(pages["textract"], tmp_path / "textract")
    invoices.write_json(responses / "failed.json", {"JobStatus": "FAILED"})
    channels = tiny("layoutlm") | {"textract": responses, "train": None}
    lines = (pages["train"] / "invoices.manifest").read_text().splitlines(keepends=True)
    lines[2] = lines[2].replace(old, new)
    (tree.write(NER, channels=channels).data / "train" / "a.manifest").write_text("".join(lines))
    assert hosts.run(tree) == [255]
    assert "a.manifest, line 3: " in tree.headline
    assert cause in tree.headline


@pytest.mark.parametrize(
    ("sent", "absent", "cause"),
    [
        (
            {"early_stopping_threshold": 0},
            "validation",
            "need evaluations, but there is no channel",
        ),
        ({"do_eval": 1}, "validation", "do_eval needs a channel 'validation'"),
        ({}, "train", "needs Ground Truth manifests in a channel 'train'"),
        ({"task_name": "mlm"}, "textract", "needs Textract's responses"),
        ({}, "model_name_or_path", "There is no model to start from"),
        ({"textract_prefix": ""}, None, "Set textract_prefix to 'textract'"),
        ({"model_dir": "s3://bucket/model"}, None, "'model_dir': expected a folder"),
    ],
)
def test_options_that_do_not_fit_the_channels_are_refused(
    hosts, tree, pages, tiny, sent, absent, cause
):
    channels = {name: each for name, each in (pages | tiny("layoutlm")).items() if name != absent}
    assert hosts.run(tree.write(NER | sent, channels=channels)) == [255]
    assert cause in tree.headline


def test_two_archives_in_the_models_channel_are_named(hosts, tree, pages, tiny):
    tree.write(NER, channels=pages | {"model_name_or_path": None})
    for name in ("old", "new"):
        base = tree.data / "model_name_or_path" / name
        shutil.make_archive(base, "gztar", tiny("layoutlm")["model_name_or_path"])
    assert hosts.run(tree) == [255]
    assert "has several archives: new.tar.gz, old.tar.gz" in tree.headline


@pytest.mark.parametrize(
    ("sent", "name"),
    [
        ({"annotation_attr": '"label"', "num_labels": 20}, "layoutlm"),
        ({"task_name": '"seq2seq"'}, "layoutlm"),
        ({"task_name": "MLM", "textract_prefix": "a"}, "layoutlm"),
        ({"task_name": "mrpc"}, "glue"),
    ],
)
def test_jobs_are_told_from_glues(tree, sent, name):
    assert tree.write(sent).plan().program.name == name


def test_an_unknown_task_is_refused_before_any_worker_starts(tree):
    with pytest.raises(JobError, match="'task_name': expected one of ner, mlm, seq2seq"):
        tree.write({"trainshed_model": "layoutlm", "task_name": "qa"}).plan()
