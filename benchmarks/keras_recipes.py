"""The two MNIST networks of the Keras notebook. Import this after choosing the back end."""

from __future__ import annotations

from typing import Any

import keras
from keras import layers


def _from_bytes(*body: Any) -> Any:
    start = keras.Input((28, 28, 1), dtype="uint8"), layers.Rescaling(1 / 255)
    return keras.Sequential([*start, *body, layers.Dense(10, dtype="float32")])


def _with_rmsprop(model: Any) -> Any:
    model.compile("rmsprop", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def mlp() -> Any:
    return _with_rmsprop(_from_bytes(layers.Flatten(), layers.Dense(64, activation="relu")))


def classic_cnn() -> Any:
    convolutions = [layers.Conv2D(filters, 3, activation="relu") for filters in (32, 64)]
    head = layers.Flatten(), layers.Dense(128, activation="relu"), layers.Dropout(0.5)
    return _with_rmsprop(_from_bytes(*convolutions, layers.MaxPooling2D(2), layers.Dropout(0.25), *head))


class RiseAndFall(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, steps: int) -> None:
        self.steps = steps

    def __call__(self, step: Any) -> Any:
        done = keras.ops.cast(step + 1, "float32") / self.steps
        return 0.012 * keras.ops.minimum(done / 0.2, (1 - done) / 0.8)


def fast_cnn(steps: int) -> Any:
    def block(layer: Any, *shape: int) -> list[Any]:
        start = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
        weights = layer(*shape, use_bias=False, kernel_initializer=start)
        return [weights, layers.BatchNormalization(momentum=0.9, epsilon=1e-5), layers.ReLU()]

    features = *block(layers.Conv2D, 16, 6, 2), *block(layers.Conv2D, 32, 4, 2), *block(layers.Conv2D, 64, 3)
    model = _from_bytes(*features, layers.Flatten(), *block(layers.Dense, 128))
    adamw = keras.optimizers.AdamW(RiseAndFall(steps), weight_decay=0.2, beta_1=0.8, beta_2=0.99)
    model.compile(adamw, keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2))
    return model
