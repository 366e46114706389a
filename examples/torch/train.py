"""A plain PyTorch loop that runs on any number of GPUs and hosts, and resumes after a stop."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

# Each hyperparameter in job.yaml arrives as an option.
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--batch_size", type=int, default=32)
options = parser.parse_args()

# The first folder becomes model.tar.gz. The second is given back to a job that resumes.
model_folder = Path(os.environ["SM_MODEL_DIR"])
checkpoint = model_folder.parent / "checkpoints" / "last.pt"

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
is_first = dist.get_rank() == 0

# For your own data, add a channel `training` to job.yaml, and read SM_CHANNEL_TRAINING's folder.
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
training = TensorDataset(images[:1440], labels[:1440])
sampler = DistributedSampler(training)
batches = DataLoader(training, options.batch_size, sampler=sampler)

torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
model = torch.nn.parallel.DistributedDataParallel(network.to(device))
optimizer = torch.optim.Adam(model.parameters(), options.lr)

# After a restart in place, only the first host has the newest checkpoint.
saved = [torch.load(checkpoint, "cpu") if is_first and checkpoint.exists() else None]
dist.broadcast_object_list(saved)
epochs_done = 0
if state := saved[0]:
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])
    optimizer.param_groups[0]["lr"] = options.lr
    epochs_done = state["epoch"]
    print(f"Resuming after epoch {epochs_done}.")


def report(epoch, **metrics):
    """trainshed and SageMaker both read lines of this form as metrics."""
    with torch.no_grad():
        logits = network(images[1440:].to(device)).cpu()
    metrics["val_loss"] = cross_entropy(logits, labels[1440:]).item()
    metrics["val_accuracy"] = (logits.argmax(1) == labels[1440:]).float().mean().item()
    values = " ".join(f"{name}={value:.4f}" for name, value in metrics.items())
    print(f"metrics: step={epoch} {values}")


def save(epoch):
    """Under another name first, so that a job that is killed leaves no half of a file."""
    state = {"epoch": epoch, "network": network.state_dict(), "optimizer": optimizer.state_dict()}
    checkpoint.parent.mkdir(exist_ok=True)
    unfinished = checkpoint.with_suffix(".sagemaker-ignore")
    torch.save(state, unfinished)
    unfinished.replace(checkpoint)


if is_first:
    report(epochs_done)
for epoch in range(epochs_done + 1, options.epochs + 1):
    sampler.set_epoch(epoch)
    total = torch.zeros((), device=device)
    for inputs, targets in batches:
        loss = cross_entropy(model(inputs.to(device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    if is_first:
        save(epoch)
        report(epoch, loss=total.item() / len(batches))

if is_first:
    torch.save(network.cpu().state_dict(), model_folder / "model.pt")
dist.destroy_process_group()
