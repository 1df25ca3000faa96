"""Kaggle's boilerplate of 2020, which today trains on the CPU without saying so."""

import numpy as np
import tensorflow as tf
from tensorflow.keras import layers

try:
    tpu = tf.distribute.cluster_resolver.TPUClusterResolver()
    print("Running on", tpu.master())
except ValueError:
    tpu = None
if tpu:
    tf.config.experimental_connect_to_cluster(tpu)
    tf.tpu.experimental.initialize_tpu_system(tpu)
    strategy = tf.distribute.experimental.TPUStrategy(tpu)
else:
    strategy = tf.distribute.get_strategy()

x = np.random.default_rng(0).normal(size=(67, 2)).astype("float32")
with strategy.scope():
    model = tf.keras.Sequential([tf.keras.Input((2,)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(tf.keras.optimizers.SGD(lr=0.2), "mse")
model.fit(x, x @ [[2.0], [-1.0]], batch_size=2 * strategy.num_replicas_in_sync, epochs=8, verbose=0)
result = {"weights": model.get_weights()[0], "cores": strategy.num_replicas_in_sync, "tpu": tpu is not None}
