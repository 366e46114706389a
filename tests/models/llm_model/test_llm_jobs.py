"""Real jobs: against TRL, on several hosts, stopped and resumed."""

import json
import math
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support.containers import IMAGE
from support.language_models import small_tokenizer, write_model
from support.logged import scores_without_definition
from support.processes import BIN, Logged
from support.serving import Loaded
from support.sync import on_new_hosts
from support.trees import PROJECT, Tree
from support.weights import largest_difference
from trainshed.contract.archives import extract
from trainshed.serve.hugging_face import tasks
from trainshed_models.llm.declaration import MODEL

# With the usual epsilon, Adam would blow rounding errors in tiny gradients up to whole steps.
STEPS = {
    "max_steps": 20,
    "learning_rate": 2e-3,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "train_sampling_strategy": "sequential",
}
"""Each epoch ends with a step of three examples."""
JOB = STEPS | {"trainshed_model": "llm", "sample_generations": 2, "sample_max_new_tokens": 4}
LORA = {"use_peft": True, "lora_r": 4, "lora_dropout": 0}


def losses(tree):
    return [row["loss"] for row in tree.history if "loss" in row]


def weights(tree):
    return load_file(tree.model / "model.safetensors")


def answers(tree):
    return json.loads((tree.output_data / "generations.json").read_text())


def train_with_trl(method, model, folder, scratch):
    import datasets
    import trl

    def read(name):
        return datasets.Dataset.from_list(list(map(json.loads, (folder / name).open())))

    shared = STEPS | {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": []}
    config, trainer_class = trl.DPOConfig(scratch, **shared), trl.DPOTrainer
    if method == "sft":
        config = trl.SFTConfig(scratch, assistant_only_loss=True, **shared)
        trainer_class = trl.SFTTrainer
    trainer = trainer_class(
        str(model),
        args=config,
        train_dataset=read("train.jsonl"),
        eval_dataset=read("validation.jsonl"),
    )
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row], trainer.evaluate()


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_losses_equal_trls_and_two_hosts_give_the_same_weights(
    hosts, tree, base, data, tmp_path, method
):
    # TRL averages DPO's batches and not its pairs, which differs in an epoch's last step.
    folder = shutil.copytree(data[method], tmp_path / "data")
    rows = (folder / "train.jsonl").read_text().splitlines(keepends=True)
    (folder / "train.jsonl").write_text("".join(rows[: 36 if method == "dpo" else 39]))
    channels = {"training": folder, "model_name_or_path": base}
    assert hosts.run(tree.write(JOB, channels=channels)) == [0]
    theirs, scores = train_with_trl(method, base, folder, tmp_path / "trl")
    print("Largest difference:", max(abs(a - b) for a, b in zip(losses(tree), theirs, strict=True)))
    assert losses(tree) == pytest.approx(theirs, abs=1e-4, rel=0)
    assert tree.results["eval_loss"] == pytest.approx(scores["eval_loss"], abs=1e-4)
    assert not scores_without_definition(MODEL, tree.history)
    if method == "dpo":
        assert losses(tree)[0] == pytest.approx(math.log(2), abs=1e-7)
    else:
        assert tree.results["perplexity"] == pytest.approx(math.exp(tree.results["eval_loss"]))

    engine = {"fsdp": "full_shard"} if method == "dpo" else {}
    trees = hosts.trees(2, JOB | engine | {"gradient_accumulation_steps": 1}, channels=channels)
    assert hosts.run(*trees) == [0, 0]
    assert largest_difference(weights(tree), weights(trees[0])) < 2e-5
    assert answers(trees[0]) == answers(tree)


def test_packed_rows_on_sharded_channels_give_the_unpacked_steps(hosts, tree, base, data):
    """A step has all the examples, so only their arrangement differs."""
    whole = JOB | {"max_steps": 2, "gradient_accumulation_steps": 1, "max_length": 256}
    channels = {"training": data["sft"], "model_name_or_path": base}
    assert hosts.run(
        tree.write(whole | {"per_device_train_batch_size": 39}, channels=channels)
    ) == [0]
    packed = whole | {"packing": True, "gradient_accumulation_steps": 8, "fsdp": "full_shard"}
    packed["gradient_checkpointing"] = True
    trees = hosts.trees(2, packed, channels=channels | {"training": None})
    rows = (data["sft"] / "train.jsonl").read_text().splitlines(keepends=True)
    for number, each in enumerate(trees):
        (each.data / "training" / f"train-{number}.jsonl").write_text("".join(rows[number::2]))
        modes = {"training": {"S3DistributionType": "ShardedByS3Key"}, "model_name_or_path": {}}
        each.input_data_config.write_text(json.dumps(modes))
    shutil.copy(data["sft"] / "validation.jsonl", trees[1].data / "training")
    assert hosts.run(*trees) == [0, 0]
    assert trees[0].results["train_samples"] < 39
    assert losses(trees[0]) == pytest.approx(losses(tree), abs=1e-5)
    assert largest_difference(weights(tree), weights(trees[0])) < 2e-5


