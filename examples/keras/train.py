"""A Keras model. trainshed saves and resumes it, and reads its metrics from the log."""

import argparse
import os

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

# Each hyperparameter in job.yaml arrives as an option.
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--batch_size", type=int, default=32)
options = parser.parse_args()

strategy = tf.distribute.MultiWorkerMirroredStrategy()

# For your own data, add a channel `training` to job.yaml, and read SM_CHANNEL_TRAINING's folder.
pixels, labels = load_digits(return_X_y=True)
examples = tf.data.Dataset.from_tensor_slices(((pixels / 16).astype("float32"), labels))
training = examples.take(1440).shuffle(1440, seed=0).batch(options.batch_size)
validation = examples.skip(1440).batch(options.batch_size)

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential(
        [keras.Input([64]), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10)]
    )
    model.compile(
        keras.optimizers.Adam(options.lr),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
model.fit(training, validation_data=validation, epochs=options.epochs, verbose=2)

# This folder becomes model.tar.gz, and all hosts' files are merged in it.
if os.environ["SM_CURRENT_HOST_RANK"] == "0":
    model.save(os.path.join(os.environ["SM_MODEL_DIR"], "model.keras"))
