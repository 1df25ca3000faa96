"""The Keras program that wrote stored/161f84c/keras: `python -m ... FOLDER [CUT]`. It never changes."""

import json
import os
import sys
from pathlib import Path

import numpy as np

import kit

runtime = kit.keras.setup("jax", device="cpu")

import keras  # noqa: E402

X = np.random.RandomState(0).normal(size=(23, 4)).astype("float32")
Y = (X[:, 0] > 0).astype("int64")


def train(folder, cut=None, lr=0.05, dropout=0.3, x=X):
    keras.utils.set_random_seed(0)
    with runtime.scope():
        layers = [
            keras.layers.Dense(4, "tanh"),
            keras.layers.Dropout(dropout),
            keras.layers.Dense(2, "softmax"),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.Adam(lr), "sparse_categorical_crossentropy")
    steps = []

    def end(batch, logs):
        steps.append(batch)
        if len(steps) == cut:
            os._exit(0)

    callbacks = [
        keras.callbacks.ModelCheckpoint(folder / "best.weights.h5", "loss", 0, True, True),
        keras.callbacks.EarlyStopping("loss", patience=5),
        keras.callbacks.LambdaCallback(on_train_batch_begin=end),
    ]
    checkpoints = kit.Checkpoints(folder, (1, "iteration"), keep=1)
    history = runtime.fit(model, x, Y, 5, 3, 0, callbacks, checkpoints=checkpoints)
    weights = np.concatenate([each.ravel() for each in model.get_weights()])
    return [*weights.tolist(), *history.history["loss"]], len(steps)


if __name__ == "__main__":
    print(json.dumps(train(Path(sys.argv[1]), *map(int, sys.argv[2:]))[0]))
