import copy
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


lowest_loss = float("inf")


class Careless:
    """Names only its model, and has two phases."""

    def train(self):
        global lowest_loss
        torch.manual_seed(0)
        model, teacher = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
        teacher.state_dict = lambda: 1 / 0  # It never changes, so it must not be saved.
        average = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        self.updates, step, sign, history = 0, 0, 1, []
        record = {"history": history}
        loader = DataLoader(torch.randn(16, 3), 8, shuffle=True)
        for _phase in range(2):
            for _epoch, batches in epochs(3, loader, model=model):
                total, sign = torch.zeros(()), -sign
                for _, inputs in batches:
                    step += 1
                    errors = model(inputs) - sign * teacher(inputs)
                    loss = errors.square().mean() * min(1, step / 8)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    self.updates += 1
                    total += loss.detach()
                    average.weight.data.lerp_(model.weight.data, 0.1)
                    attempts.step_taken()
                self.schedule.step()
                last_total = total.item()
                history.append(last_total)
                lowest_loss = min(lowest_loss, last_total)
        return {
            "weights": torch.cat([model.weight, average.weight]).detach().numpy(),
            "counts": (step, self.updates),
            "losses": (history, record["history"] is history, last_total, lowest_loss),
        }


def only_predict():
    """Beside an optimizer that never steps."""
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())  # noqa: F841
    for _, batches in epochs(1, range(8), model=model):
        for _ in batches:
            model(torch.ones(3))
            attempts.step_taken()
    return {}


if __name__ == "__main__":
    attempts.main(
        {
            "plain": train,
            "accumulated": lambda: train(accumulated=2),
            "careless": lambda: Careless().train(),
            "predicting": only_predict,
            "fsdp": lambda: train(is_sharded=True),
        }
    )
