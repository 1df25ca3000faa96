"""Steps that TensorFlow's replicas would get wrong without a correction."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers

import kit
from tests.keras.cases.models import WEIGHTS, X, Y, assert_close, assert_trains_alike
from tests.keras.worker import on


def assert_splits_alike(make, x, y=None, *, alone=None, **options):
    """Batches of 7, 7 and 1 rows are split 4 and 3, and 1 and 0. `alone` is why they are not to be split."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = (x[:15], None if y is None else y[:15])
        pair = assert_trains_alike(make, *data, batch_size=7, **options)
    said = "".join(str(each.message) for each in caught if "Only one of the 2" in str(each.message))
    assert alone in said if alone else not said, said
    for variable in pair[0].weights:
        np.testing.assert_array_equal(*(copy.numpy() for copy in variable.value.values))
    return pair


def regressor(loss="mse", optimizer=None, *hidden, kind=keras.Sequential):
    model = kind([keras.Input((5,)), *hidden, layers.Dense(2, activation="sigmoid", kernel_regularizer="l2")])
    model.compile(optimizer or optimizers.SGD(0.1), loss)
    return model


@on("tensorflow")
def case_losses_that_are_no_mean_over_rows():
    def scalar(y, scores):
        return ops.mean((y - scores) ** 2) + ops.sum(scores) / 10 + keras.losses.Dice()(ops.abs(y), scores)

    assert_splits_alike(lambda: regressor(scalar), X, X[:, :2], validation_data=(X[:7], X[:7, :2]))
    by_weight = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    assert_splits_alike(lambda: regressor(by_weight), X, X[:, :2], sample_weight=WEIGHTS[:15])


@on("tensorflow")
def case_a_masked_loss_with_clipped_and_accumulated_gradients():
    def make():
        model = keras.Sequential([keras.Input((3,)), layers.Embedding(3, 3, mask_zero=True), layers.Dense(3)])
        optimizer = optimizers.SGD(0.5, global_clipnorm=0.05, gradient_accumulation_steps=2)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    assert_splits_alike(make, Y[:45].reshape(15, 3), Y[8:].reshape(15, 3))


@on("tensorflow")
def case_optimizers_that_need_the_whole_gradient():
    def scaled():
        inner = optimizers.AdamW(0.05, gradient_accumulation_steps=2, use_ema=True, ema_overwrite_frequency=2)
        return regressor("mse", optimizers.LossScaleOptimizer(inner))

    assert_splits_alike(scaled, X, X[:, :2])
    assert_splits_alike(lambda: regressor("mse", optimizers.SGD(0.5, clipvalue=0.02)), X, X[:, :2])


@on("tensorflow")
def case_an_overflow_on_the_second_device_skips_the_step(several):
    with several.scope():
        model = regressor("mse", optimizers.LossScaleOptimizer(optimizers.SGD(), initial_scale=8.0))
    before, y = model.get_weights(), X[:4, :2].copy()
    y[3] = np.inf
    several.fit(model, X[:4], y, shuffle=False, verbose=0)
    assert_close(model.get_weights(), before)
    assert float(model.optimizer.dynamic_scale.numpy()) == 4


class Divergence(layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, rows):
        self.add_loss(-0.05 * self.reduce(ops.sum(1 + rows - ops.exp(rows), axis=1)))
        return rows


@on("tensorflow")
def case_added_losses():
    def adding(reduce):
        return lambda: regressor("mse", None, layers.Dense(3), Divergence(reduce))

    assert_splits_alike(adding(ops.mean), X, X[:, :2])
    assert_splits_alike(adding(ops.sum), X, X[:, :2], alone="add_loss", validation_data=(X[:7], X[:7, :2]))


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


@on("tensorflow")
def case_a_vae_with_its_own_step_trains_alike_and_resumes(several, folder):
    with several.scope():
        model, resumed = Vae(), Vae()
    plain, options = Vae(), {"batch_size": 7, "shuffle": False, "verbose": 0}
    plain.set_weights(model.get_weights())
    expected = plain.fit(X[:14], epochs=2, **options).history
    with pytest.warns(UserWarning, match="its train_step"):  # noqa: PT031
        several.fit(model, X[:14], epochs=1, checkpoints=kit.Checkpoints(folder), **options)
        history = several.fit(
            resumed, X[:14], epochs=2, checkpoints=kit.Checkpoints(folder), **options
        ).history
    assert_close((history, resumed.get_weights()), (expected, plain.get_weights()))


@on("tensorflow")
def case_a_models_own_methods(several):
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

    assert_splits_alike(lambda: regressor(kind=OwnStep), X, X[:, :2])
    with several.scope():  # Some people fit in the scope.
        model = regressor(kind=OwnLoss)
        start = model.get_weights()
        with pytest.warns(UserWarning, match="its own compute_loss"):
            several.fit(model, X[:7], X[:7, :2], verbose=0, shuffle=False)
    plain = regressor(kind=OwnLoss)
    plain.set_weights(start)
    plain.train_on_batch(X[:7], X[:7, :2])
    assert_close(model.get_weights(), plain.get_weights())
