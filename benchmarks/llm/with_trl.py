"""The yardstick, which against_trl.py starts: one run of TRL's SFTTrainer.

with_trl.py MODEL DATA_FOLDER OPTIONS_AS_JSON RESULT.json [onednn]

A model that was evaluated is left in the folder `trl`, beside the result.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

from trainshed.onednn import speed_up_linear_layers


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.step_ends = []

    def on_step_end(self, *_, **__):
        self.step_ends.append(time.monotonic())


def read(path):
    return datasets.Dataset.from_list([json.loads(line) for line in path.open()])


def main(model, data, options, result, onednn=""):
    clock, validation = Clock(), Path(data, "validation.jsonl")
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
            report_to=[],
            disable_tqdm=True,
            **json.loads(options),
        )
        trainer = trl.SFTTrainer(
            model,
            args=config,
            train_dataset=read(Path(data, "train.jsonl")),
            eval_dataset=read(validation) if validation.exists() else None,
            callbacks=[clock],
        )
        if onednn:
            speed_up_linear_layers(trainer.model)
        trainer.train()
        figures = {}
        if validation.exists():
            figures = trainer.evaluate()
            trainer.save_model(Path(result).with_name("trl"))
    figures["losses"] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    # TRL's own count of tokens has the padding too. This one is right for one epoch, in order.
    rows = list(trainer.train_dataset["input_ids"])[config.per_device_train_batch_size :]
    figures["tokens_per_second"] = sum(map(len, rows)) / (clock.step_ends[-1] - clock.step_ends[0])
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
