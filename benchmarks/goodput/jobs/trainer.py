import os
import time

import torch
from options import cost, options, steps
from transformers import Trainer, TrainerCallback, TrainingArguments


class Texts(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return tokenize(index)


def tokenize(index):
    time.sleep(cost("tokenize", 0.015))
    return torch.full((8,), index % 7 / 7)


def pad_batch(rows):
    time.sleep(cost("pad_batch", 0.01))
    return {"features": torch.stack(rows), "labels": torch.zeros(len(rows), 1)}


class Network(torch.nn.Linear):
    def forward(self, features, labels):
        time.sleep(cost("forward", 0.15))
        return {"loss": (super().forward(features) - labels).square().mean()}


class Averaging(TrainerCallback):
    def on_step_end(self, *_, **__):
        time.sleep(cost("on_step_end", 0.02))


is_thorough = options.chore == "evaluation_and_saves"
arguments = TrainingArguments(
    os.environ["SM_MODEL_DIR"],
    max_steps=steps(0.2),
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    dataloader_num_workers=options.workers,
    eval_strategy="steps" if is_thorough else "no",
    eval_steps=60,
    save_steps=100 if is_thorough else 10**6,
    save_total_limit=2,
    logging_steps=20,
    remove_unused_columns=False,
    disable_tqdm=True,
)
trainer = Trainer(
    Network(8, 1),
    arguments,
    data_collator=pad_batch,
    train_dataset=Texts(10_000),
    eval_dataset=Texts(31),
    callbacks=[Averaging()],
)
trainer.train()
trainer.save_model()
