"""Profiles, and the rehearsals that print them."""

import contextlib
import io
import os
import time

import keras
import numpy as np
import pytest
from keras import layers

import kit
from tests.keras.cases import devices
from tests.keras.cases.models import Batches, X, Y, one_input
from tests.keras.worker import on


@on("jax", "tensorflow")
def case_a_profile_names_changing_shapes_and_slow_python(several):
    class Growing(Batches):
        def __getitem__(self, index):
            time.sleep(0.02)
            return self.items[index]

    with several.scope():
        model = keras.Sequential([keras.Input((None, 1)), layers.GlobalAveragePooling1D(), layers.Dense(1)])
        model.compile("sgd", "mse")
    data = [(np.ones((8, length, 1), "float32"), np.ones(8, "float32")) for length in (2, 3, 3, 4)]
    with several.profile() as report:
        several.fit(model, Growing(data), shuffle=False, verbose=0)
    found = {finding.kind: finding for finding in report.findings}
    assert report.steps == 4
    assert "Growing(data)" in found["compile"].line.code
    assert "changed from (8, 3, 1) to (8, 4, 1)" in found["compile"].detail
    if several.backend == "jax":  # TensorFlow traces once, and reads ahead.
        assert report.compiled_steps == [1, 2, 4]
        assert report.seconds["compiling"] > report.seconds["tracing"] > 0
        assert report.data_seconds > 0.07
        assert found.keys() & {"data", "python"}

    with several.profile() as report:
        model.fit(*data[0], epochs=2, verbose=0)
        model.train_on_batch(*data[0])
    assert report.steps == 3
    assert {each.kind for each in report.findings} <= {"data"}, report  # A busy machine can make it wait.
    several.fit(model, *data[0], verbose=0)
    assert report.steps == 3


@on("jax_with_others", "tensorflow")
def case_a_profile_names_what_needs_python_or_tensorflow(one):
    tf = pytest.importorskip("tensorflow")

    with one.scope():
        model = one_input()
        words = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Hashing(4), layers.Dense(1)])
        words.compile("sgd", "mse")
    pure = tf.data.Dataset.from_tensor_slices((X[:8], Y[:8])).map(lambda x, y: (x * 2, y))
    python = pure.map(lambda x, y: (tf.ensure_shape(tf.numpy_function(abs, [x], "float32"), [5]), y))
    for dataset, kinds in [(pure, []), (python, ["python"])]:
        with one.profile() as report:
            one.fit(model, dataset.batch(8).prefetch(1), shuffle=False, verbose=0)
        assert [each.kind for each in report.findings if each.kind != "data"] == kinds
    with one.profile() as report, contextlib.suppress(Exception):  # On JAX the layer can fail.
        one.fit(words, Y[:8, None], X[:8, 0], verbose=0)
    assert "(Hashing)" in str(report)


@on("jax", "tensorflow")
def case_a_rehearsal_cuts_each_fit_short_and_nothing_else(folder):
    printed = io.StringIO()
    os.environ["KIT_MAX_STEPS"] = "3"
    runtime = devices.set_up("several")
    with runtime.scope():
        model = one_input()
    validated = []
    note = keras.callbacks.LambdaCallback()
    note.on_test_batch_begin = lambda step, logs: validated.append(step)
    x, y = X[:48], Y[:48]
    with contextlib.redirect_stdout(printed):
        options = {"verbose": 0, "validation_data": (x, y), "callbacks": [note]}
        history = runtime.fit(model, x, y, 8, 50, checkpoints=kit.Checkpoints(folder), **options)
        assert (len(history.history["val_loss"]), validated, os.listdir(folder)) == (1, [0, 1, 2], [])  # noqa: PTH208
        model.fit(x[:16], y[:16], 8, 50, 0)
        assert int(model.optimizer.iterations.numpy()) == 6
        assert len(runtime.predict(model, x, 8)) == 48
        for _ in range(2):
            model.train_on_batch(x[:8], y[:8])
        with pytest.raises(SystemExit):
            model.train_on_batch(x[:8], y[:8])
    assert printed.getvalue().count("Profile of 3 steps on cpu") == 3
