"""Tunes one model on GSM8K with the llm model and with TRL, and compares them.

    python benchmarks/llm/against_trl.py speed GSM8K_FOLDER
    python benchmarks/llm/against_trl.py loss GSM8K_FOLDER
    python benchmarks/llm/against_trl.py answers GSM8K_FOLDER

The folder has train.jsonl and test.jsonl. Both sides get the same examples, mask and precision.
`speed` gives real tokens a second after the first step, and the host's peak memory, with packing
on and no activation checkpointing, for each way to lay 1,024 tokens out. TRL also runs with what
we do only on CPUs: our allocator settings and oneDNN's linear layers. `loss` gives the validation
loss. `answers` tunes only ours, for longer, and counts the greedy answers that end by themselves.
"""

import argparse
import json
import os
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


def run_ours(model, data, options):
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
        generations = layout.output_data / "generations.json"
        return figures | {
            "losses": [row["loss"] for row in steps],
            "tokens_per_second": steps[-1]["tokens_per_second"],
            "peak_gib": peak,
            "answers": json.loads(generations.read_text()) if generations.exists() else [],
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


def compare_loss(model, data):
    theirs = run_trl(model, data, LOSS)
    ours = run_ours(model, data, LOSS | {"sample_generations": 0})
    pairs = zip(ours["losses"], theirs["losses"], strict=True)
    print(f"The steps' losses differ by at most {max(abs(a - b) for a, b in pairs):.1e}.")
    print(f"Validation loss: {ours['eval_loss']:.5f}, and TRL's {theirs['eval_loss']:.5f}.")


def count_endings(model, data):
    ours = run_ours(model, data, LOSS | {"sample_generations": 16})
    for entry in ours["answers"]:
        print(json.dumps(entry["after"]), file=sys.stderr)
    for when in ("before", "after"):
        ended = sum(entry[when]["has_ended"] for entry in ours["answers"])
        print(f"{when.title()}, {ended} of {len(ours['answers'])} answers end by themselves.")
    print(f"Validation loss: {ours['eval_loss']:.5f}.")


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
        if arguments.what == "loss":
            compare_loss(model, data)
        else:
            count_endings(model, data)


if __name__ == "__main__":
    main()
