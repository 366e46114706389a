import os

import attempts
import lightning.pytorch as L
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

HOSTS = int(os.environ["SM_HOST_COUNT"])


class Network(L.LightningModule):
    def __init__(self):
        super().__init__()
        first, last = torch.nn.Linear(3, 8), torch.nn.Linear(8, 1)
        self.layers = torch.nn.Sequential(first, torch.nn.Dropout(0.2), last)
        self.losses = []

    def loss(self, batch):
        return (self.layers(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss)
        attempts.step_taken()
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # This opens the loader early.
        optimizer = torch.optim.Adam(self.parameters(), 0.3)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "val_loss"}


class Thawing(Network):
    """It changes its optimizer and steps it by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.layers[0].requires_grad_(False)

    def on_train_epoch_start(self):
        optimizer = self.trainer.optimizers[0]
        optimizer.param_groups[0]["lr"] *= 0.5
        if self.current_epoch == 1 and len(optimizer.param_groups) == 1:
            self.layers[0].requires_grad_(True)
            optimizer.add_param_group({"params": self.layers[0].parameters()})

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers[2].parameters(), 0.1)


class Sharded(Network):
    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


class Stream(IterableDataset):
    def __iter__(self):
        return iter([(torch.randn(3), torch.randn(1)) for _ in range(12)])


def fit(kind=Network, data=None, workers=0, **options):
    L.seed_everything(0)
    examples = TensorDataset(torch.randn(16 * HOSTS, 3), torch.randn(16 * HOSTS, 1))
    model = kind()
    options = {"max_epochs": 3, "strategy": "ddp" if HOSTS > 1 else "auto"} | options
    trainer = L.Trainer(
        default_root_dir=attempts.OUTPUT,
        num_nodes=HOSTS,
        devices=1,
        plugins=[LightningEnvironment()],
        logger=L.loggers.CSVLogger(attempts.OUTPUT),
        enable_model_summary=False,
        **options,
    )
    loader = DataLoader(data, 4) if data else DataLoader(examples, 4, True, num_workers=workers)
    trainer.fit(model, loader, DataLoader(examples, 16))
    losses, score = list(model.losses), trainer.callback_metrics["val_loss"].item()
    if "callbacks" in options:
        trainer.validate(dataloaders=DataLoader(examples, 16), ckpt_path="best")
    weights = [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]
    return {
        "weights": torch.cat([each.detach().flatten() for each in weights]).numpy(),
        "losses": torch.tensor(losses).numpy(),
        "val_loss": score,
        "position": (trainer.global_step, trainer.current_epoch),
        "next draw": torch.rand(1).item(),
    }


def best():
    watchers = [L.callbacks.EarlyStopping("val_loss", min_delta=0.05, patience=2)]
    return fit(max_epochs=9, callbacks=[*watchers, L.callbacks.ModelCheckpoint(monitor="val_loss")])


def own_weights():
    file = attempts.CHECKPOINTS / "own.ckpt"
    saver = L.callbacks.OnExceptionCheckpoint(attempts.CHECKPOINTS, "own")
    if file.exists():
        return fit(lambda: Network.load_from_checkpoint(file))
    return fit(callbacks=[saver])


def fsdp():
    strategy = L.strategies.ModelParallelStrategy(data_parallel_size=HOSTS, tensor_parallel_size=1)
    return fit(Sharded, strategy=strategy, enable_checkpointing=False, max_epochs=2)


if __name__ == "__main__":
    attempts.main(
        {
            "plain": fit,
            "workers": lambda: fit(workers=1, max_epochs=2),
            "accumulated": lambda: fit(accumulate_grad_batches=3, val_check_interval=2),
            "steps": lambda: fit(data=Stream(), max_epochs=-1, max_steps=8),
            "thawing": lambda: fit(Thawing),
            "best": best,
            "own_weights": own_weights,
            "fsdp": fsdp,
        }
    )
