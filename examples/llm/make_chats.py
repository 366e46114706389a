"""Writes toy chats, and a tiny Llama without weights to train on them: make_chats.py FOLDER."""

import itertools
import json
import random
import sys
from pathlib import Path

import tokenizers

THINGS = ["apples", "books", "candles", "lamps", "nails", "pears", "ropes", "spades"]
NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
REQUESTS = ["I need {} {}.", "Please send {} {}.", "Can I order {} {}?", "We are short of {} {}."]


def conversations():
    orders = list(itertools.product(REQUESTS, NUMBERS, THINGS))
    random.Random(0).shuffle(orders)
    for request, number, thing in orders:
        question = {"role": "user", "content": request.format(number, thing)}
        answer = {"role": "assistant", "content": f"Ordered: {thing}, {number} of them."}
        yield {"messages": [question, answer]}


def write_chats(folder, held_out=16):
    folder.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(each) + "\n" for each in conversations()]
    (folder / "train.jsonl").write_text("".join(lines[held_out:]))
    (folder / "validation.jsonl").write_text("".join(lines[:held_out]))


def write_untrained_model(folder):
    folder.mkdir(parents=True, exist_ok=True)
    bytewise = tokenizers.ByteLevelBPETokenizer()
    texts = [message["content"] for each in conversations() for message in each["messages"]]
    texts += ["### User:", "### Assistant:"] * 2
    bytewise.train_from_iterator(texts, special_tokens=["</s>"], show_progress=False)
    bytewise.save(str(folder / "tokenizer.json"), pretty=False)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = {"model_type": "llama", "vocab_size": bytewise.get_vocab_size(), **sizes}
    config |= {"num_attention_heads": 4, "bos_token_id": None, "eos_token_id": 0}
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    for name, content in (("config", config), ("tokenizer_config", tokenizer)):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    write_chats(Path(sys.argv[1]))
    write_untrained_model(Path(sys.argv[1], "tiny-llama"))
