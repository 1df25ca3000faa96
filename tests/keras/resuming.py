"""A small run with every kind of state, for the tests of checkpoints. Import it once Keras is set up."""

import contextlib
import io
from pathlib import Path

import keras
import numpy as np
from keras import callbacks, layers

import kit

_random = np.random.default_rng(0)
X = _random.normal(size=(53, 5)).astype("float32")
Y = _random.integers(0, 3, 53)
LOSS = "sparse_categorical_crossentropy"


class Counter(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.state = {"epochs": 0, "sums": (np.zeros(2), {1: None})}

    def on_epoch_begin(self, epoch, logs=None):
        self.state["epochs"] += 1

    def on_epoch_end(self, epoch, logs=None):
        self.state["sums"][0][:] += logs["loss"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class At(callbacks.Callback):
    """Calls `action` as a step begins. `steps` are those that began."""

    def __init__(self, epoch=None, step=None, action=None):
        super().__init__()
        self.when, self.action, self.steps = (epoch, step), action, []

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        self.steps.append((self.epoch, batch))
        if self.steps[-1] == self.when:
            self.action()


def rich_model(runtime):
    keras.utils.set_random_seed(0)
    with runtime.scope():
        hidden = [layers.Dense(6, activation="tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]
        model = keras.Sequential([keras.Input((5,)), *hidden, layers.Dense(3, activation="softmax")])
        if (
            runtime.backend == "tensorflow" and runtime.device_count > 1
        ):  # traced for each device, so kept light
            optimizer = keras.optimizers.Adam(0.1)
        else:
            adam = keras.optimizers.Adam(0.1, gradient_accumulation_steps=3)
            optimizer = keras.optimizers.LossScaleOptimizer(adam, dynamic_growth_steps=5)
        model.compile(optimizer, LOSS, metrics=["accuracy"])
    return model


def rich_run(runtime, folder, *more):
    """Six steps to an epoch. Returns all that the run leaves behind."""
    folder, model = Path(folder), rich_model(runtime)
    watchers = [
        callbacks.EarlyStopping(patience=4, min_delta=10, restore_best_weights=True),
        callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10),
        callbacks.ModelCheckpoint(folder / "best.weights.h5", save_best_only=True, save_weights_only=True),
        Counter(),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.CSVLogger(folder / "log.csv"),
    ]
    history, said = fit(
        runtime,
        model,
        kit.Checkpoints(folder, (4, "iteration")),
        epochs=9,
        validation_split=0.1,
        callbacks=[*watchers, *more],
    )
    left = {"variables": values(model), "history": history.history, "epochs": history.epoch}
    own = watchers[3].state
    left |= {"best": watchers[2].best, "own": [own["epochs"], own["sums"][0].tolist(), str(own["sums"][1])]}
    return left | {"log": (folder / "log.csv").read_text()}, said


def values(model):
    return [variable.numpy().tolist() for variable in (*model.variables, *model.optimizer.variables)]


def fit(runtime, model, checkpoints, *data, **options):
    """The History, and what was printed."""
    options = {"epochs": 3, "verbose": 0, **({} if data else {"batch_size": 8}), **options}
    with contextlib.redirect_stdout(io.StringIO()) as said:
        history = runtime.fit(model, *(data or (X, Y)), checkpoints=checkpoints, **options)
    return history, said.getvalue()
