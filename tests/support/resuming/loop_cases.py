import argparse
import copy
import os
import random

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


class Patience:
    def __init__(self):
        self.best, self.waited, self.weights = float("inf"), 0, None

    def note(self, score, model):
        self.waited += 1
        if score < self.best:
            self.best, self.waited, self.weights = score, 0, copy.deepcopy(model.state_dict())


class Meter:
    total = 0.0


def flat(weights):
    return torch.cat([each.detach().flatten() for each in weights]).numpy()


def keep_the_best(shared_average):
    """The second epoch is the best, and is kept in each way that scripts have for that."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    scale = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.AdamW([*model.parameters(), scale], 0.1)
    loader = DataLoader(torch.randn(16, 3), 8, shuffle=True)
    best_score, best_weights, best_model = 9, copy.deepcopy(model.state_dict()), None
    replaced_model, not_copied, same_model, ranking = copy.deepcopy(model), None, None, []
    shared_average |= {name: each.detach().clone() for name, each in model.named_parameters()}
    listed_average = [each.detach().clone() for each in model.parameters()]
    current, odd, options = Meter(), Meter(), argparse.Namespace(best_epoch=None)
    even, patience, totals = current, Patience(), []
    for epoch, batches in epochs(4, loader, model=model, optimizer=optimizer):
        meter = Meter()
        for _, inputs in batches:
            loss = (scale * model(inputs) - inputs[:, :2]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            meter.total += loss.item()
            current = odd if epoch % 2 else even
            current.total += 1 + epoch
            for (name, each), mean in zip(model.named_parameters(), listed_average, strict=True):
                shared_average[name] = shared_average[name].lerp(each.detach(), 0.1)
                mean.lerp_(each.detach(), 0.2)
            attempts.step_taken()
        totals.append(meter.total)
        patience.note(score := abs(epoch - 1), model)
        if score < best_score:
            best_score, best_weights = score, copy.deepcopy(model.state_dict())
            best_model, replaced_model = copy.deepcopy(model).eval(), copy.deepcopy(model)
            not_copied, same_model, options.best_epoch = model.state_dict(), model, epoch
            renamed = {f"saved.{name}": each.clone() for name, each in not_copied.items()}
            ranking.append((score, copy.deepcopy([model.state_dict(), optimizer.state_dict()])))
    return {
        "last": flat([*model.parameters(), scale]),
        "best weights": flat(best_weights.values()),
        "best models": flat([*best_model.parameters(), *replaced_model.parameters()]),
        "ranking": flat(each for _, (weights, _) in ranking for each in weights.values()),
        "renamed": flat(renamed.values()),
        "not copied": flat(not_copied.values()),
        "listed average": flat(listed_average),
        "patience": flat(patience.weights.values()),
        "counts": (patience.waited, totals, odd.total, even.total, options.best_epoch),
        "others": (same_model is model, best_model.training),
    }


def keep_the_best_for_a_caller():
    average = {}
    return keep_the_best(average) | {"shared average": flat(average.values())}


def shuffle_in_unison():
    """The inputs are not kept, so the order of their labels must not be."""
    random.seed(0)
    inputs, labels = torch.arange(8), [number % 4 for number in range(8)]
    mismatches = 0
    for _, batches in epochs(3, range(4)):
        order = random.sample(range(8), 8)
        inputs, labels = inputs[order], [labels[index] for index in order]
        shuffled_labels = tuple(labels)
        for _ in batches:
            mismatches += not (inputs % 4).tolist() == labels == list(shuffled_labels)
            attempts.step_taken()
    return {"mismatches": mismatches}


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
            "best": keep_the_best_for_a_caller,
            "unison": shuffle_in_unison,
            "predicting": only_predict,
            "fsdp": lambda: train(is_sharded=True),
        }
    )
