"""Linear layers through oneDNN give what torch's own give."""

import copy
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers

from trainshed import onednn


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    def pretend(vendor, flags):
        (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\nflags\t\t: fpu {flags}\n")
        monkeypatch.setattr(onednn, "_CPU_INFO", tmp_path / "cpuinfo")

    return pretend


@pytest.fixture
def twins(pretend):
    pretend("AuthenticAMD", "avx2 avx512f")
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 512, "vocab_size": 400}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, num_attention_heads=6, mlp_bias=True, tie_word_embeddings=True, **sizes
    )
    plain = transformers.LlamaForCausalLM(config)
    fast = copy.deepcopy(plain)
    onednn.speed_up_linear_layers(fast)
    return plain, fast


def calls_onednn(work):
    with torch.profiler.profile() as profile:
        work()
    return any("_linear_pointwise" in event.name for event in profile.events())


@pytest.mark.parametrize("frozen", ["nothing", "mlp"])
def test_losses_and_gradients_are_torchs_own(twins, frozen):
    ids, results = torch.randint(400, (3, 11)), []
    for model in twins:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(frozen not in name)
        output = model(ids, labels=ids)
        output.logits.mul_(1)  # Some models change a layer's result in place.
        output.loss.backward()
        gradients = {name: each.grad for name, each in model.named_parameters()}
        results.append({"logits": output.logits, **gradients})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert calls_onednn(lambda: twins[1](ids))


def test_few_rows_and_other_precisions_are_left_to_torch(twins):
    _, fast = twins
    ids = torch.randint(400, (3, 11))
    assert not calls_onednn(lambda: fast(ids[:1]))
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(ids).logits.dtype == torch.bfloat16
    assert not calls_onednn(lambda: fast.double()(ids))


@pytest.mark.parametrize("cpu", [("GenuineIntel", "avx2 avx512f"), ("AuthenticAMD", "avx2")])
def test_other_processors_are_left_to_torch(pretend, cpu):
    pretend(*cpu)
    layer = torch.nn.Linear(512, 512)
    onednn.speed_up_linear_layers(layer)
    assert not calls_onednn(lambda: layer(torch.ones(32, 512)))


def test_the_kernels_of_old_shapes_are_not_kept():
    script = """if True:
        import torch
        from trainshed import onednn
        onednn._is_amd_with_avx512 = lambda: True
        layer = torch.nn.Linear(512, 512)
        onednn.speed_up_linear_layers(layer)
        for rows in (*range(20, 60), 20):
            layer(torch.ones(rows, 512))
    """
    variables = os.environ | {"ONEDNN_VERBOSE": "profile_create"}
    log = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    made = re.findall(r"create:(\w+),cpu,(?:matmul|inner_product),", log)
    assert made == ["cache_miss"] * 41
