import contextlib
import os

import attempts
import numpy as np
import tensorflow as tf

keras = tf.keras
keras.Model  # noqa: B018 - TensorFlow imports Keras on first use, which each fork would pay for.


class Steps(keras.callbacks.Callback):
    count = 0

    def on_train_batch_end(self, batch, logs=None):
        self.count += 1
        attempts.step_taken()


class Subclassed(keras.Model):
    """It has no variables until its first step."""

    def __init__(self):
        super().__init__()
        self.first, self.last = keras.layers.Dense(4), keras.layers.Dense(1)

    def call(self, inputs):
        return self.last(self.first(inputs))


def network():
    layers = [keras.Input([3]), keras.layers.Dense(4), keras.layers.BatchNormalization()]
    # The dropout of Keras 2 draws from a state that cannot be read.
    layers += [] if os.environ.get("TF_USE_LEGACY_KERAS") else [keras.layers.Dropout(0.2)]
    return keras.Sequential([*layers, keras.layers.Dense(1)])


def fit(make=network, callbacks=(), is_stream=False, epochs=3):
    is_mirrored = "TF_CONFIG" in os.environ
    strategy = tf.distribute.MultiWorkerMirroredStrategy() if is_mirrored else None
    keras.utils.set_random_seed(0)
    inputs, targets = np.random.randn(28, 3).astype("f"), np.random.randn(28, 1).astype("f")
    data = tf.data.Dataset.from_tensor_slices((inputs, targets)).batch(4)
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = make()
        model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"], jit_compile=False)
    steps = Steps()
    decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
    history = model.fit(
        data.repeat() if is_stream else data.take(3),
        steps_per_epoch=3 if is_stream else None,
        validation_data=data.skip(5),
        epochs=epochs,
        callbacks=[steps, decay, *callbacks],
        verbose=2,
    )
    if callbacks:
        model.load_weights(attempts.MODEL / "best.weights.h5")
    return {
        "weights": np.concatenate([each.flatten() for each in model.get_weights()]),
        "history": np.array([history.history[key] for key in ("loss", "mae", "val_loss")]),
        "steps": (steps.count, int(model.optimizer.iterations.numpy())),
    }


def best():
    file = str(attempts.MODEL / "best.weights.h5")
    callbacks = [
        keras.callbacks.EarlyStopping(patience=2, min_delta=0.3, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.3),
        keras.callbacks.ModelCheckpoint(file, save_best_only=True, save_weights_only=True),
    ]
    return fit(callbacks=callbacks, epochs=9)


def arrays(model=None, **options):
    keras.utils.set_random_seed(0)
    inputs, targets = np.random.randn(10, 3), np.random.randn(10, 1)
    model = model or network()
    model.compile("adam", "mse", jit_compile=False)
    options["callbacks"] = [Steps(), *options.get("callbacks", [])]
    model.fit(inputs, targets, 4, 3, 0, validation_split=0.2, shuffle=False, **options)
    return {"weights": np.concatenate([each.flatten() for each in model.get_weights()])}


def own_backup():
    return arrays(callbacks=[keras.callbacks.BackupAndRestore(str(attempts.CHECKPOINTS / "own"))])


def own_weights():
    file = attempts.CHECKPOINTS / "own.keras"
    model = keras.models.load_model(file) if file.exists() else None
    return arrays(model, callbacks=[keras.callbacks.ModelCheckpoint(str(file))])


if __name__ == "__main__":
    cases = {case.__name__: case for case in (best, arrays, own_backup, own_weights)}
    attempts.main({"plain": fit, "stream": lambda: fit(Subclassed, is_stream=True), **cases})
