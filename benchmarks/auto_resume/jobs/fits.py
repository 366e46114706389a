"""A small network, trained in each framework by code that knows nothing of auto_resume.

Each function calls `on_step` after every step, and returns the weights.
"""

import functools
import os

import numpy as np

BATCH = 16
STEPS_IN_EPOCH = 25
RANK, RANKS = int(os.environ["SM_CURRENT_HOST_RANK"]), int(os.environ["SM_HOST_COUNT"])


def examples(width):
    draw = np.random.default_rng(0)
    inputs = draw.standard_normal((BATCH * STEPS_IN_EPOCH * RANKS, width), np.float32)
    return inputs, np.sin(inputs[:, :1])


def torch_network(width):
    import torch

    torch.manual_seed(0)
    hidden = [torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Dropout(0.1)]
    return torch.nn.Sequential(*hidden, torch.nn.Linear(width, 1))


def torch_examples(width):
    import torch

    return torch.utils.data.TensorDataset(*map(torch.from_numpy, examples(width)))


def trainer(epochs, width, on_step):
    import torch
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, batch, **_):
            return (model(batch[0]) - batch[1]).square().mean()

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            on_step()

    options = {"num_train_epochs": epochs, "per_device_train_batch_size": BATCH}
    options |= {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments("/tmp/trainer", learning_rate=1e-3, **options)
    model, collate = torch_network(width), torch.utils.data.default_collate
    fit = Trainer(model, arguments, collate, torch_examples(width), callbacks=[Steps()])
    fit.floating_point_ops = lambda _: 0
    fit.train()
    return [each.detach().numpy() for each in model.parameters()]


def lightning(epochs, width, on_step):
    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return (self.network(batch[0]) - batch[1]).square().mean()

        def on_train_batch_end(self, *_):
            on_step()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 1e-3)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    module = Module()
    module.network = torch_network(width)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fit = pl.Trainer(max_epochs=epochs, strategy="ddp", num_nodes=RANKS, devices=1, **quiet)
    fit.fit(module, torch.utils.data.DataLoader(torch_examples(width), BATCH, shuffle=True))
    return [each.detach().numpy() for each in module.parameters()]


def loop(epochs, width, on_step):
    import torch

    from trainshed import resumable

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch_network(width))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    sampler = torch.utils.data.DistributedSampler(data := torch_examples(width))
    loader = torch.utils.data.DataLoader(data, BATCH, sampler=sampler)
    for epoch, batches in resumable.epochs(epochs, loader, model=model, optimizer=optimizer):
        sampler.set_epoch(epoch)
        for _, (inputs, targets) in batches:
            optimizer.zero_grad()
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()
            on_step()
    return [each.detach().numpy() for each in model.parameters()]


def keras_fit(epochs, width, on_step, data, wrap=lambda optimizer: optimizer, callbacks=()):
    import tensorflow as tf

    keras = tf.keras
    keras.utils.set_random_seed(0)
    layers = [keras.Input([width]), keras.layers.Dense(width, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(wrap(keras.optimizers.Adam(1e-3)), "mse")
    steps = keras.callbacks.Callback()
    steps.on_train_batch_end = lambda *_, **__: on_step()
    model.fit(data, epochs=epochs, callbacks=[*callbacks, steps], verbose=0)
    return model.get_weights()


def horovod(epochs, width, on_step):
    import horovod.tensorflow.keras as hvd
    import tensorflow as tf

    hvd.init()
    data = tf.data.Dataset.from_tensor_slices(examples(width)).shard(RANKS, RANK).batch(BATCH)
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    return keras_fit(epochs, width, on_step, data, hvd.DistributedOptimizer, [broadcast])


@functools.cache
def strategy():
    import tensorflow as tf

    return tf.distribute.MultiWorkerMirroredStrategy()


def mirrored(epochs, width, on_step):
    import tensorflow as tf

    with strategy().scope():
        data = tf.data.Dataset.from_tensor_slices(examples(width)).batch(BATCH * RANKS)
        return keras_fit(epochs, width, on_step, data)
