"""A published or exported model's files are read for what the model really takes."""

import json
from types import SimpleNamespace

import pytest
from make_data import write_untrained_model


@pytest.fixture
def opened(tmp_path):
    """Opens a folder of that configuration, whose tokenizer a job at 8 tokens has saved."""
    import transformers

    from trainshed_models.shared.hugging_face.pretrained import Pretrained

    write_untrained_model(tmp_path / "words")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "words", model_max_length=8)
    tokenizer("the film", truncation=True)

    def open_model(kind, **values):
        tokenizer.save_pretrained(tmp_path / kind)
        config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **values)
        config.save_pretrained(tmp_path / kind)
        run = SimpleNamespace(channels={}, is_main=False, say=print)
        names = {"model_name_or_path": None, "tokenizer_name": None}
        return Pretrained(run, SimpleNamespace(config_name=str(tmp_path / kind), seed=0, **names))

    return open_model


@pytest.mark.parametrize(
    ("kind", "values", "longest"),
    [
        ("bert", {}, 512),
        ("albert", {}, 512),
        ("layoutlm", {}, 512),
        ("gpt2", {"n_positions": 256}, 256),
        *((kind, {"max_position_embeddings": 514}, 512) for kind in ("roberta", "mpnet")),
        ("layoutlmv3", {"max_position_embeddings": 514}, 512),
        ("t5", {}, 600),
        ("xlnet", {}, 600),
    ],
)
def test_only_the_models_positions_limit_a_later_job(opened, kind, values, longest):
    pretrained = opened(kind, **values)
    assert (pretrained.longest_input(16), pretrained.longest_input(600)) == (16, longest)
    assert len(pretrained.tokenizer.backend_tokenizer.encode("film " * 20).ids) == 22


def test_an_export_does_not_keep_its_jobs_length(opened, tmp_path):
    import transformers

    pretrained = opened("bert", hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    pretrained.tokenizer("the film", truncation=True, max_length=pretrained.longest_input(16))
    model = pretrained.load(transformers.AutoModel)
    replica = SimpleNamespace(run=SimpleNamespace(is_main=True), gather_weights=model.state_dict)
    pretrained.save(type(model), replica, tmp_path / "export")
    assert json.loads((tmp_path / "export" / "tokenizer.json").read_text())["truncation"] is None
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").model_max_length == 512


@pytest.mark.parametrize("stated", [None, 3])
def test_padding_does_not_change_a_decoders_answer(opened, stated):
    import torch
    import transformers

    pretrained = opened("gpt2", n_embd=8, n_layer=1, n_head=1, pad_token_id=stated)
    model = pretrained.load(transformers.AutoModelForSequenceClassification).eval()
    texts = ["the film", "the film was really lovely"]
    alone, padded = (
        model(**pretrained.tokenizer(batch, padding=True, return_tensors="pt")).logits[0]
        for batch in (texts[:1], texts)
    )
    assert torch.allclose(alone, padded, atol=1e-6)


def test_an_encoder_keeps_the_id_that_its_positions_count_from(opened):
    assert opened("roberta", pad_token_id=1).config.pad_token_id == 1
