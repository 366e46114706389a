"""The starting model: what is refused, and what loading it costs."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from support.language_models import small_tokenizer, tiny_model
from trainshed.contract.errors import JobError
from trainshed_models.llm.adapter import add_adapter
from trainshed_models.llm.base import BaseModel
from trainshed_models.llm.export import export_model
from trainshed_models.llm.options import LlmOptions
from trainshed_models.llm.scoring import Scorer


def load(folder):
    run = SimpleNamespace(channels={"model_name_or_path": folder}, is_main=False)
    return BaseModel(run, LlmOptions()).load_model(hardware=None)


def test_the_weights_stay_in_their_file_until_they_are_sharded(base):
    model = load(base)
    add_adapter(model, LlmOptions(), also_on_head=False)
    lines = Path("/proc/self/maps").read_text().splitlines()
    mapped = [line.split()[0].split("-") for line in lines if line.endswith(".safetensors")]
    frozen = [each.data_ptr() for each in model.parameters() if not each.requires_grad]
    assert len(frozen) == 20
    for address in frozen:
        assert any(int(start, 16) <= address < int(end, 16) for start, end in mapped)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"num_hidden_layers": 3}, "lacks 9 of the weights of a LlamaForCausalLM"),
        ({"model_type": "bert"}, "has a bert model, which is no causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, r"has quantised weights \(awq\)"),
    ],
)
def test_a_model_that_would_train_to_nonsense_is_refused(base, tmp_path, changes, problem):
    file = shutil.copytree(base, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(JobError, match=problem):
        load(file.parent)


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_vision_tower_is_kept_but_not_trained(tmp_path, use_peft):
    text = tiny_model("gemma3_text", vocab_size=len(small_tokenizer())).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    small_tokenizer().save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base").train()
    if use_peft:
        add_adapter(model, LlmOptions(), also_on_head=False)
    ids = torch.arange(20, 28)
    Scorer(model).score(ids, [5, 3], torch.tensor([1, 5])).log_probs.sum().backward()
    # DDP would wait for the gradient of a trained weight that text does not reach.
    assert {each.grad is not None for each in model.parameters() if each.requires_grad} == {True}
    (tmp_path / "tuned").mkdir()
    export_model(model, torch.float32, tmp_path / "tuned")
    loaded = transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(
        loaded(tmp_path / "tuned").state_dict(), loaded(tmp_path / "base").state_dict()
    )
