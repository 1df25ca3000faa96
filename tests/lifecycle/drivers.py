"""One experiment as a notebook for each way of training, and a way to run it as a session would.

The programs are text, so that a rule can edit them as a user does. Each leaves `result`, a list of numbers.
"""

import contextlib
import io
import itertools
import linecache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

START = """
import dataclasses
from argparse import Namespace
from pathlib import Path

import numpy as np

import kit

SEED, EPOCHS, BATCH, RATE, DROPOUT, SCALE, POWER = 0, 3, 4, 0.05, 0.25, 2.0, 2
PRECISION = "fp32"

class CFG:
    alpha = 1
    epochs = EPOCHS
    num_workers = 2
    device = "cpu"

@dataclasses.dataclass
class Config:
    beta: float = 0.5

settings = {"cfg": CFG, "args": Namespace(gamma=3, out="/first/machine/out"), "config": Config()}
X = np.random.RandomState(0).normal(size=(16, 3)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
Path("data").mkdir(exist_ok=True)
for row in range(16):
    Path(f"data/{row}.txt").write_text("0.5" if row == 13 else "0.0")
FOLDER = Path("data").absolute()

def shift(x):
    return x + 0.125

class Rows:
    def setup(self, rows):
        self.x, self.y, self.transform, self.strength = X[rows], Y[rows], shift, 1.0
        self.files = [FOLDER / f"{row}.txt" for row in rows]
        self.texts = [f"text {row}" for row in rows]
        self.cache = {}
        return self

    def row(self, index):
        if index not in self.cache:
            self.cache[index] = float(self.files[index].read_text()) + len(self.texts[index]) / 8
        return self.transform(self.x[index]) * self.strength + self.cache[index], self.y[index]

checkpoints = CHECKPOINTS
"""

TORCH = """
import torch
from torch import nn
from kit.pytorch import Accelerator

acc = Accelerator("cpu", PRECISION, SEED)

class Examples(Rows, torch.utils.data.Dataset):
    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.row(index)

class Scaled(nn.Module):
    def forward(self, x):
        return x * SCALE  # the user's own layer

def make():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Dropout(DROPOUT), Scaled(), nn.Linear(5, 1))
    return acc.prepare(model, torch.optim.Adam(model.parameters(), RATE))

def error(y, guess):
    return abs(guess - y) ** POWER

def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()

data = Examples().setup(range(16))
# between the cells
"""

LOOP = """
model, optimizer = make()

@acc.compile
def step(x, y):
    optimizer.zero_grad()
    acc.backward(error(y, model(x)).mean())
    acc.step(optimizer)

run = acc.resume(checkpoints, model=model, optimizer=optimizer)
log = run.values.setdefault("log", [])
for epoch in run.epochs(EPOCHS):
    for x, y in run.batches(data, BATCH, shuffle=True):
        step(x, y)
    log.append(weights(model)[0])
result = weights(model) + log
"""

FIT = """
model, optimizer = make()
history = acc.fit(
    model, data, loss=lambda guess, y: error(y, guess).mean(), optimizer=optimizer, epochs=EPOCHS,
    batch_size=BATCH, validation=(X[:5], Y[:5]), minimize="val_loss", ema=0.5, checkpoints=checkpoints,
)
result = weights(model) + history.history["loss"] + history.history["val_loss"]
"""

TRAINER = """
from kit.trainer import training
from kit.trainer.training import extensions

model, optimizer = make()
loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True)
updater = training.StandardUpdater(
    loader, optimizer, model, device=acc, loss_func=lambda x, y: error(y, model(x)).mean()
)
trainer = training.Trainer(updater, (EPOCHS, "epoch"), checkpoints, [extensions.LogReport()])
trainer.run(show_loop_exception_msg=False)
result = weights(model) + [row["iteration"] for row in trainer.get_extension("LogReport").log]
"""

AUTOLOAD = TRAINER.replace(", checkpoints, [", ", checkpoints.folder, [").replace(
    "trainer.run(",
    "snapshot = extensions.snapshot(autoload=True, accept_changes=checkpoints.accept_changes)\n"
    "trainer.extend(snapshot, trigger=(1, 'iteration'))\ntrainer.run(",
)

