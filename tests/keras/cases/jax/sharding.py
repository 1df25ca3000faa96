"""Weights spread over eight JAX devices."""

import gc
import re

import jax
import keras
import numpy as np
import pytest
from keras import layers

import kit
from tests.keras.cases.models import X, assert_same, one_device, one_input
from tests.keras.cases.resume.sessions import At, Cut, cut_off
from tests.keras.worker import on

_random = np.random.default_rng(0)
TOKENS, NEXT = _random.integers(0, 37, (21, 3)), _random.integers(0, 37, (21, 3))
OPTIONS = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}


@keras.saving.register_keras_serializable("tests")
class Tied(keras.Model):
    """It has no weights until it is first called. 37 does not divide, and 0 is masked."""

    def __init__(self, **options):
        super().__init__(**options)
        self.table = layers.Embedding(37, 32, mask_zero=True)
        self.frozen = layers.Dense(32, activation="tanh", trainable=False)
        self.hidden = layers.Dense(32)
        self.shift = layers.PReLU(shared_axes=[2])

    def call(self, tokens):
        hidden = self.hidden(self.frozen(self.table(tokens)))
        scores = keras.ops.matmul(hidden, keras.ops.transpose(self.table.embeddings))
        return self.shift(scores)


def tied():
    keras.utils.set_random_seed(0)
    model = Tied()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3, global_clipnorm=0.1), loss)
    return model


def largest_share(model):
    values = [each.value for each in (*model.variables, *model.optimizer.variables)]
    shards = [shard for value in values for shard in value.addressable_shards]
    held = [sum(shard.data.nbytes for shard in shards if shard.device == each) for each in jax.devices()]
    return max(held) / sum(value.nbytes for value in values)


@on("jax")
def case_sharded_training_equals_one_device_through_a_resume_and_a_file(one, several, folder):
    with one_device():
        plain = tied()
        plain(TOKENS[:1])
        start = plain.get_weights()
        history = plain.fit(TOKENS, NEXT, **OPTIONS).history
        scores, outputs = plain.evaluate(TOKENS, NEXT, verbose=0), plain.predict(TOKENS, verbose=0)

    class Load(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.set_weights(start)

    with several.scope(shard_weights=True):
        first, model = tied(), tied()
    every_step, callbacks = kit.Checkpoints(folder, every=(1, "iteration")), [Load(), At(1, 1, cut_off)]
    with pytest.raises(Cut):
        several.fit(first, TOKENS, NEXT, checkpoints=every_step, callbacks=callbacks, **OPTIONS)
    assert largest_share(first) < 0.15
    resumed = several.fit(
        model, TOKENS, NEXT, checkpoints=kit.Checkpoints(folder), callbacks=[Load()], **OPTIONS
    )
    assert_same(resumed.history, history, "history")
    assert_same(model.get_weights(), plain.get_weights(), "weights")
    assert_same(several.evaluate(model, TOKENS, NEXT)["loss"], scores, "evaluate")
    assert_same(several.predict(model, TOKENS), outputs, "predict")
    assert largest_share(model) < 0.15

    model.save(f"{folder}/model.keras")
    with one_device():
        assert_same(
            keras.saving.load_model(f"{folder}/model.keras").get_weights(), plain.get_weights(), "file"
        )
    with several.scope(shard_weights=True):
        loaded = keras.saving.load_model(f"{folder}/model.keras")
    assert_same(loaded.optimizer.variables, plain.optimizer.variables, "optimizer")
    assert largest_share(loaded) < 0.15
    with one.scope(shard_weights=True):
        assert len(keras.Variable(np.ones(64)).value.devices()) == 1


def deep(width=256, depth=8):
    hidden = [layers.Dense(width, activation="tanh", use_bias=False) for _ in range(depth)]
    model = keras.Sequential([keras.Input((width,)), *hidden])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


@on("jax")
def case_creating_and_loading_put_at_most_one_whole_weight_on_a_device(several, folder, patch):
    def held():
        """By the first device, on which Keras converts what it is given."""
        arrays = [
            each for each in jax.live_arrays() if each.size >= 256 * 32 and jax.devices()[0] in each.devices()
        ]
        return sum(np.prod(each.sharding.shard_shape(each.shape)) for each in arrays)

    def put(*arguments, device_put=jax.device_put, **options):
        placed = device_put(*arguments, **options)
        peaks.append(held())
        return placed

    peaks, weight = [], 256 * 256
    gc.collect()  # Arrays of earlier cases must not be freed between two measurements.
    before = held()
    patch.setattr(jax, "device_put", put)
    with several.scope(shard_weights=True):
        model = deep()
        assert max(peaks) - before <= (24 / 8 + 1) * weight
        model.save(f"{folder}/model.keras")
        peaks[:], before = [], held()
        keras.saving.load_model(f"{folder}/model.keras")
    assert weight < max(peaks) - before <= (24 / 8 + 1.25) * weight


def compiled_step(runtime, model, rows):
    x = np.zeros((rows, model.input_shape[1]), "float32")
    groups = (model.trainable_variables, model.non_trainable_variables, model.optimizer.variables)
    state = tuple([each.value for each in group] for group in (*groups, model.metrics_variables))
    with runtime._backend.running(model):
        layout = keras.distribution.distribution().get_data_layout(x.shape).backend_layout
        after = (None, jax.tree.map(lambda value: value.sharding, state))
        step = jax.jit(model.train_step, donate_argnums=0, out_shardings=after)
        return step.lower(state, jax.device_put((x, x), layout)).compile()


def peak_bytes(step):
    memory = step.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


@on("jax")
def case_a_sharded_step_needs_less_memory_and_keeps_activations_split_by_rows(several):
    with several.scope():
        copied = deep()
    with several.scope(shard_weights=True):
        model = deep()
    step = compiled_step(several, model, 88)
    ratio = peak_bytes(step) / peak_bytes(compiled_step(several, copied, 88))
    assert ratio < 0.6
    # The program is one device's, and 88 rows are 11 for each.
    assert "f32[11,256]" in step.as_text()
    assert not re.search(r"f32\[(88,\d+|\d+,88)\]", step.as_text())


@on("jax")
def case_weights_that_stay_whole_are_named(several):
    with (
        several.scope(shard_weights=True),
        pytest.warns(UserWarning, match=r"odd.*\(513, 515\) is divisible by 8"),
    ):
        keras.Variable(np.zeros((513, 515), "float32"), name="odd")
    with several.scope():
        model = one_input()
    with several.scope(shard_weights=True):
        model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.warns(UserWarning, match="2 of the model's 2 weights are not sharded"):
        several.predict(model, X[:1])
