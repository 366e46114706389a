"""Shows what each rank of an FSDP job holds while it loads, trains, saves and exports a model.

    python benchmarks/llm/sharded_memory.py [RANKS]

The model is SmolLM2, widened to about 0.8 billion random weights. It takes two steps with LoRA, on
two hosts that are local processes, and is exported merged. Only anonymous memory counts, since the
pages of a mapped file are shared, and the kernel may drop them.
"""

import collections
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDER = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
}


def write_job(folder, ranks):
    """Returns the weights' size in GiB."""
    config = transformers.AutoConfig.from_pretrained(BASE, **WIDER)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype="float32")
    model.save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained(folder / "model")
    rows = [json.dumps({"prompt": f"{n} + 1 =", "completion": f" {n + 1}"}) for n in range(64)]
    (folder / "train.jsonl").write_text("\n".join(rows))
    options = {"fsdp": "full_shard", "use_peft": True, "max_steps": 2, "sample_generations": 0}
    job = {
        "model": "llm",
        "hosts": 2,
        "channels": {"training": "train.jsonl", "model_name_or_path": "model"},
        "hyperparameters": options | {"per_device_train_batch_size": 1},
        "settings": {"processes_per_host": ranks // 2},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return model.get_memory_footprint() / 2**30


def peaks_of(command):
    """Each rank's, in GiB, from 50 readings a second."""
    peaks = collections.defaultdict(float)
    while command.poll() is None:
        for process in command.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                rank, memory = process.environ().get("RANK"), process.memory_info()
                peaks[rank] = max(peaks[rank], (memory.rss - memory.shared) / 2**30)
        time.sleep(0.02)
    peaks.pop(None, None)
    return peaks


def main(ranks=4):
    with tempfile.TemporaryDirectory() as folder:
        size = write_job(Path(folder), int(ranks))
        run = [Path(sys.executable).with_name("trainshed"), "run", "job.yaml", "--engine=processes"]
        command = psutil.Popen(run, cwd=folder, stdout=sys.stderr)
        peaks = peaks_of(command)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, run)
    print(f"The weights take {size:.2f} GiB.")
    for rank, peak in sorted(peaks.items()):
        print(f"Rank {rank} held at most {peak:.2f} GiB.")


if __name__ == "__main__":
    main(*sys.argv[1:])
