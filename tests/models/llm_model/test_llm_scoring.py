"""Scores and exported weights, against what each family's own forward pass gives."""

import copy

import peft
import pytest
import torch
import transformers

from support.language_models import tiny_model
from support.weights import largest_difference
from trainshed.contract.errors import JobError
from trainshed_models.llm import export, memory, scoring
from trainshed_models.llm.adapter import add_adapter
from trainshed_models.llm.attention import FAMILIES
from trainshed_models.llm.mappable import fuse
from trainshed_models.llm.options import LlmOptions
from trainshed_models.llm.scoring import Scorer

LENGTHS = [9, 3, 7]
IDS = torch.randint(3, 128, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))
PLACES = torch.tensor([1, 2, 6, 7, 9, 10, 12, 15, 16, 17])
PADDED = ("bloom", "gemma2", "gpt_oss", "hyperclovax", "mamba", "phimoe", "qwen2_moe")
CHANGES = {"granite": {"logits_scaling": 4}, "hyperclovax": {"logits_scaling": 4}}


def each_alone(model):
    logits = torch.cat([model(ids[None]).logits[0] for ids in IDS.split(LENGTHS)])
    return logits.log_softmax(-1)[PLACES, IDS[PLACES + 1]]


def gradients(model, log_probs):
    model.zero_grad()
    log_probs.sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def with_trained_adapter(model, also_on_head=False, **options):
    config = add_adapter(model, LlmOptions(lora_r=4, **options), also_on_head)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    model.eval()
    return config


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"] | report["unexpected_keys"]
    return model


@pytest.mark.parametrize("family", [*FAMILIES, *PADDED])
def test_examples_score_alike_alone_and_packed_and_in_chunks(family, monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS_AT_ONCE", 4 * 128)
    model = tiny_model(family, **CHANGES.get(family, {}))
    alone = each_alone(model)
    expected = gradients(model, alone)
    scorer = Scorer(model)
    packed = scorer.score(IDS, LENGTHS, PLACES).log_probs
    assert scorer.needs_padding == (family in PADDED)
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(model, packed), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "granite", "cohere", "gemma2"])
def test_the_head_sees_only_learned_tokens_a_chunk_at_a_time(family, monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS_AT_ONCE", 4 * 128)
    model, shapes = tiny_model(family, **CHANGES.get(family, {})), []
    model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape))
    Scorer(model).score(IDS, LENGTHS, PLACES)
    assert sorted(shape[0] for shape in shapes if len(shape) == 2) == [2, 4, 4]
    assert {shape[1] for shape in shapes if len(shape) == 3} == {1}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"also_on_head": True, "use_rslora": True}),
        ("llama", {"lora_target_modules": {"embed_tokens", "q_proj"}}),
        ("llama", {"lora_modules_to_save": {"embed_tokens"}}),
        ("gpt2", {}),
        ("qwen3_moe", {}),
        ("mixtral", {}),
    ],
)
def test_merged_logits_equal_the_adapters(family, options, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 10_000)
    tiny_model(family, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base")
    untrained = each_alone(model)
    config = with_trained_adapter(model, **options)
    expected = each_alone(model)
    assert (expected - untrained).abs().max() > 0.01
    (tmp_path / "merged").mkdir()
    export.export_model(model, torch.float32, tmp_path / "merged")
    export.export_adapter(model, config, tmp_path / "adapter")
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) > 1
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    for each in (load(tmp_path / "merged"), adapted, model):
        torch.testing.assert_close(each_alone(each), expected, atol=1e-4, rtol=0)


def test_a_misspelt_target_is_refused():
    with pytest.raises(JobError, match=r"has no 'v_prj'.*v_proj"):
        with_trained_adapter(tiny_model(), lora_target_modules={"q_proj", "v_prj"})


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_were_fused_on_disk_are_exported_as_published(family, tmp_path):
    from safetensors.torch import load_file

    original = tiny_model(family)
    original.save_pretrained(tmp_path / "base")
    for name in ("fused", "exported"):
        (tmp_path / name).mkdir()
    fuse(
        copy.deepcopy(original.config),
        [tmp_path / "base" / "model.safetensors"],
        tmp_path / "fused",
    )
    assert (
        largest_difference(
            load_file(tmp_path / "fused" / "model.safetensors"), original.state_dict()
        )
        == 0
    )
    model = load(tmp_path / "fused")
    model._weight_conversions = None
    export.export_model(model, torch.float32, tmp_path / "exported")
    files = (tmp_path / name / "model.safetensors" for name in ("base", "exported"))
    assert largest_difference(*map(load_file, files)) == 0


@pytest.mark.parametrize("use_peft", [False, True])
def test_the_estimate_has_the_weights_and_activations_that_torch_has(use_peft):
    model = tiny_model(hidden_size=64, intermediate_size=224, head_dim=16, num_key_value_heads=1)
    shape = memory.shape_of(model.config.to_dict())
    # On a CPU, dropout's mask is larger than on a GPU.
    options = LlmOptions(use_peft=use_peft, lora_r=1, lora_dropout=0)
    assert shape.weights == sum(each.numel() for each in model.parameters() if each.ndim == 2)
    if use_peft:
        add_adapter(model.bfloat16(), options, also_on_head=False)
    scorer = Scorer(model.train())

    def kept_bytes(tokens):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
        with hooks, torch.autocast("cpu", torch.bfloat16):
            scorer.score(torch.ones(tokens, dtype=torch.long), [tokens], PLACES[:1])
        return sum(kept.values())

    measured = (kept_bytes(64) - kept_bytes(32)) / 32
    assert memory.activation_bytes(shape, options, 2, False) == pytest.approx(measured, rel=0.2)
