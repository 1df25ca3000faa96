"""Sessions of a run with checkpoints. A failing callback stands for the cut-off."""

import contextlib
import io
import tempfile

import keras
import numpy as np
import pytest
from keras import callbacks

import kit
from tests.keras.cases import devices
from tests.keras.cases.models import LOSS, X, Y


class Cut(Exception):
    pass


def cut_off():
    raise Cut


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


def small(optimizer=None, units=3, **options):
    with devices.latest.scope():
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(units, activation="softmax")])
        model.compile(optimizer or keras.optimizers.SGD(0.1), LOSS, **options)
    return model


def seeded(*arguments, **options):
    keras.utils.set_random_seed(0)
    return small(*arguments, **options)


def values(model):
    return [variable.numpy().tolist() for variable in (*model.variables, *model.optimizer.variables)]


def fit_with(model, checkpoints, *data, **options):
    """The History, and what was printed."""
    options = {"epochs": 3, "verbose": 0, **({} if data else {"batch_size": 8}), **options}
    with contextlib.redirect_stdout(io.StringIO()) as said:
        history = devices.latest.fit(model, *(data or (X, Y)), checkpoints=checkpoints, **options)
    return history, said.getvalue()


def fit(model, folder, *data, every=(1, "iteration"), accept_changes=False, hours=None, **options):
    checkpoints = kit.Checkpoints(folder, every, accept_changes=accept_changes, hours=hours)
    return fit_with(model, checkpoints, *data, **options)


def assert_resumes(data, make=small, cut=(1, 3), **options):
    def session(folder, watcher):
        keras.utils.set_random_seed(0)
        model, checkpoints = make(), kit.Checkpoints(folder, (1, "iteration"))
        history, _ = fit_with(model, checkpoints, *data(), callbacks=[watcher], **options)
        return values(model), history.history

    with tempfile.TemporaryDirectory() as folder:
        whole = session(f"{folder}/whole", At())
        with pytest.raises(Cut):
            session(f"{folder}/cut", At(*cut, cut_off))
        assert session(f"{folder}/cut", watcher := At()) == whole
    assert watcher.steps[0] == cut
