"""Stateful recurrent layers, compared with layers that are handed their state on one device."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers

from kit.errors import KitError
from tests.keras.cases import devices
from tests.keras.cases.models import assert_close, one_device
from tests.keras.cases.resume.sessions import assert_resumes, fit
from tests.keras.worker import on

ROWS = 3
X, Y = (
    np.random.default_rng(0).normal(size=(4 * ROWS, *shape)).astype("float32") for shape in ((2, 1), (2,))
)
BATCHES = list(zip(np.split(X, 4), np.split(Y, 4), strict=True))
OPTIONS = {"batch_size": ROWS, "shuffle": False, "verbose": 0}


def stateful(**options):
    with devices.latest.scope():
        model = keras.Sequential([keras.Input(batch_shape=(ROWS, 2, 1)), layers.LSTM(2, stateful=True)])
        model.compile(keras.optimizers.SGD(0.5), "mse", **options)
    return model


class ByHand:
    def __init__(self, weights):
        with one_device():
            inputs = [keras.Input(shape) for shape in ((2, 1), (2,), (2,))]
            output, *state = layers.LSTM(2, return_state=True)(inputs[0], initial_state=inputs[1:])
            self.model, self.with_state = keras.Model(inputs, output), keras.Model(inputs, [output, *state])
            self.model.set_weights(weights)
            self.model.compile(keras.optimizers.SGD(0.5), "mse")
        self.reset()

    def reset(self):
        self.state = [np.zeros((ROWS, 2), "float32")] * 2

    def step(self, x, y=None):
        inputs = [x, *self.state]
        with one_device():
            output, *self.state = self.with_state.predict_on_batch(inputs)
            if y is not None:
                self.model.train_on_batch(inputs, y)
        return output


@on("jax")
def case_every_method_carries_the_state_to_the_next_batch(several):
    model = stateful(steps_per_execution=2)
    plain = ByHand(model.get_weights())
    several.fit(model, X, Y, **OPTIONS)
    for batch in BATCHES:
        plain.step(*batch)
    assert_close(model.get_weights(), plain.model.get_weights())
    assert_close(several.predict(model, X, ROWS), np.concatenate([plain.step(x) for x, _ in BATCHES]))
    loss = np.mean([(plain.step(x) - y) ** 2 for x, y in BATCHES])
    assert_close(several.evaluate(model, X, Y, ROWS)["loss"], loss)
    assert_close([state.numpy() for state in model.layers[0].states], plain.state)


@on("jax")
def case_the_state_can_be_reset_between_batches(several):
    model = stateful()
    plain, layer = ByHand(model.get_weights()), model.layers[0]
    reset = callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: step == 1 and layer.reset_state())
    several.fit(model, X, Y, callbacks=[reset], **OPTIONS)
    model.train_on_batch(*BATCHES[0])
    for step, batch in enumerate([*BATCHES, BATCHES[0]]):
        plain.step(*batch)
        if step == 1:
            plain.reset()
    assert_close(model.get_weights(), plain.model.get_weights())
    assert_close(model.predict_on_batch(X[:ROWS]), plain.step(X[:ROWS]))


@on("jax", "tensorflow")
def case_predicting_no_rows_leaves_the_state_alone(one):
    model = keras.Sequential([keras.Input(batch_shape=(1, 2, 1)), layers.SimpleRNN(2, stateful=True)])
    last = one.predict(model, X[:1])
    assert one.predict(model, X[:0]).shape == (0, 2)
    assert_close(model.layers[0].states[0].numpy(), last)


@on("jax", "tensorflow")
def case_a_checkpoint_holds_the_state(one):
    assert_resumes(lambda: [X, Y], stateful, cut=(1, 2), **OPTIONS)


@on("jax")
def case_a_checkpoint_without_the_state_still_opens(one, folder, patch):
    with patch.context() as earlier:
        earlier.delattr(layers.RNN, "variables")
        earlier.setattr("kit.keras.private.recurrent_states", lambda model: [])
        fit(saved := stateful(), folder, X, Y, epochs=1, **OPTIONS)
    fit(model := stateful(), folder, X, Y, epochs=1, **OPTIONS)
    assert_close(model.get_weights(), saved.get_weights())


@on("tensorflow")
def case_several_devices_on_tensorflow_are_refused(several):
    with pytest.raises(KitError, match=r'stateful layer .*setup\("jax"\)'):
        several.predict(stateful(), X, ROWS)
