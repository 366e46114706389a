import os
import time

import torch
import torch.distributed as dist
from options import RANK, cost, options, steps


def decode_images(index):
    time.sleep(cost("decode_images", 0.02))
    return torch.full((16, 8), index % 7 / 7)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return steps(0.2)

    def __getitem__(self, index):
        return decode_images(index)


class Network(torch.nn.Linear):
    def forward(self, batch):
        time.sleep(cost("forward", 0.14))
        return super().forward(batch)


def augment(batch):
    """This one computes, in Python."""
    end, total = time.monotonic() + cost("augment", 0.004), 0
    while time.monotonic() < end:
        total += 1
    return batch


def update_average(model):
    time.sleep(cost("update_average", 0.03))


def evaluate(model, batches):
    with torch.no_grad():
        for index in range(batches):
            model(decode_images(index))


def write_summaries(loss):
    time.sleep(0.1)


def save_checkpoint(model, seconds):
    torch.save(model.state_dict(), os.path.join(os.environ["SM_MODEL_DIR"], "model.pt"))
    time.sleep(seconds)


def prepare_corpus():
    corpus = []
    for _ in range(300):
        corpus.append(bytearray(b"x") * 2**20)
        time.sleep(0.25)
    return corpus


def main():
    dist.init_process_group("gloo")
    chore = options.chore if RANK == 0 else ""
    if chore == "preparation":
        prepare_corpus()
    dist.barrier()
    network = Network(8, 1)
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(Images(), batch_size=None, num_workers=options.workers)
    for step, batch in enumerate(loader, 1):
        loss = model(augment(batch)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        update_average(model)
        if step % 25 == 0 and RANK == 0:
            print(f"metrics: step={step} loss={loss.item():.3g}")
        if options.chore == "long_evaluation" and step == 100:
            if RANK == 0:
                evaluate(network, 500)
            dist.barrier()
        if chore == "frequent_evaluation" and step % 15 == 0:
            evaluate(network, 15)
        if chore == "inline_evaluation" and step % 15 == 0:
            for index in range(15):
                network(decode_images(index))
        if chore == "summaries":
            write_summaries(loss)
        if chore == "saves" and step % 150 == 0:
            save_checkpoint(network, 3)
        if RANK == 0 and options.slow == "save_checkpoint" and step % 40 == 0:
            save_checkpoint(network, options.by)
    if RANK == 0:
        save_checkpoint(network, 0)
    dist.destroy_process_group()


main()
