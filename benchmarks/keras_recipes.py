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


def fast_cnn(steps: int) -> Any:
    def block(layer: Any) -> list[Any]:
        return [layer, layers.BatchNormalization(momentum=0.9, epsilon=1e-5), layers.ReLU()]

    body = []
    for filters, kernel, stride in ((16, 6, 2), (32, 4, 2), (64, 3, 1)):
        body += block(layers.Conv2D(filters, kernel, stride, use_bias=False))
    model = _from_bytes(*body, layers.Flatten(), *block(layers.Dense(128, use_bias=False)))
    rising = steps // 5
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - rising, warmup_target=0.01, warmup_steps=rising
    )
    adamw = keras.optimizers.AdamW(schedule, weight_decay=0.2, beta_1=0.8, beta_2=0.99)
    model.compile(adamw, keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2))
    return model
