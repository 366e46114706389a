"""backbones.py FOLDER [RESNET]: our backbone against Keras's and transformers' own.

It leaves a Keras weights file in FOLDER. RESNET is a Hugging Face folder to compare as well.
"""

import sys
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf
import tf_keras
import torch
import transformers
from numpy.testing import assert_allclose

from trainshed_models.faster_rcnn.architecture import Architecture, new_heads
from trainshed_models.faster_rcnn.network import Network
from trainshed_models.faster_rcnn.pretrained import read_backbone

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.integers(256, size=(2, 64, 96, 3)).astype(np.float32)
SIZES = np.float32([[96, 64]] * 2)


def ours(path):
    backbone, arrays = read_backbone(path)
    architecture = Architecture(backbone, 8, 3, False, False, 32)
    arrays |= new_heads(architecture, 0)
    variables = {name: tf.Variable(np.float32(array)) for name, array in arrays.items()}
    return Network(architecture, variables, tf.float32)


def assert_close(found, expected, share=1e-4):
    assert np.std(expected) > 0
    assert_allclose(found, expected, atol=share * np.abs(expected).max())


def check_keras(path):
    model = tf_keras.applications.ResNet50(include_top=False, weights=None)
    for weight in (weight for weight in model.weights if weight.shape.rank == 1):
        is_small = "conv1_bn/gamma" in weight.name or not any(
            n in weight.name for n in ("gamma", "variance")
        )
        weight.assign(RANDOM.uniform(0.5, 1, weight.shape) * (0.02 if is_small else 1))
    model.save_weights(path)
    expected = model(tf_keras.applications.resnet50.preprocess_input(IMAGE.copy()))
    assert_close(ours(path).stages(IMAGE, SIZES)[-1], expected)

    # The older file has other names, and its norms have a larger epsilon.
    older = path.with_name("older.hdf5")
    with h5py.File(path) as source, h5py.File(older, "w") as copy:
        for name in (name for name in source if name.endswith(("_conv", "_bn"))):
            new = "bn_conv1" if name == "conv1_bn" else "conv1"
            if "block" in name:
                stage, block, place, kind = name.split("_")
                branch = {"0": "1", "1": "2a", "2": "2b", "3": "2c"}[place]
                letter = chr(ord("a") + int(block[-1]) - 1)
                new = f"{'bn' if kind == 'bn' else 'res'}{stage[-1]}{letter}_branch{branch}"
            source.copy(name, copy, new)
            if name.endswith("_bn"):
                copy[new][f"{name}/moving_variance:0"][...] -= 1e-3 - 1.001e-5
    assert_close(ours(older).stages(IMAGE, SIZES)[-1], expected)
    older.unlink()


def check_hugging_face(folder):
    model = transformers.ResNetModel.from_pretrained(folder).eval()
    pixels = (IMAGE / 255 - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    with torch.no_grad():
        states = model(torch.tensor(pixels).permute(0, 3, 1, 2), output_hidden_states=True)
    for found, expected in zip(
        ours(folder).stages(IMAGE, SIZES), states.hidden_states[1:], strict=True
    ):
        assert_close(found, expected.permute(0, 2, 3, 1).numpy())


def write_small_resnet(folder, layer_type):
    shape = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 64], "depths": [2, 1, 2, 1]}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(**shape, layer_type=layer_type)
    )
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    model.save_pretrained(folder)
    return folder


def check_the_sparse_rpn_is_the_dense_one(network):
    trained = [
        each for name, each in network.variables.items() if name.startswith(("rpn", "pyramid"))
    ]
    with tf.GradientTape(persistent=True) as tape:
        levels = network.pyramid(IMAGE, SIZES)
        dense = tf.reshape(network.rpn(levels), [-1, 5])
        count = len(network.anchors(levels))
        order = RANDOM.permutation(2 * count).astype(np.int32)
        outputs = tf.gather(dense, order), network.rpn_at(levels, order // count, order % count)
        sums = [tf.reduce_sum(each * each) for each in outputs]
    assert_close(outputs[1], outputs[0])
    for expected, found in zip(*(tape.gradient(each, trained) for each in sums), strict=True):
        assert_close(found, expected, 1e-3)


if __name__ == "__main__":
    work = Path(sys.argv[1])
    torch.manual_seed(0)
    check_keras(work / "resnet50_weights_tf_dim_ordering_tf_kernels_notop.h5")
    small = [write_small_resnet(Path("/tmp", kind), kind) for kind in ("basic", "bottleneck")]
    for resnet in (*small, *map(Path, sys.argv[2:])):
        check_hugging_face(resnet)
        print("passed", resnet)
    check_the_sparse_rpn_is_the_dense_one(ours(small[0]))
