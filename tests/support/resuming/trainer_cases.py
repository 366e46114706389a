import random

import accelerate
import attempts
import datasets
import peft
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


class Steps(transformers.TrainerCallback):
    def __init__(self):
        self.count = 0

    def on_step_end(self, args, state, control, **_):
        self.count += 1
        attempts.step_taken()


def rows(count, seed=0):
    draw = random.Random(seed)
    texts = ([draw.randrange(1, 20) for _ in range(draw.randrange(2, 7))] for _ in range(count))
    return [{"input_ids": text, "labels": text[0] % 2} for text in texts]


def collate(batch):
    """It masks at random, as the collator for masked language models does."""
    texts = [torch.tensor(row["input_ids"]) for row in batch]
    tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    tokens = tokens * (torch.rand(tokens.shape) > 0.2)
    return {"input_ids": tokens, "labels": torch.tensor([row["labels"] for row in batch])}


def network():
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    return BertForSequenceClassification(BertConfig(vocab_size=20, num_hidden_layers=1, **sizes))


def train(model=None, data=None, callbacks=(), **options):
    options = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.02,
        "logging_steps": 2,
        "save_strategy": "no",
    } | options
    arguments = TrainingArguments(attempts.MODEL, report_to=[], disable_tqdm=True, **options)
    steps = Steps()
    trainer = Trainer(
        model or network(),
        arguments,
        collate,
        data or rows(7 * 2 * arguments.world_size),
        rows(8, seed=1),
        callbacks=[steps, *callbacks],
    )
    output = trainer.train()
    history = trainer.state.log_history
    weights = [getattr(p, "full_tensor", p.detach)() for p in trainer.model.parameters()]
    return {
        "weights": torch.cat([each.detach().flatten() for each in weights]).numpy(),
        "losses": torch.tensor([e.get("loss", e.get("eval_loss", 0)) for e in history]).numpy(),
        "steps": (output.global_step, steps.count),
        "train_loss": output.training_loss,
        "next draw": torch.rand(1).item(),
    }


def best():
    """Early stopping counts across stops, and the best weights are gone from new hosts."""
    return train(
        callbacks=[transformers.EarlyStoppingCallback(2)],
        num_train_epochs=9,
        learning_rate=0.2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    )


def by_length():
    is_old = transformers.__version__.startswith("4")
    option = {"group_by_length": True} if is_old else {"train_sampling_strategy": "group_by_length"}
    return train(data=datasets.Dataset.from_list(rows(20)), gradient_accumulation_steps=2, **option)


def stream():
    data = datasets.Dataset.from_list(rows(12)).to_iterable_dataset().shuffle(seed=1)
    return train(data=data, max_steps=8)


def lora():
    configuration = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1)
    return train(peft.get_peft_model(network(), configuration))


def phases():
    """Two folds, and a second phase that goes on from each."""
    results = {}
    for fold in range(2):
        model = network()
        train(model, rows(8, seed=fold), num_train_epochs=1)
        result = train(model, rows(8, seed=5), num_train_epochs=1)
        results |= {f"{key} {fold}": value for key, value in result.items()}
    return results


def fsdp():
    """accelerate shards only on GPUs, so this shards by hand, and keeps it from wrapping."""
    torch.distributed.init_process_group("gloo")
    model = network()
    fully_shard(model.bert.encoder.layer[0])
    fully_shard(model)
    accelerate.Accelerator.prepare_model = lambda self, model, *_, **__: model
    return train(model, max_grad_norm=0, optim="adamw_torch")


if __name__ == "__main__":
    attempts.main(
        {
            "plain": train,
            "workers": lambda: train(dataloader_num_workers=1),
            **{case.__name__: case for case in (best, by_length, stream, lora, phases, fsdp)},
        }
    )
