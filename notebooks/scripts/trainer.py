# ---
# jupyter:
#   kit: {device: xla, cores: 8, accelerator: tpu}
# ---

# %% [markdown]
# # Does a resumed run end exactly like an uninterrupted one?
#
# Colab and Kaggle end a session after 9 to 12 hours, even in the middle of training. In this notebook you
# train a classifier with the kit's Chainer-style Trainer. You then interrupt a second run in the middle of an
# epoch, resume it in two different ways, and check that the weights and the log are bit for bit the same as
# in the first run.
#
# Choose any runtime and run all cells. On a TPU or GPU, the notebook trains on all of MNIST (LeCun, Cortes
# and Burges). Without one, the same code does a quick run on a sample. **The stored outputs come from such a
# quick run, with XLA on a CPU that imitated eight TPU cores.**
#
# ## Set-up

# %%
import kit

kit.setup("torch")
choice = kit.display.settings_form(accelerator="auto", processes=["auto", 1, 2])

# %%
import os

import torch
from torch.utils.data import TensorDataset

from kit.pytorch import Accelerator

acc = Accelerator(choice.accelerator, seed=0)
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print(acc)
print("Full run on MNIST." if FULL else "No accelerator: a quick run on the MNIST sample.")

# %% [markdown]
# ## Data
#
# We set aside a tenth of the training images for validation. The test images are used only once, at the end.


# %%
def as_dataset(images, labels):
    return TensorDataset(torch.tensor(images).flatten(1) / 255, torch.tensor(labels).long())


data = kit.data.load("mnist", sample=not FULL).split(0.1)
train_set, validation_set = as_dataset(data.x_train, data.y_train), as_dataset(data.x_val, data.y_val)
print(data)
kit.display.show_images(data.x_train, data.y_train)

# %% [markdown]
# ## Model
#
# The Trainer calls the model with a batch and expects it to return the loss. To log values, pass them to
# `report`. Reported values stay on the device until a log entry needs them, so reporting does not make the
# loop wait. We include dropout on purpose: it draws new random numbers at every step, which makes an exact
# resume harder.


# %%
from torch import nn

from kit.trainer import report


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.predictor = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def forward(self, images, labels):
        scores = self.predictor(images)
        loss = nn.functional.cross_entropy(scores, labels)
        accuracy = (scores.argmax(1) == labels).float().mean()
        report({"loss": loss, "accuracy": accuracy}, self)
        return loss


print(f"{sum(weights.numel() for weights in Classifier().parameters()):,} parameters")

# %% [markdown]
# ## Settings
#
# The batch size is global, which means that the cores divide each batch among themselves. After you change a
# field in a form, run the cells below it again.

# %%
settings = kit.display.settings_form(
    epochs=10 if FULL else 4, batch_size=[256, 128, 512] if FULL else [128, 256, 512], learning_rate=0.003
)

# %% [markdown]
# ## A trainer and its extensions
#
# The updater moves the model to the device and takes one training step at a time. Everything else is an
# extension, with a trigger that says when it runs. The function below builds all of this from scratch, just
# as a new session would.


# %%
import numpy as np

from kit.trainer import iterators, training
from kit.trainer.training import extensions, triggers


def build_trainer(acc, out, seed):
    acc.manual_seed(seed)
    np.random.seed(seed)  # for the iterator's order
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), settings.learning_rate)
    batches = iterators.SerialIterator(train_set, settings.batch_size)
    updater = training.StandardUpdater(batches, optimizer, model, device=acc)
    trainer = training.Trainer(updater, triggers.TimeBudgetTrigger((settings.epochs, "epoch")), out=out)

    validation = iterators.SerialIterator(validation_set, 500, repeat=False, shuffle=False)
    trainer.extend(extensions.Evaluator(validation, model))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.epochs)
    trainer.extend(schedule, trigger=(1, "epoch"))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.ProgressBar())
    return trainer


def run(trainer):
    """Train, and return the weights and the log, which leaves out the elapsed time."""
    trainer.run(show_loop_exception_msg=False)
    log = [{**row, "elapsed_time": 0} for row in trainer.get_extension("LogReport").log]
    return trainer.updater.get_all_models()["main"].state_dict(), log


# %% [markdown]
# `TimeBudgetTrigger` stops training after the given number of epochs. If the platform is about to end the
# session, it stops earlier and saves a snapshot, which is the Trainer's word for a checkpoint.
#
# ## An uninterrupted run
#
# If you pass a `kit.Checkpoints` as `out`, the trainer saves at regular intervals and resumes from its newest
# snapshot. We add the hardware to its `settings`, because results are bit for bit the same only on the
# same devices. `launch` runs the function on all devices. With torch_xla it uses this process, and on
# Kaggle's two GPUs it starts one worker process for each.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle, `kit kaggle run` carries the run from one session to the next. If you edit the data, the model or
# a setting, a new experiment starts in its own folder. If you undo the edit, the earlier one comes back.

# %%
from kit.pytorch import launch

