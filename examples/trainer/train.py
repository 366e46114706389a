"""transformers' Trainer. trainshed saves and resumes it, and reads its metrics from the log."""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed

# Each hyperparameter in job.yaml arrives as an option.
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--batch_size", type=int, default=32)
options = parser.parse_args()

# For your own data, add a channel `training` to job.yaml, and read SM_CHANNEL_TRAINING's folder.
digits = load_digits()
examples = [
    {"pixel_values": torch.tensor(image[None] / 16, dtype=torch.float32), "labels": int(label)}
    for image, label in zip(digits.images, digits.target, strict=True)
]

# For a published model, use from_pretrained with its name, or with a channel's folder.
set_seed(0)
config = ViTConfig(
    image_size=8,
    patch_size=4,
    num_channels=1,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_labels=10,
)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


arguments = TrainingArguments(
    output_dir=os.environ["SM_OUTPUT_DATA_DIR"],
    num_train_epochs=options.epochs,
    learning_rate=options.lr,
    per_device_train_batch_size=options.batch_size,
    per_device_eval_batch_size=options.batch_size,
    eval_strategy="epoch",
    logging_strategy="epoch",
    save_strategy="no",
)
trainer = Trainer(
    ViTForImageClassification(config),
    arguments,
    train_dataset=examples[:1440],
    eval_dataset=examples[1440:],
    compute_metrics=accuracy,
)
trainer.train()
trainer.save_model(os.environ["SM_MODEL_DIR"])  # This folder becomes model.tar.gz.