FOLDS = """
def train_fold(fold):
    acc.manual_seed(SEED + fold.number)
    model, optimizer = make()
    run = acc.resume(fold.checkpoints, model=model, optimizer=optimizer)
    for epoch in run.epochs(EPOCHS):
        for x, y in run.batches(torch.utils.data.Subset(data, fold.train), BATCH, shuffle=True):
            optimizer.zero_grad()
            acc.backward(error(y, model(x)).mean())
            acc.step(optimizer)
    return acc.predict(model, X[fold.validation]), acc.predict(model, TEST)

TEST = np.ones((3, 3), "float32")
folds = kit.data.cross_validate(train_fold, np.arange(16) % 2, 2, folder=checkpoints)
result = [*folds.out_of_fold.ravel(), *folds.test.ravel()]
"""

KERAS = """
runtime = kit.keras.setup("jax", device="cpu", precision=PRECISION, seed=SEED)
import keras

class Examples(Rows, keras.utils.PyDataset):
    def __len__(self):
        return len(self.x) // BATCH

    def __getitem__(self, index):
        rows = [self.row(row) for row in range(index * BATCH, (index + 1) * BATCH)]
        return np.stack([x for x, _ in rows]), np.stack([y for _, y in rows])

class Scaled(keras.Layer):
    def call(self, x):
        return x * SCALE  # the user's own layer

def error(y, guess):
    return abs(guess - y) ** POWER

def make():
    with runtime.scope():
        layers = [keras.layers.Dense(5, "tanh"), keras.layers.Dropout(DROPOUT), Scaled()]
        model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(RATE), error)
    return model

data = Examples().setup(range(16))
# between the cells
model = make()
counter = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: after_step())
history = runtime.fit(model, data, epochs=EPOCHS, verbose=0, callbacks=[counter], checkpoints=checkpoints)
result = [*np.concatenate([each.ravel() for each in model.get_weights()]), *history.history["loss"]]
"""

# Every program takes 12 steps.
PROGRAMS = {
    "loop": START + TORCH + LOOP,
    "fit": START + TORCH + FIT,
    "Trainer": START + TORCH + TRAINER,
    "autoload": START + TORCH + AUTOLOAD,
    "folds": START + TORCH + FOLDS,
    "Keras": START + KERAS,
}
STEPS = 12
PLACES = {"path": 'kit.Checkpoints("run", ', "named": 'kit.Checkpoints.named("run", '}
_cells = itertools.count()


class Cut(BaseException):
    """Ends a session as a kill would."""


class Session(NamedTuple):
    result: list | None
    steps: int
    said: str
    variables: SimpleNamespace


def edited(program, edits):
    """Apply each replacement that fits this program. At least one must."""
    assert not edits or any(old in program for old in edits), edits
    for old, new in edits.items():
        program = program.replace(old, new)
    return program


def run_cell(text, variables):
    name = f"<cell {next(_cells)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), variables)


def session(driver, edits=(), place="path", *, cut=None, at_step=None, options=""):
    """Run the program in the working folder. `cut` ends it in the step after that many."""
    steps, said = [], io.StringIO()

    def after_step(*_):
        if len(steps) == cut:
            raise Cut
        steps.append(1)
        if at_step:
            at_step(len(steps))

    # A session that is not cut off saves when it ends, and saving at every step would only be slow.
    checkpoints = f"{PLACES[place]}(1, {'iteration' if cut else 'hour'!r}), settings=settings, {options})"
    program = edited(PROGRAMS[driver].replace("CHECKPOINTS", checkpoints), dict(edits))
    variables = {"__name__": "__main__", "after_step": after_step}
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(said))
        stack.enter_context(contextlib.suppress(Cut))
        if driver != "Keras":
            from torch.optim.optimizer import register_optimizer_step_post_hook

            stack.callback(register_optimizer_step_post_hook(after_step).remove)
        run_cell(program, variables)
    result = np.asarray(variables["result"], float).tolist() if "result" in variables else None
    return Session(result, len(steps), said.getvalue(), SimpleNamespace(**variables))
