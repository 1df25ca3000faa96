"""Tiny notebooks. Each has three sessions' worth of steps, at eleven steps of an hour to a session."""

from pathlib import Path

from kit.cli import main
from tests.notebook.helpers import save

# A module of the user's with a way of training that needs no framework, so that a session starts quickly.
COUNTING = """
import json
import time

from kit.checkpoints.driver import Driver
from kit.checkpoints.lifecycle import LifeCycle
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress


class Counter(Driver):
    pattern = NamePattern("checkpoint-{.iteration}", Progress())

    def __init__(self, start):
        self.start, self.value, self.step = start, start, 0

    def describe(self):
        return {"start": self.start}

    def capture(self):
        return {"value": self.value, "step": self.step}

    def restore(self, state, changes):
        self.value, self.step = state["value"], state["step"]

    def write_file(self, content, path):
        path.write_text(json.dumps(content))

    def read_file(self, path):
        return json.loads(path.read_text())


def count(checkpoints, steps, start=1, pause=0):
    cycle = LifeCycle(checkpoints, counter := Counter(start))
    cycle.open(steps, "iteration")
    cycle.begin(Progress(counter.step))
    while counter.step < steps:
        time.sleep(pause)
        counter.value, counter.step = counter.value * 3 % 10007, counter.step + 1
        if cycle.is_due(at := Progress(counter.step), is_last=counter.step == steps) and cycle.pause(at):
            break
    cycle.close(is_finished=counter.step == steps)
    return counter.value
"""
IMPORTS = "from pathlib import Path\nimport kit\nfrom counting import count"

DATA = """
import numpy as np
import kit

x = np.random.RandomState(0).normal(size=(24, 3)).astype("float32")
y = x[:, :1] * x[:, 1:2]
"""
TORCH = """
import torch
from kit.pytorch import Accelerator

def train(rows, checkpoints, epochs):
    acc = Accelerator("cpu", seed=len(rows))
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.25), torch.nn.Linear(8, 1))
    loss = torch.nn.functional.mse_loss
    acc.fit(model, (x[rows], y[rows]), loss=loss, epochs=epochs, batch_size=4, checkpoints=checkpoints)
    return acc.predict(model, x).numpy()
"""
FRAMEWORKS = {
    "fit": TORCH + 'result = train(np.arange(24), kit.Checkpoints.named("fit"), 4)',
    "folds": TORCH
    + """
def train_fold(fold):
    return train(fold.train, fold.checkpoints, 2)[fold.validation]

result = kit.data.cross_validate(train_fold, y[:, 0] > 0, 3, folder=kit.Checkpoints.named("cv")).out_of_fold
""",
    "keras": """
runtime = kit.keras.setup(backend="jax", seed=0)
import keras

layers = [keras.Input((3,)), keras.layers.Dense(8), keras.layers.Dropout(0.25), keras.layers.Dense(1)]
model = keras.Sequential(layers)
model.compile("adam", "mse", steps_per_execution=1)
runtime.fit(model, x, y, batch_size=4, epochs=4, verbose=0, checkpoints=kit.Checkpoints.named("keras"))
result = model.predict(x, verbose=0)
""",
}


def notebook(*cells, name="train"):
    Path("counting.py").write_text(COUNTING)
    kernel = {"name": "my-own-environment", "display_name": "Mine"}
    return save(Path(f"{name}.ipynb"), *cells, kernelspec=kernel)


def run(*options, name="train"):
    return main(["kaggle", "run", f"{name}.ipynb", *options])


def output(session, name="train"):
    return Path(f"runs/kaggle/{name}/session-{session}")
