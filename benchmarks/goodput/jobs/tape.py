import os
import time

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from options import cost, options, steps

hvd.init()
weights = tf.Variable(tf.ones((8, 1)))


def read_records(step):
    time.sleep(cost("read_records", 0.02))
    return np.full((16, 8), step % 7 / 7, np.float32)


def random_crop(batch):
    time.sleep(cost("random_crop", 0.16))
    return batch


def update(batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(batch @ weights))
    (gradient,) = hvd.DistributedGradientTape(tape).gradient(loss, [weights])
    weights.assign_sub(0.01 * gradient)
    return loss


def score_held_out():
    for step in range(15):
        random_crop(read_records(step))


step_function = update if options.eager else tf.function(update)
for step in range(1, steps(0.2)):
    loss = step_function(random_crop(read_records(step)))
    if hvd.rank() == 0 and step % 25 == 0:
        print(f"metrics: step={step} loss={loss:.3g}")
    if hvd.rank() == 0 and options.chore == "frequent_evaluation" and step % 20 == 0:
        score_held_out()
if hvd.rank() == 0:
    np.save(os.path.join(os.environ["SM_MODEL_DIR"], "weights"), weights.numpy())
