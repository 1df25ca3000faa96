"""TensorFlow on two CPU devices and on one."""

import io
import logging
import os
import sys
import tempfile
import warnings

import numpy as np
import pytest

import kit
from kit.errors import KitError
from tests.keras.worker import run_cases

os.environ.update(KIT_DEVICE="xla", CPU_NUM_DEVICES="2")
two, one = kit.keras.setup("tensorflow"), kit.keras.setup("tensorflow", device="cpu")

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from keras import layers, ops, optimizers  # noqa: E402
from tensorflow.python.eager.polymorphic_function import polymorphic_function  # noqa: E402

from tests.keras import exact, habits, routes  # noqa: E402
from tests.keras.exact import WEIGHTS, X, Y  # noqa: E402


def assert_trains_alike(make, x, y=None, *, alone=None, **options):
    """Batches of 7, 7 and 1 rows are split 4 and 3, and 1 and 0. `alone` is why they are not to be split."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = (x[:15], None if y is None else y[:15])
        pair = exact.assert_trains_alike(make, *data, batch_size=7, **options)
    said = "".join(str(each.message) for each in caught if "Only one of the 2" in str(each.message))
    assert alone in said if alone else not said, said
    for variable in pair[0].weights:
        np.testing.assert_array_equal(*(copy.numpy() for copy in variable.value.values))
    return pair


def regressor(loss="mse", optimizer=None, *hidden, kind=keras.Sequential):
    model = kind([keras.Input((5,)), *hidden, layers.Dense(2, activation="sigmoid", kernel_regularizer="l2")])
    model.compile(optimizer or optimizers.SGD(0.1), loss)
    return model


def case_losses_that_are_no_mean_over_rows():
    def scalar(y, scores):
        return ops.mean((y - scores) ** 2) + ops.sum(scores) / 10 + keras.losses.Dice()(ops.abs(y), scores)

    assert_trains_alike(lambda: regressor(scalar), X, X[:, :2], validation_data=(X[:7], X[:7, :2]))
    by_weight = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    assert_trains_alike(lambda: regressor(by_weight), X, X[:, :2], sample_weight=WEIGHTS[:15])


def case_a_masked_loss_with_clipped_and_accumulated_gradients():
    def make():
        model = keras.Sequential([keras.Input((3,)), layers.Embedding(3, 3, mask_zero=True), layers.Dense(3)])
        optimizer = optimizers.SGD(0.5, global_clipnorm=0.05, gradient_accumulation_steps=2)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    assert_trains_alike(make, Y[:45].reshape(15, 3), Y[8:].reshape(15, 3))


def case_optimizers_that_need_the_whole_gradient():
    def scaled():
        inner = optimizers.AdamW(0.05, gradient_accumulation_steps=2, use_ema=True, ema_overwrite_frequency=2)
        return regressor("mse", optimizers.LossScaleOptimizer(inner))

    assert_trains_alike(scaled, X, X[:, :2])
    assert_trains_alike(lambda: regressor("mse", optimizers.SGD(0.5, clipvalue=0.02)), X, X[:, :2])


def case_an_overflow_on_the_second_device_skips_the_step():
    with two.scope():
        model = regressor("mse", optimizers.LossScaleOptimizer(optimizers.SGD(), initial_scale=8.0))
    before, y = model.get_weights(), X[:4, :2].copy()
    y[3] = np.inf
    two.fit(model, X[:4], y, shuffle=False, verbose=0)
    exact.assert_close(model.get_weights(), before)
    assert float(model.optimizer.dynamic_scale.numpy()) == 4


class Divergence(layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, rows):
        self.add_loss(-0.05 * self.reduce(ops.sum(1 + rows - ops.exp(rows), axis=1)))
        return rows


def case_added_losses():
    def adding(reduce):
        return lambda: regressor("mse", None, layers.Dense(3), Divergence(reduce))

    assert_trains_alike(adding(ops.mean), X, X[:, :2])
    assert_trains_alike(adding(ops.sum), X, X[:, :2], alone="add_loss", validation_data=(X[:7], X[:7, :2]))


class Vae(keras.Model):
    """As most are written: with its own loss, step and metric, and no `call`."""

    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((5,)), layers.Dense(4), layers.BatchNormalization()])
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(5)])
        self.total, self.seeds = keras.metrics.Mean(name="total"), keras.random.SeedGenerator(1)
        self.second = optimizers.SGD(0.02, momentum=0.5)
        self.compile(optimizers.SGD(0.02))

    @property
    def metrics(self):
        return [self.total]

    def train_step(self, x):
        with tf.GradientTape(persistent=True) as tape:
            mean, spread = tf.split(self.encoder(x, training=True), 2, axis=1)
            code = mean + tf.exp(spread / 2) * keras.random.normal(tf.shape(mean), seed=self.seeds)
            divergence = tf.reduce_sum(mean**2 + tf.exp(spread) - spread - 1, axis=1) / 2
            loss = tf.reduce_mean(tf.reduce_sum((self.decoder(code) - x) ** 2, axis=1) + divergence)
        weights = self.decoder.trainable_weights
        self.second.apply(tape.gradient(loss, weights), weights)
        weights = self.encoder.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        self.total.update_state(loss)
        return {"total": self.total.result()}


def case_a_vae_with_its_own_step_trains_alike_and_resumes():
    with two.scope():
        model, resumed = Vae(), Vae()
    plain, options = Vae(), {"batch_size": 7, "shuffle": False, "verbose": 0}
    plain.set_weights(model.get_weights())
    expected = plain.fit(X[:14], epochs=2, **options).history
    with tempfile.TemporaryDirectory() as folder, pytest.warns(UserWarning, match="its train_step"):  # noqa: PT031
        two.fit(model, X[:14], epochs=1, checkpoints=kit.Checkpoints(folder), **options)
        history = two.fit(resumed, X[:14], epochs=2, checkpoints=kit.Checkpoints(folder), **options).history
    exact.assert_close((history, resumed.get_weights()), (expected, plain.get_weights()))


def case_a_models_own_methods():
    class OwnStep(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=y, y_pred=self(x, training=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
            self.metrics[0].update_state(loss)
            return {"loss": self.metrics[0].result()}

    class OwnLoss(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean((y - y_pred) ** 2)

    assert_trains_alike(lambda: regressor(kind=OwnStep), X, X[:, :2])
    with two.scope():  # Some people fit in the scope.
        model = regressor(kind=OwnLoss)
        start = model.get_weights()
        with pytest.warns(UserWarning, match="its own compute_loss"):
            two.fit(model, X[:7], X[:7, :2], verbose=0, shuffle=False)
    plain = regressor(kind=OwnLoss)
    plain.set_weights(start)
    plain.train_on_batch(X[:7], X[:7, :2])
    exact.assert_close(model.get_weights(), plain.get_weights())


def case_several_models_give_no_retracing_warning():
    def trace_six_times(model_or_function):
        said = io.StringIO()
        tf.get_logger().addHandler(handler := logging.StreamHandler(said))
        for size in range(6):
            model_or_function(size + 1)
        tf.get_logger().removeHandler(handler)
        return said.getvalue()

    def predict(rows):
        one.predict(keras.Sequential([keras.Input((5,)), layers.ReLU()]), X[:rows])

    with pytest.MonkeyPatch.context() as patch:  # TensorFlow warns twice at most, and may have by now.
        patch.setattr(polymorphic_function, "FREQUENT_TRACING_WARNING_MAX_WARNING_PER_DETECTOR", 1000)
        assert trace_six_times(predict) == ""
        assert "retracing" in trace_six_times(tf.function(lambda number: number))


def case_conflicts_are_named():
    with pytest.raises(KitError, match="cannot shard weights on TensorFlow"):
        two.scope(shard_weights=True).__enter__()
    with one.scope(shard_weights=True):
        assert not tf.distribute.has_strategy()
    with (
        tf.distribute.OneDeviceStrategy("CPU:0").scope(),
        pytest.raises(KitError, match="your own OneDevice"),
    ):
        two.scope().__enter__()


exact.runtime = two
routes.runtimes += [two, one]
run_cases(routes, habits, sys.modules[__name__])