KEYS = ["main/loss", "validation/main/loss", "main/accuracy", "validation/main/accuracy"]
hardware = {"hardware": f"{acc}, processes={choice.processes}"}
checkpoints = kit.Checkpoints.named("trainer", every=(1, "minute"), settings=hardware)


def left_alone(acc):
    trainer = build_trainer(acc, checkpoints, seed=0)
    trainer.extend(extensions.PrintReport(["epoch", *KEYS]))
    trainer.extend(extensions.PlotReport(KEYS, "epoch"))
    return run(trainer)


weights = log = None  # so that an interrupt leaves no earlier result to compare with
weights, log = launch(left_alone, choice.processes, device=acc)

# %% [markdown]
# The training values are averaged over an epoch with dropout on, while the validation values are measured at
# the end of the epoch with dropout off. That is why validation looks better at first.
#
# ## An interrupted run
#
# This run saves with the `snapshot` extension, as you would in Chainer. Any function that takes the trainer
# can be an extension. We use one to end the run without warning, in the middle of an epoch and between two
# snapshots.


# %%
import math
import shutil
from pathlib import Path

OUT = Path("result/trainer")


class SessionEnded(Exception):
    pass


def end_session(trainer):
    raise SessionEnded


def cut_off(acc):
    trainer = build_trainer(acc, OUT / "cut", seed=0)
    trainer.extend(extensions.snapshot(n_retains=2), trigger=(snapshot_every, "iteration"))
    trainer.extend(end_session, trigger=(3 * snapshot_every + snapshot_every // 3 + 1, "iteration"))
    try:
        run(trainer)
    except SessionEnded:
        return trainer.updater.epoch_detail


snapshot_every = math.ceil(settings.epochs * len(train_set) / settings.batch_size / 5.7)
shutil.rmtree(OUT / "cut", ignore_errors=True)  # So that this cell can be run again.
print(f"Cut off after {launch(cut_off, choice.processes, device=acc):.2f} epochs. Left behind:")
print(*sorted(path.name for path in (OUT / "cut").glob("snapshot*")))
snapshot = torch.load(OUT / "cut" / f"snapshot_iter_{3 * snapshot_every}")  # the last of them

# %% [markdown]
# ## Resume by hand
#
# A snapshot holds only CPU tensors and plain values, so plain `torch.load` can open it on any machine. We
# give the new trainer a different seed on purpose, to show that everything it needs comes from the file.


# %%
def by_hand(acc):
    trainer = build_trainer(acc, OUT / "by_hand", seed=1)
    trainer.load_state_dict(snapshot)
    return run(trainer)


resumed = {}
resumed["by hand"] = launch(by_hand, choice.processes, device=acc)

# %% [markdown]
# ## Resume with `autoload`
#
# With `autoload=True`, you can run the same cell in every session. It starts a new run if the folder is
# empty, and otherwise resumes from the newest snapshot that it can read. It first checks that the snapshot
# is of the same experiment, so here the seed has to be the same.


# %%
def autoloaded(acc):
    trainer = build_trainer(acc, OUT / "cut", seed=0)
    trainer.extend(extensions.snapshot(n_retains=2, autoload=True), trigger=(snapshot_every, "iteration"))
    return run(trainer)


resumed["with autoload"] = launch(autoloaded, choice.processes, device=acc)

# %% [markdown]
# ## Are they the same?
#
# We compare the weights and the logs exactly, with no tolerance for rounding errors. Only the elapsed time
# may differ.

# %%
for name, (resumed_weights, resumed_log) in resumed.items():
    same_weights = sum(torch.equal(resumed_weights[key], weights[key]) for key in weights)
    same_rows = sum(row in log for row in resumed_log)
    print(f"Resumed {name}: {same_weights} of {len(weights)} weight tensors are the same,", end=" ")
    print(f"and {same_rows} of {len(log)} log entries.")

# %% [markdown]
# Even the log entry of the interrupted epoch is the same. The snapshot held that epoch's partial sums, as
# well as the order of the examples, the scheduler's state and all random generators.
#
# ## Test
#
# You can also call an Evaluator without a trainer. It weights each batch by its number of examples, so a
# shorter last batch does not distort the result.

# %%
test_set, model = as_dataset(data.x_test, data.y_test), Classifier()
model.load_state_dict(resumed["with autoload"][0])
test_batches = iterators.SerialIterator(test_set, 300, repeat=False, shuffle=False)
accuracy = extensions.Evaluator(test_batches, acc.prepare(model), device=acc)()["main/accuracy"]
baseline = test_set.tensors[1].bincount().max().item() / len(test_set)
print(f"Test accuracy {accuracy:.1%}; always guessing the commonest digit gets {baseline:.1%}.")

# %% [markdown]
# ## Next
#
# - Press the stop button during a run. The Trainer finishes the iteration and saves a snapshot before it
#   stops.
# - Run all cells again. The first trainer finds that its run has finished, and only shows its table and its
#   plot.
#
# The kit's `docs/trainer.md` explains when a resume is exact, and `docs/from-chainer.md` explains how to
# convert a pytorch-trainer or Chainer program. To write the training loop yourself, see the notebook
# `cnn_pytorch_xla`.