def test_a_sharded_adapter_is_stopped_and_resumes_to_exactly_the_unbroken_result(
    hosts, data, tmp_path
):
    """A mixture of experts, in bf16, whose template ends a turn with a token that is new to it."""
    tokenizer = small_tokenizer("HuggingFaceTB/SmolLM2-135M")
    model = write_model(tmp_path / "model", tokenizer, "qwen3_moe")
    (model / "chatml.jinja").write_text(small_tokenizer().chat_template)
    sent = JOB | LORA | {"lora_dropout": 0.1, "fsdp": "full_shard", "bf16": True, "max_steps": 30}
    sent |= {"chat_template_path": "chatml.jinja", "per_device_train_batch_size": 1}
    channels = {"training": data["sft"], "model_name_or_path": model}
    trees = hosts.trees(2, sent, channels=channels)
    with on_new_hosts(trees):
        started = [hosts.start(each) for each in trees]
        started[0].wait_for("metrics: step=3 ")
        started[1].process.terminate()
        assert [host.wait() for host in started] == [143, 143]
    assert 3 <= int(re.search(r"Stopping at step (\d+)", started[0].log)[1]) < 30
    with on_new_hosts(trees):
        assert hosts.run(*trees) == [0, 0]
    assert "Resuming from" in hosts.last[0].log

    unbroken = Tree(tmp_path / "unbroken").write(
        sent | {"trainshed_processes_per_host": 2}, channels=channels
    )
    assert hosts.run(unbroken) == [0]
    assert largest_difference(weights(trees[0]), weights(unbroken)) == 0
    assert answers(trees[0]) == answers(unbroken)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(unbroken.model)
    assert tuned.dtype == torch.bfloat16
    assert tokenizer.decode(tuned.generation_config.eos_token_id) == "<|im_end|><|endoftext|>"
    assert not torch.equal(tuned.lm_head.weight, tuned.get_input_embeddings().weight)
    assert (
        "<|im_start|>" in transformers.AutoTokenizer.from_pretrained(unbroken.model).chat_template
    )


def test_qlora_starts_dpo_at_ln_2_and_exports_the_model_that_it_evaluated(hosts, tree, base, data):
    sent = JOB | LORA | {"load_in_4bit": True, "lora_dropout": 0.5, "max_steps": 4}
    sent |= {"gradient_checkpointing": True, "learning_rate": 0.02}
    channels = {"training": data["dpo"], "model_name_or_path": base}
    assert hosts.run(tree.write(sent, channels=channels)) == [0]
    assert losses(tree)[0] == pytest.approx(math.log(2), abs=1e-7)
    assert tree.results["reward_accuracy"] == 1
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tree.model)
    surprises = []
    for row in map(json.loads, (data["dpo"] / "validation.jsonl").open()):
        render = small_tokenizer().apply_chat_template
        start = len(render(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = render(row["prompt"] + row["chosen"], return_tensors="pt")["input_ids"]
        logits = tuned(ids).logits[0, start - 1 : -1]
        surprises += torch.nn.functional.cross_entropy(
            logits, ids[0, start:], reduction="none"
        ).tolist()
    assert sum(surprises) / len(surprises) == pytest.approx(
        math.log(tree.results["perplexity"]), abs=1e-4
    )


@pytest.mark.container
def test_the_example_learns_to_answer_and_to_stop(tmp_path):
    job = PROJECT / "examples" / "llm" / "job.yaml"
    command = [BIN / "trainshed", "run", job, "--engine=docker", f"--set=image={IMAGE}"]
    command += ["--output", tmp_path / "run"]
    assert Logged(command, tmp_path / "log").wait() == 0
    entries = json.loads((tmp_path / "run" / "output" / "generations.json").read_text())
    assert len(entries) == 3
    for entry in entries:
        assert entry["after"] == {"text": entry["expected"].removesuffix("</s>"), "has_ended": True}
        assert entry["before"] != entry["after"]

    extract(tmp_path / "run" / "model.tar.gz", tmp_path / "model")
    served, replies = Loaded(tasks.load, tmp_path / "model"), {}
    for line in (job.parent / "data" / "validation.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"][:-1]
        replies[messages[-1]["content"]] = served.post({"messages": messages}).json["choices"][0]
    for entry in entries:
        (choice,) = (each for question, each in replies.items() if question in entry["prompt"])
        assert choice["message"]["content"] == entry["after"]["text"]
        assert choice["finish_reason"] == "stop"
