"""Tunes one model on GSM8K with the llm model and with TRL, and compares them.

    python benchmarks/llm/against_trl.py speed GSM8K_FOLDER
    python benchmarks/llm/against_trl.py loss GSM8K_FOLDER
    python benchmarks/llm/against_trl.py answers GSM8K_FOLDER

The folder has train.jsonl and test.jsonl. Both sides get the same examples, mask and precision.
`speed` gives real tokens a second after the first step, and the host's peak memory, with packing
on and no activation checkpointing, for each way to lay 1,024 tokens out. TRL also runs with what
we do only on CPUs: our allocator settings and oneDNN's linear layers. `loss` gives the validation
loss. `answers` tunes for longer, and counts each model's answers that end by themselves.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from trainshed.contract.layout import Layout
from trainshed.dispatch.defaults import KEEP_FREED_MEMORY

COMMON = {
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "activation_checkpointing": False,
    "save_strategy": "no",
}
LOSS = {
    "learning_rate": 1e-4,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 32,  # One batch, since TRL averages the batches' means.
    "logging_steps": 1,
}
EXAMPLES = {"speed": 36, "loss": 96, "answers": 600}
DECODINGS = {"greedy": {"do_sample": False}, "sampled": {"do_sample": True}}
LONGEST_ANSWER = 384
SPEED = {"packing": True, "logging_first_step": True, "logging_steps": 10**6}


def write_examples(source, target, count):
    with target.open("w") as file:
        for row in map(json.loads, source.read_text().splitlines()[:count]):
            prompt = [{"role": "user", "content": row["question"]}]
            completion = [{"role": "assistant", "content": row["answer"]}]
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)


def peak_gib(command, **environment):
    """Runs it, and gives the most that any one of its processes has held."""
    environment["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    process = subprocess.Popen(command, env=os.environ | environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[:3]} failed.")
    return usage.ru_maxrss / 2**20


def run_trl(model, data, options, is_tuned=False):
    result = data.parent / "trl.json"
    script = Path(__file__).with_name("with_trl.py")
    command = [sys.executable, script, model, data, json.dumps(COMMON | options), result]
    peak = peak_gib([*command, "onednn"], **KEEP_FREED_MEMORY) if is_tuned else peak_gib(command)
    return json.loads(result.read_text()) | {"peak_gib": peak}


def run_ours(model, data, options, export=None):
    with tempfile.TemporaryDirectory() as folder:
        layout = Layout(Path(folder))
        layout.config.mkdir(parents=True)
        layout.data.mkdir()
        (layout.data / "training").symlink_to(data)
        sent = COMMON | options | {"trainshed_model": "llm", "model_name_or_path": model}
        layout.hyperparameters.write_text(json.dumps({key: str(sent[key]) for key in sent}))
        layout.input_data_config.write_text('{"training": {}}')
        layout.resource_config.write_text('{"current_host": "algo-1", "hosts": ["algo-1"]}')
        peak = peak_gib([sys.executable, "-m", "trainshed.train"], SAGEMAKER_BASE_DIR=folder)
        lines = (layout.output_data / "metrics.jsonl").read_text().splitlines()
        steps = [row for row in map(json.loads, lines) if "loss" in row]
        figures = json.loads((layout.output_data / "results.json").read_text())
        if export:
            shutil.move(layout.model, export)
        return figures | {
            "losses": [row["loss"] for row in steps],
            "tokens_per_second": steps[-1]["tokens_per_second"],
            "peak_gib": peak,
        }


def compare_speed(model, data, lengths):
    only_training = {"sample_generations": 0, "validation_split_percentage": 0}
    best = {}
    for length in lengths:
        options = SPEED | {"max_length": length, "per_device_train_batch_size": 1024 // length}
        runs = {
            "TRL": run_trl(model, data, options),
            "TRL, tuned for CPUs": run_trl(model, data, options, is_tuned=True),
            "llm": run_ours(model, data, options | only_training),
        }
        for name, run in runs.items():
            speed, peak = run["tokens_per_second"], run["peak_gib"]
            print(f"{name}, rows of {length}: {speed:.1f} tokens/s, {peak:.2f} GiB", flush=True)
            best[name] = max(speed, best.get(name, 0))
    ours = best.pop("llm")
    for name, theirs in best.items():
        print(f"Each at its best, llm has {ours / theirs:.2f} times the speed of {name}.")


def compare_loss(model, data, is_trl_tuned):
    theirs = run_trl(model, data, LOSS, is_trl_tuned)
    ours = run_ours(model, data, LOSS | {"sample_generations": 0}, export=data.parent / "llm")
    pairs = zip(ours["losses"], theirs["losses"], strict=True)
    print(f"The steps' losses differ by at most {max(abs(a - b) for a, b in pairs):.1e}.")
    print(f"Validation loss: {ours['eval_loss']:.5f}, and TRL's {theirs['eval_loss']:.5f}.")


def count_endings(name, folder, data):
    """With transformers alone, and the folder's own template and stop tokens."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [json.loads(line)["prompt"] for line in (data / "validation.jsonl").open()]
    inputs = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    for way, options in DECODINGS.items():
        torch.manual_seed(0)
        rows = model.generate(**inputs, max_new_tokens=LONGEST_ANSWER, **options)
        answers = rows[:, inputs["input_ids"].shape[1] :]
        stop_tokens = torch.tensor(model.generation_config.eos_token_id)
        ended = torch.isin(answers, stop_tokens).any(1)
        texts = tokenizer.batch_decode(answers[ended], skip_special_tokens=True)
        in_form = sum(text.rpartition("\n")[2].startswith("#### ") for text in texts)
        print(
            f"{name}, {way}: {len(texts)} of {len(prompts)} answers end by themselves, "
            f"{in_form} of them at GSM8K's last line.",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=EXAMPLES)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, help=f"to train on; by default {EXAMPLES}")
    parser.add_argument("--lengths", type=int, nargs="+", default=(512, 1024))
    arguments = parser.parse_args()
    model = arguments.model
    if not Path(model).exists():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        data.mkdir()
        count = arguments.examples or EXAMPLES[arguments.what]
        write_examples(arguments.gsm8k / "train.jsonl", data / "train.jsonl", count)
        if arguments.what == "speed":
            compare_speed(model, data, arguments.lengths)
            return
        write_examples(arguments.gsm8k / "test.jsonl", data / "validation.jsonl", 32)
        # The check of the losses has none of our code on TRL's side. The long run needs the speed.
        compare_loss(model, data, is_trl_tuned=arguments.what == "answers")
        if arguments.what == "answers":
            count_endings("llm", Path(folder, "llm"), data)
            count_endings("TRL", Path(folder, "trl"), data)


if __name__ == "__main__":
    main()
