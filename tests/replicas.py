"""Run as a script: prints how far training on two replicas is from training on one."""

import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

import keras
import numpy as np
from helpers import sequences

import keras_varlen as kv


def train(strategy):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
        x = kv.layers.BatchNormalization(synchronized=True)(kv.layers.SequenceMask()(*inputs))
        model = keras.Model(inputs, kv.layers.GRU(3, return_sequences=True)(x))
        metrics = [kv.metrics.Masked("mse")]
        model.compile(keras.optimizers.SGD(0.5), kv.losses.Masked("mse"), metrics=metrics)
    rows = sequences([7, 6, 1, 0])  # 13 steps on one replica, and 1 on the other
    before = model.get_weights()
    logs = model.fit(kv.pad(rows), kv.pad(rows, np.nan)[0], 4, 3, shuffle=False, verbose=0).history
    changes = [after - start for after, start in zip(model.get_weights(), before, strict=True)]
    return np.concatenate([*map(np.ravel, changes), logs["mse"]])


one, two = map(
    train, (tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
)
print(np.abs(one).max(), np.abs(one - two).max())
