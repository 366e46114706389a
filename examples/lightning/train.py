"""A Lightning module. trainshed saves and resumes it, and reads its metrics from the log."""

import argparse
import os

import lightning
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.network = torch.nn.Sequential(
            torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        )

    def training_step(self, batch):
        images, labels = batch
        loss = cross_entropy(self.network(images), labels)
        self.log("train_loss", loss, prog_bar=True)  # What is in the bar becomes a metric.
        return loss

    def validation_step(self, batch):
        images, labels = batch
        logits = self.network(images)
        accuracy = (logits.argmax(1) == labels).float().mean()
        metrics = {"val_loss": cross_entropy(logits, labels), "val_accuracy": accuracy}
        self.log_dict(metrics, prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


# Each hyperparameter in job.yaml arrives as an option.
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--batch_size", type=int, default=32)
options = parser.parse_args()

# For your own data, add a channel `training` to job.yaml, and read SM_CHANNEL_TRAINING's folder.
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
training = DataLoader(TensorDataset(images[:1440], labels[:1440]), options.batch_size, shuffle=True)
validation = DataLoader(TensorDataset(images[1440:], labels[1440:]), options.batch_size)

lightning.seed_everything(0)
trainer = lightning.Trainer(
    max_epochs=options.epochs,
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Classifier(options.lr), training, validation)
# This folder becomes model.tar.gz.
trainer.save_checkpoint(os.path.join(os.environ["SM_MODEL_DIR"], "model.ckpt"), weights_only=True)
