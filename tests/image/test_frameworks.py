"""What users' scripts expect of the image."""

import shutil

import pytest

from support.containers import IMAGE, docker

pytestmark = pytest.mark.container

TWO_RANKS = {"sagemaker_mpi_enabled": "true", "sagemaker_mpi_num_of_processes_per_host": 2}
HOROVOD_KERAS = """
    import numpy as np, tensorflow as tf
    import horovod.tensorflow as core, horovod.tensorflow.keras as hvd
    from tensorflow import keras
    from unittest import mock
    hvd.init()
    x = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
    y = x.sum(axis=1, keepdims=True)
    mine = slice(hvd.rank(), None, 2)

    def new_model(value=0.5):
        layer = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(value))
        return keras.Sequential([keras.Input((3,)), layer])

    def fit(optimizer, rows, value=0.5, callbacks=()):
        model = new_model(value)
        model.compile(optimizer, "mse")
        model.fit(x[rows], y[rows], batch_size=16, epochs=3, verbose=0, callbacks=list(callbacks))
        return model

    def flat(model):
        return np.concatenate([each.ravel() for each in model.get_weights()])

    def assert_ranks_agree(model):
        first, second = core.allgather_object(flat(model))
        assert (first == second).all(), (first, second)

    def new_optimizer():
        return keras.optimizers.SGD(0.1, momentum=0.5)

    whole = flat(fit(new_optimizer(), slice(None)))
    halves = fit(hvd.DistributedOptimizer(new_optimizer()), mine)
    np.testing.assert_allclose(flat(halves), whole, atol=1e-5)
    halves.save(f"/tmp/{hvd.rank()}.keras")
    assert (flat(keras.models.load_model(f"/tmp/{hvd.rank()}.keras")) == flat(halves)).all()

    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
    ]
    assert_ranks_agree(fit(hvd.DistributedOptimizer(new_optimizer()), mine, hvd.rank(), callbacks))

    model, optimizer = new_model(0.5 + hvd.rank()), new_optimizer()
    core.broadcast_variables(model.variables, 0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x[mine]) - y[mine]) ** 2)
        gradients = core.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    for _ in range(3):
        step()
    np.testing.assert_allclose(flat(model), whole, atol=1e-5)

    if hasattr(keras, "Variable"):
        gpus = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
        with mock.patch.object(tf.config, "list_physical_devices", return_value=gpus):
            model.compile(new_optimizer(), "mse")
        assert not model.jit_compile
        try:
            hvd.DistributedOptimizer(new_optimizer(), backward_passes_per_step=2)
            raise SystemExit("It should have refused")
        except ValueError as error:
            assert "gradient_accumulation_steps" in str(error)
        # Only one rank's gradients overflow at first, and both must skip those steps.
        keras.mixed_precision.set_global_policy("mixed_float16")
        y[mine] *= 1 + 2 * hvd.rank()
        x, y = np.tile(x, (40, 1)), np.tile(y, (40, 1))
        scaled = fit(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), mine)
        assert_ranks_agree(scaled)
        assert flat(scaled)[0] != 0.5
"""


@pytest.mark.parametrize("legacy", ["0", "1"], ids=["Keras 3", "tf-keras"])
def test_horovods_two_half_batches_give_one_whole_batchs_weights(network, tree, legacy):
    tree.write(TWO_RANKS, script=HOROVOD_KERAS)
    assert network.start(tree, options=["--env", f"TF_USE_LEGACY_KERAS={legacy}"]).wait() == 0


def test_horovod_and_torch_distributed_both_work_under_mpi(network):
    script = """
        import torch, torch.distributed as dist, horovod.torch as hvd
        hvd.init()
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), [("weight", weight)])
        (weight * hvd.rank()).sum().backward()
        optimizer.step()
        assert weight.item() == -0.5
        dist.init_process_group("gloo")
        assert dist.get_rank() == hvd.rank()
        dist.barrier()
        dist.destroy_process_group()
    """
    trees = network.trees(2, {"sagemaker_mpi_enabled": "true"}, script=script)
    assert network.run(*trees, root=True) == [0, 0]


