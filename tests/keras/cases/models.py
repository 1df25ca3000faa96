"""Data, small models and comparisons with plain Keras on one device. Sizes are prime."""

import contextlib

import keras
import numpy as np
from keras import layers

from tests.keras.cases import devices

_random = np.random.default_rng(0)
X = _random.normal(size=(53, 5)).astype("float32")
Y = _random.integers(0, 3, 53)
WEIGHTS = _random.uniform(0.2, 2, 53).astype("float32")
LOSS = "sparse_categorical_crossentropy"


class Batches(keras.utils.PyDataset):
    def __init__(self, items):
        super().__init__()
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@contextlib.contextmanager
def one_device():
    before = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(before)


def classifier(*hidden, loss="sparse_categorical_crossentropy", **options):
    first = layers.Dense(4, activation="tanh", kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((5,)), first, *hidden, layers.Dense(3, activation="softmax")])
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"], **options)
    return model


def one_input():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(3, activation="softmax")])
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def twins(make):
    with devices.latest.scope():
        model = make()
    with one_device():
        plain = make()
        plain.set_weights(model.get_weights())
    return model, plain


def assert_close(actual, expected):
    keras.tree.assert_same_structure(actual, expected)
    for ours, theirs in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5, equal_nan=False)


def assert_same(actual, expected, route):
    for ours, theirs in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5, equal_nan=False, err_msg=route)


def assert_trains_alike(make, *data, **options):
    model, plain = twins(make)
    options = {"epochs": 2, "shuffle": False, "verbose": 0, **options}
    history = devices.latest.fit(model, *data, **options)
    with one_device():
        expected = plain.fit(*data, **options)
    assert_close(model.get_weights(), plain.get_weights())
    assert_close(history.history, expected.history)
    return model, plain
