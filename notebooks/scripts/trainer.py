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
choice = kit.display.settings_form(accelerator="auto")

# %%
import os
import shutil
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from kit.display import show_images
from kit.pytorch import Accelerator
from kit.trainer import iterators, report, training
from kit.trainer.training import extensions, triggers

acc = Accelerator(choice.accelerator, seed=0)
print(acc)

# %% [markdown]
# ## Settings
#
# The batch size is global: several cores share each batch.
#
# Training is saved in the folder `CHECKPOINTS`. Run all again, and it goes on from there; name another folder
# to start afresh. On Colab choose one on your mounted Drive. On Kaggle, attach the last version's output.

# %%
CHECKPOINTS = "runs/trainer"  # @param {type:"string"}
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print("Full run on MNIST." if FULL else "No accelerator: a quick run on the MNIST sample.")
EPOCHS, BATCH_SIZE, LEARNING_RATE = (10, 256, 0.003) if FULL else (4, 128, 0.003)
SNAPSHOT_EVERY = 200 if FULL else 25  # iterations
OUT = Path("result/trainer")  # for the runs that are cut off on purpose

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
def build_trainer(out, seed):
    acc = Accelerator(choice.accelerator, seed=seed)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    batches = iterators.SerialIterator(train_set, BATCH_SIZE)
    updater = training.StandardUpdater(batches, optimizer, model, device=acc)
    trainer = training.Trainer(updater, triggers.TimeBudgetTrigger((EPOCHS, "epoch")), out=out)

    validation = iterators.SerialIterator(validation_set, 500, repeat=False, shuffle=False)
    trainer.extend(extensions.Evaluator(validation, model))
    trainer.extend(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS), trigger=(1, "epoch"))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.ProgressBar())
    return trainer


# %% [markdown]
# `TimeBudgetTrigger` stops after the given epochs, or, with a snapshot, shortly before the platform would
# end the session.
#
# ## A run that is left alone
#
# With `kit.Checkpoints` as its `out`, a trainer saves by the clock and goes on from its newest snapshot. The
# folder names the device, because the comparison below holds only on the same one.

# %%
KEYS = ["main/loss", "validation/main/loss", "main/accuracy", "validation/main/accuracy"]

folder = Path(CHECKPOINTS, "full" if FULL else "quick", f"{acc.device.type}-{acc.device_count}")
uncut = build_trainer(kit.Checkpoints(folder, every=(1, "minute")), seed=0)
uncut.extend(extensions.PrintReport(["epoch", *KEYS]))
uncut.extend(extensions.PlotReport(KEYS, "epoch"))
uncut.run()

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


shutil.rmtree(OUT / "cut", ignore_errors=True)  # So that this cell can be run again.
cut = build_trainer(OUT / "cut", seed=0)
cut.extend(extensions.snapshot(n_retains=2), trigger=(SNAPSHOT_EVERY, "iteration"))
cut.extend(end_session, trigger=(3 * SNAPSHOT_EVERY + 9, "iteration"))
try:
    cut.run(show_loop_exception_msg=False)
except SessionEnded:
    print(f"Cut off after {cut.updater.epoch_detail:.2f} epochs. Left behind:")
    print(*sorted(path.name for path in (OUT / "cut").iterdir()))

# %% [markdown]
# ## Resume by hand
#
# A snapshot holds only CPU tensors and plain values, so plain `torch.load` opens it on any machine. The new
# trainer gets another seed on purpose: whatever matters has to come from the file.

# %%
path = OUT / "cut" / f"snapshot_iter_{3 * SNAPSHOT_EVERY}"
by_hand = build_trainer(OUT / "by_hand", seed=1)
by_hand.load_state_dict(torch.load(path))
by_hand.run()

# %% [markdown]
# ## Resume with `autoload`
#
# With `autoload=True` one cell serves every session: it starts anew if the folder is empty, and otherwise
# goes on from the newest snapshot that can be read.

# %%
autoloaded = build_trainer(OUT / "cut", seed=2)
autoloaded.extend(extensions.snapshot(n_retains=2, autoload=True), trigger=(SNAPSHOT_EVERY, "iteration"))
autoloaded.run()

# %% [markdown]
# ## Are they the same?
#
# The comparison allows no rounding error. Only the elapsed time may differ.


# %%
def model_of(trainer):
    return trainer.updater.get_all_models()["main"]


def outcome(trainer):
    weights = [tensor.cpu() for tensor in model_of(trainer).state_dict().values()]
    return weights, [{**row, "elapsed_time": 0} for row in trainer.get_extension("LogReport").log]


weights, log = outcome(uncut)
for name, trainer in {"by hand": by_hand, "with autoload": autoloaded}.items():
    resumed_weights, resumed_log = outcome(trainer)
    assert all(map(torch.equal, resumed_weights, weights))
    assert resumed_log == log
    print(f"Resumed {name}: the same weights, and the same {len(log)} log entries.")

# %% [markdown]
# The log entry of the interrupted epoch is the same too, because the snapshot held its half-filled means,
# along with the order of the examples, the scheduler and every random generator.
#
# ## Test
#
# An Evaluator also works on its own. It weights each batch by its examples, so a short last one does no harm.

# %%
test_batches = iterators.SerialIterator(test_set, 300, repeat=False, shuffle=False)
accuracy = extensions.Evaluator(test_batches, model_of(autoloaded), device=acc)()["main/accuracy"]
baseline = test_set.tensors[1].bincount().max().item() / len(test_set)
print(f"Test accuracy {accuracy:.1%}; always guessing the commonest digit gets {baseline:.1%}.")
assert accuracy > 0.85

# %% [markdown]
# ## Next
#
# - Press the stop button during a run. The Trainer ends the iteration and saves a snapshot before it stops.
# - Change `LEARNING_RATE` and run all again. The first trainer names what differs from its checkpoint.
#
# The manual says exactly [what a resume promises](../docs/trainer.md), and how to
# [bring a pytorch-trainer or Chainer program over](../docs/from-chainer.md). For a loop that you write
# yourself, see [cnn_pytorch_xla](cnn_pytorch_xla.ipynb).
