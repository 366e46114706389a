import os

import attempts
import torch
import torch.distributed.fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainshed.resumable import epochs


def train(accumulated=1, is_sharded=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    examples, sampler = TensorDataset(torch.randn(32, 3), torch.randn(32, 1)), None
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.init_process_group("gloo")
        wrap = torch.distributed.fsdp.fully_shard if is_sharded else DistributedDataParallel
        model, sampler = wrap(model), DistributedSampler(examples)
    loader = DataLoader(examples, 8, shuffle=not sampler, sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    sums = {"loss": 0.0, "epochs": 0}
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "sums": sums}
    for epoch, batches in epochs(3, loader, **objects):
        if sampler:
            sampler.set_epoch(epoch)
        for index, (inputs, targets) in batches:
            loss = (model(inputs) - targets).square().mean()
            loss.backward()
            sums["loss"] += loss.item()
            if (index + 1) % accumulated == 0:
                optimizer.step()
                optimizer.zero_grad()
            attempts.step_taken()
        schedule.step()
        sums["epochs"] += 1
    weights = [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]
    return {"weights": torch.cat([each.detach().flatten() for each in weights]).numpy(), **sums}


if __name__ == "__main__":
    attempts.main(
        {
            "plain": train,
            "accumulated": lambda: train(accumulated=2),
            "fsdp": lambda: train(is_sharded=True),
        }
    )
