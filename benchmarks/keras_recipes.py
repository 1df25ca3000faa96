"""The Keras notebook's classic network for MNIST, and a small one. Import it after choosing the back end."""

from __future__ import annotations

from typing import Any

import keras
from keras import layers

from benchmarks.notebooks import definitions


def mlp() -> Any:
    start = keras.Input((28, 28, 1), dtype="uint8"), layers.Rescaling(1 / 255), layers.Flatten()
    model = keras.Sequential([*start, layers.Dense(64, activation="relu"), layers.Dense(10, dtype="float32")])
    model.compile("rmsprop", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def classic_cnn() -> Any:
    model = definitions("cnn_keras_tpu").make_classic((28, 28, 1), 10)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model
