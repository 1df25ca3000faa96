"""Labels that are outside the model's classes."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.keras.cases.models import Batches, X, Y, assert_close, one_input
from tests.keras.worker import on


@on("jax")
def case_a_label_outside_the_classes_is_refused_before_it_trains(one, several):
    with several.scope():
        model = one_input()
    start, x = model.get_weights(), X[:16]
    for label in (3, -1):
        y = np.where(np.arange(16) == 2, label, Y[:16])
        calls = [
            lambda y=y: several.fit(model, x, y, 8, shuffle=False, verbose=0),
            lambda y=y: several.evaluate(model, Batches([(x[8:], y[8:]), (x[:8], y[:8])])),
            lambda y=y: model.train_on_batch(x[:8], y[:8]),
            lambda y=y: model.train_on_batch(x[:8], y[:8], class_weight={0: 2.0}),
        ]
        for call in calls:
            with pytest.raises(ValueError, match=f"the label {label}, but the model scores 3 classes"):
                call()
    assert_close(model.get_weights(), start)
    with one.scope():
        grouped = one_input()
        grouped.steps_per_execution = 2
    one.fit(grouped, X[:24], Y[:24], 8, verbose=0)
    for place in (9, 23):  # in a stack of batches, and in the rest
        with pytest.raises(ValueError, match="the label 7"):
            one.fit(grouped, X[:24], np.where(np.arange(24) == place, 7, Y[:24]), 8, shuffle=False, verbose=0)


@on("jax")
def case_labels_that_do_not_reach_the_loss_may_be_anything(one):
    class Shifted(keras.Sequential):
        def compute_loss(self, x, y, y_pred, *arguments, **options):
            return super().compute_loss(x, y - 1, y_pred, *arguments, **options)

    x, y, kept = X[:8], Y[:8], np.arange(8) > 0
    with one.scope():
        model, ignoring = one_input(), one_input()
        ignoring.compile("sgd", keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
        shifted = Shifted([keras.Input((5,)), layers.Dense(3, activation="softmax")])
        shifted.compile("sgd", "sparse_categorical_crossentropy")
    assert one.evaluate(model, x, np.where(kept, y, -100), sample_weight=kept * 1.0)["loss"] > 0
    assert one.evaluate(ignoring, x, np.where(kept, y, 255))["loss"] > 0
    assert one.evaluate(shifted, x, y * 0 + 3)["loss"] > 0
    with pytest.raises(ValueError, match="the label 254"):
        one.evaluate(ignoring, x, np.where(kept, y, 254))
