"""The order in which arrays are read, and arrays that are too large to copy."""

import resource
import sys

import keras
import numpy as np
import psutil
import pytest
from keras import layers

import kit
from kit.keras import arrays
from tests.keras.cases.models import Batches, X, Y, assert_close, one_input
from tests.keras.worker import on


@on("jax", "tensorflow")
def case_the_seed_decides_the_order_and_each_epoch_has_another(one, folder):
    with one.scope():
        model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.0), "mae")
    numbers = np.arange(12, dtype="float32")[:, None]

    def orders(seed, *data, **options):
        totals = []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda step, logs: totals.append((step + 1) * float(logs["loss"]))
        )
        kit.keras.setup(one.backend, device="cpu", seed=seed)
        one.fit(model, *data, epochs=2, verbose=0, callbacks=[note], **options)
        return np.diff(np.reshape(totals, (2, -1)), prepend=0).round().tolist()

    dataset = Batches([(row[None], row[None]) for row in numbers])
    for data, options in [((dataset,), {}), ((numbers, numbers), {"batch_size": 1})]:
        first = orders(0, *data, **options)
        assert sorted(first[0]) == sorted(first[1]) == list(range(12))
        assert first[0] != first[1]
        assert orders(1, *data, **options)[0] not in first
    assert orders(0, numbers, numbers, batch_size=1) == first
    halves = orders(0, numbers, numbers, batch_size=1, steps_per_epoch=6)
    assert halves[0] + halves[1] == first[0]
    assert orders(0, numbers, numbers, batch_size=1, checkpoints=kit.Checkpoints(folder)) == first


@on("jax", "tensorflow")
def case_large_arrays_are_read_a_batch_at_a_time(several):
    results = []
    with several.scope():
        model = one_input()
    start = model.get_weights()
    for limit in (arrays.MOST_BYTES_TO_COPY, 0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(arrays, "MOST_BYTES_TO_COPY", limit)
            keras.utils.set_random_seed(0)
            model.set_weights(start)
            x = X[:32].astype("float64")
            history = several.fit(model, x, Y[:32], 8, verbose=0, validation_split=0.25).history
            results.append((history, several.predict(model, x, 8)))
    assert_close(*results)


@on("jax", "tensorflow")
def case_a_mapped_array_larger_than_memory_trains(one, folder):
    if sys.platform != "linux":
        pytest.skip("Only on Linux does the limit leave out mapped files.")
    with one.scope():
        model = keras.Sequential([keras.Input((1 << 16,)), layers.Dense(1)])
        model.compile("sgd", "mse")
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    with open(f"{folder}/x", "wb") as file:  # noqa: PTH123
        file.truncate(2 << 30)  # A hole, which takes no room on the disk.
    x = np.memmap(f"{folder}/x", "float16", "r", shape=(1 << 14, 1 << 16))
    y = np.ones(len(x), "float32")
    options = {"steps_per_epoch": 2, "validation_split": 0.5, "validation_steps": 1, "verbose": 0}
    one.predict(model, x[:2])  # The threads that this starts would count towards the limit.
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (512 << 20), limits[1]))
    try:
        for checkpoints in (None, kit.Checkpoints(f"{folder}/run")):
            history = one.fit(model, x, y, 2, checkpoints=checkpoints, **options).history
            assert history["val_loss"][0] < history["loss"][0]
        assert one.predict(model, x, 2, steps=2).shape == (4, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
