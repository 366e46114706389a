"""TensorFlow's own distributions, with the scripts that people write for them today."""

import json

import pytest

pytestmark = pytest.mark.container

MIRRORED = {"sagemaker_multi_worker_mirrored_strategy_enabled": "true"}
SERVERS = {"sagemaker_parameter_server_enabled": "true"}
KERAS_FIT = """
    import json, os, numpy as np, tensorflow as tf
    from tensorflow import keras
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    y = (x.sum(axis=1) > 0).astype("int64")

    def fit(strategy):
        with strategy.scope():
            start = keras.initializers.Constant([[1, 0], [0, 1], [-1, 0]])
            model = keras.Sequential([keras.layers.Dense(2, "softmax", kernel_initializer=start)])
            optimizer = keras.optimizers.SGD(0.5, momentum=0.5)
            model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.fit(x, y, batch_size=16, epochs=2, shuffle=False, validation_data=(x, y), verbose=2)
        scores = model.evaluate(x[:17], y[:17], batch_size=16, verbose=0)
        return model, [*scores, *model.get_weights()[0].ravel(), *model.predict(x)[:, 0]]

    model, together = fit(strategy)
    np.testing.assert_allclose(together, fit(tf.distribute.get_strategy())[1], atol=1e-5)
    with strategy.scope():
        normalised = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(1)])
        normalised.compile("sgd", "mse")
    # The last batch has one row, so one replica gets none.
    normalised.fit(tf.data.Dataset.from_tensor_slices((x[:17], y[:17])).batch(16), verbose=0)
    assert all(np.isfinite(weights).all() for weights in normalised.get_weights())
    if strategy.cluster_resolver.task_id == 0:
        model.save(os.environ["SM_MODEL_DIR"] + "/model.keras")
        model.save(os.environ["SM_MODEL_DIR"] + "/1")
        served = tf.saved_model.load(os.environ["SM_MODEL_DIR"] + "/1")
        np.testing.assert_allclose(served.serve(x)[:, 0], together[-32:], atol=1e-5)
    print("replicas:", strategy.num_replicas_in_sync)
"""
COORDINATOR = """
    import tensorflow as tf
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    strategy = tf.distribute.experimental.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        count = tf.Variable(0)
    step = tf.function(lambda: count.assign_add(1))
    for _ in range(5):
        coordinator.schedule(step)
    coordinator.join()
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1], use_bias=False)])
        model.compile(tf.keras.optimizers.SGD(0.5), "mse")
    model.fit(tf.data.Dataset.from_tensors(([[1.0]], [[3.0]])).repeat(), steps_per_epoch=2)
    assert abs(model.get_weights()[0].item() - 3) < 1e-4
    print("count", int(count), "on", count.device)
"""


def test_keras_3_fits_across_hosts_to_the_weights_of_one_process(network):
    trees = network.trees(2, MIRRORED, script=KERAS_FIT)
    assert network.run(*trees) == [0, 0]
    assert all("replicas: 2" in container.log for container in network.last)
    assert (trees[0].model / "1" / "saved_model.pb").exists()


def test_parameter_server_strategy_runs_and_the_job_ends_with_its_coordinator(network):
    trees = network.trees(2, SERVERS, script=COORDINATOR)
    assert network.run(*trees) == [0, 0]
    assert "count 5 on /job:ps" in network.last[0].log
    warnings = json.loads(trees[0].record("algo-1").read_text())["warnings"]
    assert all("leaves no model" in warning for warning in warnings)
