"""Keras on a Colab TPU as it was written in 2018. It fails as it stands."""

import os

import numpy as np
import tensorflow as tf
from keras.layers.core import Dense
from keras.utils import np_utils

tf.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(101, 4)).astype("float32")
y = np_utils.to_categorical(x[:, 0] > 0, 2)

model = tf.keras.Sequential([tf.keras.Input((4,)), Dense(8, activation=tf.nn.relu), Dense(2, "softmax")])
model.compile(tf.train.AdamOptimizer(0.05), "categorical_crossentropy", metrics=["accuracy"])

address = "grpc://" + os.environ["COLAB_TPU_ADDR"]
resolver = tf.contrib.cluster_resolver.TPUClusterResolver(address)
strategy = tf.contrib.tpu.TPUDistributionStrategy(resolver)
model = tf.contrib.tpu.keras_to_tpu_model(model, strategy=strategy)


def batches():
    while True:
        yield x[:48], y[:48]
        yield x[48:96], y[48:96]


history = model.fit_generator(batches(), 2, 10, verbose=0, workers=1)
loss, accuracy = model.evaluate(x, y, batch_size=32)
guesses = model.sync_to_cpu().predict(x[:3])
result = {"accuracy": accuracy, "curve": history.history["acc"], "guesses": guesses, "model": model}
