# ---
# jupyter:
#   kit: {device: xla, cores: 8, accelerator: tpu}
# ---

# %% [markdown]
# # Can a run that is cut off end exactly like one that is not?
#
# Colab and Kaggle end a session after 9 to 12 hours, wherever training happens to be. Here you train a
# classifier with the Chainer-style Trainer, cut a second run off in the middle of an epoch, resume it in two
# ways, and check that the weights and the log come out the same, bit for bit.
#
# Choose any runtime and run all cells. A TPU or GPU trains on all of MNIST (LeCun, Cortes and Burges);
# without one the same code makes a quick run on a sample. **The stored outputs are from such a quick run, on
# eight XLA cores of a CPU.**
#
# ## Set-up

# %%
import kit

kit.setup("torch")
choice = kit.display.settings_form(accelerator="auto", processes=["auto", 1, 2])

# %%
import math
import os
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from kit.display import settings_form, show_images
from kit.notebook import run_folder
from kit.pytorch import Accelerator, launch
from kit.trainer import iterators, report, training
from kit.trainer.training import extensions, triggers

acc = Accelerator(choice.accelerator, seed=0)
print(acc)

# %% [markdown]
# ## Settings
#
# The batch size is global: several cores share each batch. After a change in a form, run the cells below it.
#
# Training is saved under `CHECKPOINTS`, in a folder for each choice of settings. Other settings start afresh;
# the same ones go on from there and say so. On Colab choose a folder on your mounted Drive. On Kaggle, attach
# the last version's output.

# %%
CHECKPOINTS = "runs/trainer"  # @param {type:"string"}
OUT = Path("result/trainer")  # for the runs that are cut off on purpose
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print("Full run on MNIST." if FULL else "No accelerator: a quick run on the MNIST sample.")
settings = settings_form(
    epochs=10 if FULL else 4, batch_size=[256, 128, 512] if FULL else [128, 256, 512], learning_rate=0.003
)

# %% [markdown]
# ## Data
#
# A tenth of the training split is kept for validation. The test split is used once, at the end.


# %%
def as_dataset(images, labels):
    return TensorDataset(torch.tensor(images).flatten(1) / 255, torch.tensor(labels).long())


data = kit.data.load("mnist", sample=not FULL)
held_out = len(data.x_train) // 10
train_set = as_dataset(data.x_train[:-held_out], data.y_train[:-held_out])
validation_set = as_dataset(data.x_train[-held_out:], data.y_train[-held_out:])
test_set = as_dataset(data.x_test, data.y_test)
print(data)
print(f"{len(train_set):,} to train on, {len(validation_set):,} to validate on; pixels from 0 to 1")
show_images(data.x_train, data.y_train)

# %% [markdown]
# ## A model that reports
#
# The Trainer calls the model with a batch and expects the loss back. Anything else worth knowing goes to
# `report`. Reported values stay on the device until a log entry needs them, so reporting does not make the
# loop wait. The dropout is there to make resuming hard: it draws new random numbers at every step.


# %%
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
# ## A trainer and its extensions
#
# The updater does one step, and moves the model to the device. Everything else is an extension with a
# trigger that says when it runs. The function builds all of it afresh, as a new session would.


# %%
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
# `TimeBudgetTrigger` stops after the given epochs, or, with a snapshot, shortly before the platform would
# end the session.
#
# ## A run that is left alone
#
# With `kit.Checkpoints` as its `out`, a trainer saves by the clock and goes on from its newest snapshot. The
# folder names the devices, because the comparison below holds only on the same ones. `launch` calls the
# function on every device: in this process on a TPU, and in a process each on Kaggle's two GPUs.

# %%
KEYS = ["main/loss", "validation/main/loss", "main/accuracy", "validation/main/accuracy"]


def left_alone(acc):
    devices = f"{acc.device.type}-{acc.device_count}"
    folder = run_folder(CHECKPOINTS, **vars(settings), rows=len(train_set), on=devices)
    trainer = build_trainer(acc, kit.Checkpoints(folder, every=(1, "minute")), seed=0)
    trainer.extend(extensions.PrintReport(["epoch", *KEYS]))
    trainer.extend(extensions.PlotReport(KEYS, "epoch"))
    return run(trainer)


weights, log = launch(left_alone, choice.processes, device=acc)

# %% [markdown]
# The training figures are means over an epoch, with dropout on; the validation figures are taken at its
# end, with dropout off. That is why validation looks better at first.
#
# ## A run that is cut off
#
# This run saves with the `snapshot` extension, as in Chainer. Any function of the trainer is an extension
# too: this one ends the run without warning, in the middle of an epoch and between two snapshots.


# %%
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
print(*sorted(path.name for path in (OUT / "cut").iterdir()))
snapshot = torch.load(OUT / "cut" / f"snapshot_iter_{3 * snapshot_every}")  # the last of them

# %% [markdown]
# ## Resume by hand
#
# A snapshot holds only CPU tensors and plain values, so plain `torch.load` opens it on any machine. The new
# trainer gets another seed on purpose: whatever matters has to come from the file.


# %%
def by_hand(acc):
    trainer = build_trainer(acc, OUT / "by_hand", seed=1)
    trainer.load_state_dict(snapshot)
    return run(trainer)


resumed = {"by hand": launch(by_hand, choice.processes, device=acc)}

# %% [markdown]
# ## Resume with `autoload`
#
# With `autoload=True` one cell serves every session: it starts anew if the folder is empty, and otherwise
# goes on from the newest snapshot that can be read.


# %%
def autoloaded(acc):
    trainer = build_trainer(acc, OUT / "cut", seed=2)
    trainer.extend(extensions.snapshot(n_retains=2, autoload=True), trigger=(snapshot_every, "iteration"))
    return run(trainer)


resumed["with autoload"] = launch(autoloaded, choice.processes, device=acc)

# %% [markdown]
# ## Are they the same?
#
# The comparison allows no rounding error. Only the elapsed time may differ.

# %%
for name, (resumed_weights, resumed_log) in resumed.items():
    same_weights = sum(torch.equal(resumed_weights[key], weights[key]) for key in weights)
    same_rows = sum(row in log for row in resumed_log)
    print(f"Resumed {name}: {same_weights} of {len(weights)} weight tensors are the same,", end=" ")
    print(f"and {same_rows} of {len(log)} log entries.")

# %% [markdown]
# The log entry of the interrupted epoch is the same too, because the snapshot held its half-filled means,
# along with the order of the examples, the scheduler and every random generator.
#
# ## Test
#
# An Evaluator also works on its own. It weights each batch by its examples, so a short last one does no harm.

# %%
model = Classifier()
model.load_state_dict(resumed["with autoload"][0])
test_batches = iterators.SerialIterator(test_set, 300, repeat=False, shuffle=False)
accuracy = extensions.Evaluator(test_batches, acc.prepare(model), device=acc)()["main/accuracy"]
baseline = test_set.tensors[1].bincount().max().item() / len(test_set)
print(f"Test accuracy {accuracy:.1%}; always guessing the commonest digit gets {baseline:.1%}.")

# %% [markdown]
# ## Next
#
# - Press the stop button during a run. The Trainer ends the iteration and saves a snapshot before it stops.
# - Run all again. The first trainer finds its finished run, and only shows its table and its plot.
#
# The kit's `docs/trainer.md` says exactly what a resume promises, and `docs/from-chainer.md` how to bring a
# pytorch-trainer or Chainer program over. For a loop that you write yourself, see `cnn_pytorch_xla`.
