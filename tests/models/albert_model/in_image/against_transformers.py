"""Exits with an error unless our network equals transformers': against_transformers.py FOLDER.

Logits and gradients are compared for the folder's weights, again after an export, and as served.
"""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import safetensors.numpy
import tensorflow as tf
import torch
import transformers

from trainshed.serve.predictor import Setup
from trainshed.serve.settings import read_settings
from trainshed_models.albert import serving
from trainshed_models.albert.config import read_config
from trainshed_models.albert.network import Albert, initial_weights
from trainshed_models.albert.pretraining import write_model
from trainshed_models.albert.starting_point import MODEL_FILE, with_stored

folder = Path(sys.argv[1])
config = read_config(folder)
weights = with_stored(
    SimpleNamespace(say=print), initial_weights(config, 0), folder / MODEL_FILE, True
)
network = Albert(config, weights, tf.float32)
with tempfile.TemporaryDirectory() as exported:
    write_model(network, None, Path(exported))
    again = safetensors.numpy.load_file(Path(exported, MODEL_FILE))
    assert all((again[name] == weights[name]).all() for name in weights)
    ours_in_torch, report = transformers.AlbertForPreTraining.from_pretrained(
        exported, output_loading_info=True
    )
    assert not any(report.values()), report

tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
pairs = (
    ["The cat woke in the kitchen.", "Then the dog ate."],
    ["At last it slept.", "The bird woke."],
)
inputs = tokenizer(*pairs, padding=True, return_tensors="pt", return_token_type_ids=True)
positions = np.array([[1, 4, 9], [2, 3, 7]], np.int32)
names = {"input_ids": "input_ids", "input_mask": "attention_mask", "segment_ids": "token_type_ids"}
batch = {ours: tf.constant(inputs[theirs].numpy(), tf.int32) for ours, theirs in names.items()}
with tf.GradientTape() as tape:
    tokens, order = network.logits(batch | {"masked_lm_positions": positions})
    loss = tf.reduce_mean(tf.reduce_logsumexp(tokens, 1)) + tf.reduce_mean(order[:, 0])
gradients = tape.gradient(loss, network.variables)


def at_masks(logits):
    return logits[np.arange(2)[:, None], positions].flatten(0, 1)


original = transformers.AlbertForPreTraining.from_pretrained(folder)(**inputs)
output = ours_in_torch(**inputs)
differences = {
    "token logits": np.abs(at_masks(original.prediction_logits).detach().numpy() - tokens).max(),
    "token logits after export": np.abs(
        at_masks(output.prediction_logits).detach().numpy() - tokens
    ).max(),
    "order logits after export": np.abs(output.sop_logits.detach().numpy() - order).max(),
}
(
    torch.logsumexp(at_masks(output.prediction_logits), 1).mean() + output.sop_logits[:, 0].mean()
).backward()
theirs = {name: each.grad.numpy() for name, each in ours_in_torch.named_parameters()}
largest = max(np.abs(each).max() for each in theirs.values())
differences["gradients, over the largest"] = (
    max(np.abs(tf.convert_to_tensor(gradients[name]) - theirs[name]).max() for name in weights)
    / largest
)

served = serving.load(Setup(folder, None, read_settings({})))
masked = tokenizer("The [MASK] woke.", return_tensors="np", return_token_type_ids=True)
batch = {ours: tf.constant(masked[theirs], tf.int32) for ours, theirs in names.items()}
place = np.int32([np.flatnonzero(masked["input_ids"][0] == tokenizer.mask_token_id)])
scores = tf.nn.softmax(network.logits(batch | {"masked_lm_positions": place})[0][0]).numpy()
guesses = served("The [MASK] woke.")
assert guesses[0]["token"] == scores.argmax()
differences["served scores"] = max(abs(each["score"] - scores[each["token"]]) for each in guesses)
vectors = ours_in_torch.albert(**tokenizer("The cat woke.", return_tensors="pt")).last_hidden_state
differences["served embedding"] = np.abs(
    vectors[0].mean(0).detach().numpy() - served("The cat woke.", pooling="mean")
).max()
print(differences)
sys.exit(bool(max(differences.values()) > 1e-4))
