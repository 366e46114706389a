"""LayoutLMv2 and LayoutXLM, which work only where detectron2 is installed."""

import importlib.util

import pytest

from support.classifiers import weights
from support.documents import PREFIXES, invoices, tokenizer_for
from support.trees import Tree

HAS_DETECTRON2 = importlib.util.find_spec("detectron2") is not None
SMALL_RESNET = {
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.NUM_GROUPS": 1,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.FPN.OUT_CHANNELS": 8,
}


def write_config(folder, family):
    import transformers

    tokenizer = tokenizer_for(family)
    tokenizer.save_pretrained(folder)
    backbone = transformers.LayoutLMv2Config.get_default_detectron2_config() | SMALL_RESNET
    config = {"model_type": family, "vocab_size": len(tokenizer), "hidden_size": 48}
    config |= {"coordinate_size": 8, "shape_size": 8, "intermediate_size": 48}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"image_feature_pool_shape": [7, 7, 8], "detectron2_config_args": backbone}
    invoices.write_json(folder / "config.json", config | {"pad_token_id": tokenizer.pad_token_id})
    return folder


@pytest.mark.skipif(HAS_DETECTRON2, reason="detectron2 is installed")
def test_they_are_refused_in_words_without_detectron2(hosts, tree, pages, tmp_path):
    sent = PREFIXES | {"num_labels": 4, "config_name": write_config(tmp_path / "xlm", "layoutxlm")}
    assert hosts.run(tree.write(sent, channels=pages)) == [255]
    assert "LayoutXLM need detectron2, which is not installed" in tree.headline


@pytest.mark.skipif(not HAS_DETECTRON2, reason="detectron2 is not installed")
@pytest.mark.parametrize("family", ["layoutlmv2", "layoutxlm"])
def test_they_pretrain_on_two_hosts_and_then_learn_to_tag(hosts, pages, tmp_path, family):
    import transformers
    from PIL import Image

    from trainshed_models.layoutlm.textract import read_pages

    sent = PREFIXES | {"task_name": "mlm", "learning_rate": 3e-3, "eval_on_start": True}
    sent |= {"config_name": write_config(tmp_path / "config", family)}
    first, _ = trees = hosts.trees(2, sent, channels=pages)
    assert hosts.run(*trees) == [0, 0]
    assert first.results["eval_loss"] < first.history[0]["eval_loss"]
    assert {"eval_tia_loss", "eval_tim_loss"} < first.results.keys()

    sent = PREFIXES | {"num_labels": 4, "learning_rate": 5e-3, "num_train_epochs": 10}
    channels = pages | {"model_name_or_path": first.model}
    second = Tree(tmp_path / "second").write(sent, channels=channels)
    assert hosts.run(second) == [0]
    assert "These start untrained: classifier.bias, classifier.weight\n" in hosts.last[0].log
    assert second.results["f1"] > 0.8
    name = "layoutlmv2.visual.backbone.fpn_output2.weight"
    assert not weights(first)[name].equal(weights(second)[name])

    (words,) = read_pages(pages["textract"] / "train-00.png" / "consolidated.json")
    inputs = transformers.AutoProcessor.from_pretrained(second.model)(
        Image.open(pages["images"] / "train-00.png").convert("RGB"),
        [word.text for word in words],
        boxes=[[int(1000 * each) for each in word.box] for word in words],
        return_tensors="pt",
    )
    model = transformers.AutoModelForTokenClassification.from_pretrained(second.model)
    assert model.config.id2label[int(model(**inputs).logits[0, 1].argmax())] == "Seller"
