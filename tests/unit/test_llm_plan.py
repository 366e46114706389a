"""What `trainshed plan` says of an llm job, with no framework."""

import gzip
import json
import re
import subprocess
from importlib.resources import files

import pytest

from support.processes import BIN
from support.trees import PROJECT
from trainshed.client.jobfile.memory import _FAMILIES
from trainshed_models.llm.memory import shape_from_name, shape_of

FULL_SIZE = PROJECT / "examples" / "full-size" / "llm.yaml"
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
ONE_A10G = ("sagemaker.instance_type=ml.g5.2xlarge", "hyperparameters.fsdp=false")
QLORA = ("hyperparameters.use_peft=true", "hyperparameters.load_in_4bit=true")


def plan(*changes):
    command = [BIN / "trainshed", "plan", FULL_SIZE, "--gpus=8", *(f"--set={c}" for c in changes)]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("changes", "fits"), [((), True), (ONE_A10G, False), ((*ONE_A10G, *QLORA), True)]
)
def test_plan_warns_of_a_job_that_cannot_fit(changes, fits):
    text = plan(*changes)
    assert "for 7 billion weights and 8,192 tokens" in text
    assert re.findall(r"Warning: .* GPUs of (\d+) GiB", text) == ([] if fits else ["22"])


def test_the_gpus_of_each_instance_type_are_those_that_ec2_describes():
    packed = (files("moto") / "ec2/resources/instance_types.json.gz").read_bytes()
    described = json.loads(gzip.decompress(packed))
    for family, (gibibytes, counts) in _FAMILIES.items():
        sizes = [name for name in described if re.fullmatch(rf"{family}\.\d*xlarge", name)]
        assert sizes or family in ("p3", "p5e"), family  # moto lacks these.
        for name in sizes:
            (gpus,) = described[name]["GpuInfo"]["Gpus"]
            assert counts.get(name.split(".")[1], 1) == gpus["Count"], name
            assert 0 <= gpus["MemoryInfo"]["SizeInMiB"] / 1024 - gibibytes <= 1, name


def test_plan_reads_the_models_size_and_the_method_from_local_channels(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')
    channels = (f"model_name_or_path={tmp_path}/model", f"training={tmp_path}/pairs.jsonl")
    text = plan(*(f"channels.{each}" for each in channels))
    assert "for 8.03 billion weights and 16,384 tokens" in text


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", 8),
        ("Qwen/Qwen2.5-0.5B", 0.5),
        ("Qwen/Qwen3-30B-A3B", 30),
        ("mistralai/Mixtral-8x7B-v0.1", 56),
        ("HuggingFaceTB/SmolLM2-135M", 0.135),
        ("microsoft/phi-4", None),
    ],
)
def test_a_name_may_tell_the_size(name, billions):
    shape = shape_from_name(name)
    assert (shape and round(shape.weights / 1e9, 3)) == billions


def test_a_configuration_of_another_kind_gives_no_estimate():
    assert shape_of({"n_embd": 768}) is None


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        (["hyperparameters.lora_r=8"], "'lora_r' needs use_peft"),
        (["hyperparameters.use_pfet=true"], "use-peft"),
        (QLORA, "'fsdp' cannot shard 4-bit weights"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(changes, problem):
    assert problem in plan(*changes)
