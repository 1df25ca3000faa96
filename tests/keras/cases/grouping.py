"""Several steps in one call to the device."""

import keras
import numpy as np

import kit
from kit.keras.grouping import steps_for_fit
from tests.keras.cases.models import X, Y, assert_trains_alike, classifier
from tests.keras.worker import on


def assert_groups_steps():
    x, y = np.tile(X, (10, 1))[:523], np.tile(Y, 10)[:523]
    group_sizes = []

    class Spy(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            group_sizes.append(self.model.steps_per_execution)

    model, _ = assert_trains_alike(classifier, x, y, batch_size=8, epochs=8, callbacks=[Spy()])
    assert group_sizes == [32] * 8 + [1] * 8
    assert model.steps_per_execution == 1


@on("jax")
def case_long_runs_of_light_steps_are_grouped():
    assert_groups_steps()


@on("tensorflow")
def case_steps_are_grouped_under_the_default_strategy(one):
    assert_groups_steps()


@on("jax")
def case_grouping_spares_callbacks_and_cpu_convolutions(several):
    x, options = np.zeros((4096, 5), "float32"), {"batch_size": 8}
    with several.scope():
        model = classifier()
        images = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Conv2D(1, 3)])
        images.compile("sgd", "mse", steps_per_execution=8)
    per_batch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)
    assert steps_for_fit(model, x, options, [kit.keras.dashboard()], "cpu") == 32
    assert steps_for_fit(model, x, options, [per_batch], "cpu") == 1
    assert steps_for_fit(model, x, {**options, "steps_per_epoch": 5}, [], "cpu") == 1
    assert steps_for_fit(model, x[:64], options, [], "cpu") == 1
    assert steps_for_fit(images, x, options, [], "cpu") == 1
    assert steps_for_fit(images, x, options, [], "tpu") == 8