def test_multi_worker_mirrored_reduces_across_containers(network):
    script = """
        import tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        own = strategy.run(lambda: tf.constant(1.0 + strategy.cluster_resolver.task_id))
        print("sum", float(strategy.reduce("SUM", own, axis=None)))
    """
    sent = {"sagemaker_multi_worker_mirrored_strategy_enabled": "true"}
    assert network.run(*network.trees(2, sent, script=script)) == [0, 0]
    assert all("sum 3.0" in container.log for container in network.last)


def test_parameter_servers_hold_the_workers_variables_and_are_then_stopped(network):
    script = """
        import json, os, time, tensorflow.compat.v1 as tf
        tf.disable_eager_execution()
        config = json.loads(os.environ["TF_CONFIG"])
        job = config["task"]["type"]
        server = tf.distribute.Server(config["cluster"], job_name=job, task_index=0)
        with tf.device("/job:ps/task:1"):
            mark = tf.Variable(7, name="mark")
        filters = tf.ConfigProto(device_filters=["/job:ps", f"/job:{job}"])
        with tf.Session(server.target, config=filters) as session:
            if job == "master":
                session.run(mark.initializer)
            while not session.run(mark.is_initialized()):
                time.sleep(0.1)
            print(job, "reads", session.run(mark))
    """
    trees = network.trees(2, {"sagemaker_parameter_server_enabled": "true"}, script=script)
    assert network.run(*trees) == [0, 0]
    assert "master reads 7" in network.last[0].log
    assert "worker reads 7" in network.last[1].log


def test_torch_compile_a_c_source_package_and_the_toolkits_module_work(network, tree):
    script = """
        import shutil, answer, torch
        from sagemaker_training import environment
        assert environment.Environment().current_host == "algo-1"
        assert shutil.which("train") == "/opt/trainshed/bin/train"
        compiled = torch.compile(lambda x: x * 2 + 1)
        assert compiled(torch.full((4,), answer.get())).tolist() == [85] * 4
    """
    package = tree.write(script=script).code / "answer-1"
    package.mkdir()
    (package / "setup.py").write_text(
        "from setuptools import *; setup(name='answer', ext_modules=[Extension('answer', ['a.c'])])"
    )
    (package / "a.c").write_text("""
        #include <Python.h>
        static PyObject *get(PyObject *self, PyObject *none) { return PyLong_FromLong(42); }
        static PyMethodDef methods[] = {{"get", get, METH_NOARGS}, {0}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "answer", 0, -1, methods};
        PyMODINIT_FUNC PyInit_answer(void) { return PyModule_Create(&module); }
    """)
    shutil.make_archive(tree.code / "answer-1", "gztar", tree.code, "answer-1")
    (tree.code / "requirements.txt").write_text("answer-1.tar.gz")
    options = ["--env", "PIP_NO_INDEX=1"]  # This only spares the wait for pip's retries.
    assert network.start(tree, options=options, root=True).wait() == 0


def test_the_image_holds_no_private_key():
    begins = r"^-----BEGIN [A-Z ]*PRIVATE KEY-----$"
    folders = ["/etc", "/home", "/opt", "/root", "/run", "/tmp", "/usr/local", "/var"]
    search = ["grep", "-rlIE", "--exclude=*.py", begins, *folders]
    found = docker("run", "--rm", "--network", "none", IMAGE, *search, check=False)
    assert (found.returncode, found.stdout) == (1, "")


def test_lightning_joins_the_hosts_and_shows_its_progress_as_it_goes(network):
    script = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                self.log("loss", loss := self.layer(batch).sum(), prog_bar=True)
                return loss
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        trainer = lightning.Trainer(max_epochs=2, num_nodes=2, strategy="ddp", logger=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
        print("ranks:", trainer.world_size, type(trainer.progress_bar_callback).__name__)
    """
    trees = network.trees(2, {"sagemaker_pytorch_ddp_enabled": "true"}, script=script)
    assert network.run(*trees) == [0, 0]
    assert "ranks: 2 TQDMProgressBar" in network.last[0].log
