"""A small run with every kind of state, whose first session SIGKILL ends."""

import os
import signal
from pathlib import Path

import keras
from keras import callbacks, layers

import kit
from tests.keras.cases import devices
from tests.keras.cases.models import LOSS
from tests.keras.cases.resume.sessions import At, Counter, fit_with, values


def rich_model(runtime):
    keras.utils.set_random_seed(0)
    with runtime.scope():
        hidden = [layers.Dense(6, activation="tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]
        model = keras.Sequential([keras.Input((5,)), *hidden, layers.Dense(3, activation="softmax")])
        if runtime.backend == "tensorflow" and runtime.device_count > 1:
            # The step is traced for each device, so it is kept light.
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
    history, said = fit_with(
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


def until_killed(several, place):
    """Die after an epoch has ended since the last checkpoint."""
    rich_run(several, place, At(3, 1, lambda: os.kill(os.getpid(), signal.SIGKILL)))


def until_the_end(runtime, place):
    left, said = rich_run(devices.set_up(runtime), place, at := At())
    return {"left": left, "said": said, "first": at.steps[0]}
