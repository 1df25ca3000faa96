"""Every kind of batch, from every source, through every call, against plain Keras on one device."""

import warnings
from importlib.util import find_spec

import keras
import numpy as np
from keras import layers

from tests.keras.cases.models import WEIGHTS, Batches, X, Y, assert_same, one_device, one_input
from tests.keras.worker import on

ROWS, SIZE = 19, 8  # The last batch has fewer rows than JAX has devices.
X, Y, WEIGHTS = X[:ROWS], Y[:ROWS], WEIGHTS[:ROWS]


def batches(arrays):
    starts = range(0, ROWS, SIZE)
    return [keras.tree.map_structure(lambda part, at=at: part[at : at + SIZE], arrays) for at in starts]


def sources(arrays):
    yield "PyDataset", Batches(batches(arrays))
    if find_spec("tensorflow"):
        import tensorflow as tf

        yield "tf.data", tf.data.Dataset.from_tensor_slices(arrays).batch(SIZE)
    if find_spec("torch"):
        import torch

        def tensors(batch):
            return keras.tree.map_structure(torch.as_tensor, batch)

        yield "DataLoader", torch.utils.data.DataLoader(batches(arrays), batch_size=None, collate_fn=tensors)


def on_batches(call, model, arrays, **options):
    """The mean over rows of what the call reports for each batch."""
    scores = []
    for batch in batches(arrays):
        model.reset_metrics()
        scores.append(call(*batch, return_dict=True, **options))
    return {name: np.average([each[name] for each in scores], weights=[8, 8, 3]) for name in scores[0]}


def assert_on_every_route(runtimes, make, x, y, sample_weight=None, **weighting):
    arrays = (x, y) if sample_weight is None else (x, y, sample_weight)
    quiet = {"shuffle": False, "verbose": 0, **weighting}
    by_rows = {"sample_weight": sample_weight, "batch_size": SIZE}
    with one_device():
        plain = make()
        start = plain.get_weights()
        plain.fit(x, y, **by_rows, **quiet)
        trained = plain.get_weights()
        # In one batch, since plain Keras on TensorFlow averages each output's loss by batches.
        scores = plain.evaluate(x, y, sample_weight=sample_weight, verbose=0, return_dict=True)
        outputs = plain.predict(x, verbose=0)
    assert max(np.abs(a - b).max() for a, b in zip(start, trained, strict=True)) > 0.01

    for runtime in runtimes:
        with runtime.scope():
            model = make()
        routes = [("arrays", (x, y), by_rows), *((name, (data,), {}) for name, data in sources(arrays))]
        for name, data, options in routes:
            if weighting and name == "DataLoader":  # Keras refuses class weights for it.
                continue
            route = f"{name}, {runtime}"
            model.set_weights(start)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Only one of")
                runtime.fit(model, *data, **options, **quiet)
            assert_same(model.get_weights(), trained, f"fit, {route}")
            if not weighting:
                assert_same(runtime.evaluate(model, *data, **options), scores, f"evaluate, {route}")
                size = options.get("batch_size")
                assert_same(runtime.predict(model, data[0], size), outputs, f"predict, {route}")

        model.set_weights(start)
        on_batches(model.train_on_batch, model, arrays, **weighting)
        assert_same(model.get_weights(), trained, f"train_on_batch, {runtime}")
        if not weighting:
            assert_same(on_batches(model.test_on_batch, model, arrays), scores, f"test_on_batch, {runtime}")
            first = model.predict_on_batch(batches(x)[-1])
            assert_same(first, batches(outputs)[-1], f"predict_on_batch, {runtime}")


def two_inputs():
    inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((3,), name="b")}
    joined = layers.Concatenate()(list(inputs.values()))
    model = keras.Model(inputs, (layers.Dense(3, activation="softmax")(joined), layers.Dense(1)(joined)))
    model.compile(keras.optimizers.SGD(0.1), ("sparse_categorical_crossentropy", "mse"))
    return model


@on("jax_with_others", "tensorflow")
def case_route_of_sample_weights(one, several):
    assert_on_every_route([several, one], one_input, X, Y, WEIGHTS)


@on("jax_with_others", "tensorflow")
def case_route_of_class_weights(one, several):
    assert_on_every_route([several, one], one_input, X, Y, class_weight={0: 3.0, 1: 1.0, 2: 0.5})


@on("jax_with_others", "tensorflow")
def case_route_of_named_inputs_and_two_weighted_outputs(one, several):
    x, weights = {"a": X[:, :2], "b": X[:, 2:]}, (WEIGHTS, WEIGHTS[::-1].copy())
    assert_on_every_route([several, one], two_inputs, x, (Y, X[:, :1]), weights)
