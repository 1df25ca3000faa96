# ---
# jupyter:
#   kit: {accelerator: tpu}
# ---

# %% [markdown]
# # Does a pretrained network beat one that starts from nothing, on my images?
#
# You will fine-tune a pretrained timm model on your images, train a CNN from scratch on the same ones, and
# compare the two. If the session is cut off, run all cells again.
#
# **Choose a runtime, then run all cells.** A TPU, one or two GPUs and a CPU all run the same code. The stored
# outputs are a quick run on two busy Intel Xeon cores, which takes about a minute.
#
# ## Set-up
#
# The second `setup` installs timm if it is missing, and leaves all other packages alone.

# %%
import kit

kit.setup("torch")
kit.setup("pretrained")
choice = kit.display.settings_form(accelerator="auto", precision="auto", processes=["auto", 1, 2])

# %%
import math
import os
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import nn

from kit.display import Dashboard, browse_mistakes, settings_form, show_images
from kit.notebook import run_folder
from kit.pytorch import Accelerator, check_fit, crop_and_flip, launch

SEED = 0
acc = Accelerator(choice.accelerator, choice.precision, SEED)
print(acc)

# %% [markdown]
# ## Settings
#
# `data` is `cifar10`, `mnist`, or the path of your images: a folder for each class, images with a CSV file of
# labels, or a zip file of either. `model` is a timm name, or a folder with its `config.json` and weights,
# such as a Kaggle Models mount, which needs no internet. `shard_weights` spreads a large model over the
# devices. After a change in a form, run the cells below it.
#
# Training is saved under `CHECKPOINTS`, in a folder for each choice of settings. On Colab choose a folder on
# your mounted Drive. On Kaggle, attach the last version's output.

# %%
CHECKPOINTS = "runs/finetune_images"  # @param {type:"string"}
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
MAX_ROWS = None if FULL else 640
print("Full run." if FULL else f"No accelerator: a quick run, on {MAX_ROWS} images of each split at most.")
source = settings_form(data="cifar10" if FULL else "mnist", image_size=[64, 32, 96, 128, 224])
settings = settings_form(
    model="resnet18.a1_in1k",
    shard_weights=False,
    epochs=5 if FULL else 2,
    batch_size=128 if FULL else 16,
    learning_rate=0.003,
    augment=["crop and flip", "crop", "no"] if FULL else ["crop", "crop and flip", "no"],
)

# %% [markdown]
# ## Data
#
# Pretrained networks take three channels, so grey images get three equal ones. The quick run uses the kit's
# sample of digits, which needs no download. Pretraining helps photographs more than it helps those.

# %%
is_sample = source.data == "mnist" and not FULL
data = kit.data.load(source.data, sample=is_sample, image_size=source.image_size, channels=3).split(0.05)
x_train, y_train = data.x_train[:MAX_ROWS], data.y_train[:MAX_ROWS]
x_val, y_val = data.x_val[:MAX_ROWS], data.y_val[:MAX_ROWS]
x_test, y_test = data.x_test[:MAX_ROWS], data.y_test[:MAX_ROWS]
CLASSES, SIDE = len(data.class_names), x_train.shape[1]
print(f"{data}, in {CLASSES} classes")
if not CLASSES:
    raise ValueError("These images have no labels. Give each class a folder, or use an autoencoder notebook.")
show_images(x_train, y_train, class_names=data.class_names)

# %% [markdown]
# ## Models
#
# The pretrained network gets a new last layer, and inputs that are scaled as in its pretraining. Its rival is
# a small CNN of the kind that the notebook `kaggle_digits` trains.


# %%
class Pretrained(nn.Module):
    def __init__(self):
        super().__init__()
        name = f"local-dir:{settings.model}" if Path(settings.model).is_dir() else settings.model
        self.network = timm.create_model(name, pretrained=True, num_classes=CLASSES)
        if hasattr(self.network, "set_input_size"):  # a vision transformer has to be told
            self.network.set_input_size((SIDE, SIDE))
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.network.pretrained_cfg[key]).view(3, 1, 1))

    def forward(self, images):
        return self.network((images - self.mean) / self.std)


def from_scratch():
    sizes = [(3, 16), (16, 32), (32, 64)]
    blocks = [(nn.Conv2d(*pair, 3, 2, 1, bias=False), nn.BatchNorm2d(pair[1]), nn.ReLU()) for pair in sizes]
    head = nn.Flatten(), nn.Dropout(0.4), nn.Linear(64 * math.ceil(SIDE / 8) ** 2, CLASSES)
    return nn.Sequential(*(layer for block in blocks for layer in block), *head)


# %% [markdown]
# Will it fit? `check_fit` takes a step on tensors that hold no values. Each row says what one device needs,
# and what to turn on if that is too much.

# %% tags=["nbval-ignore-output"]
trial, rows = Pretrained(), min(settings.batch_size, len(x_train))
adamw, batch = torch.optim.AdamW(trial.parameters()), (x_train[:rows], y_train[:rows])
print(check_fit(trial, adamw, batch, lambda x, y: F.cross_entropy(trial(x), y), precision=choice.precision))

# %% [markdown]
# ## Training
#
# Both networks get the same images, steps and learning rates. On XLA, `acc.compile` records the step once
# and then replays it, and the loss is added up on the device so that the host need not wait for it.


# %%
def make_step(acc, model, optimizer):
    padding, flip = 0 if settings.augment == "no" else SIDE // 8, "flip" in settings.augment

    @acc.compile
    def train_step(x, y):
        with acc.autocast():
            loss = F.cross_entropy(model(crop_and_flip(x, padding=padding, flip=flip)), y)
        acc.backward(loss)
        acc.step(optimizer)
        optimizer.zero_grad()
        return loss.detach()

    return train_step


def accuracy_of(scores, labels):
    return float((scores.argmax(1).numpy() == labels).mean())


# %% [markdown]
# `acc.resume` loads the newest checkpoint, if there is one, and the run's loops write the next ones.


# %%
def train(acc, make_model, title, checkpoints):
    acc.manual_seed(SEED)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate)
    model, optimizer = acc.prepare(model, optimizer, shard_weights=settings.shard_weights)
    steps, train_step = settings.epochs * (len(x_train) // rows), make_step(acc, model, optimizer)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    run = acc.resume(checkpoints, model=model, optimizer=optimizer, schedule=schedule)
    batches = run.batches((x_train, y_train), rows, shuffle=True, drop_last=True)
    log = run.values.setdefault("log", [])
    with Dashboard(steps, title, initial_step=run.iteration) as board:
        for row in log:
            board.log(**row)
        for epoch in run.epochs(settings.epochs):
            total = run.values["total"] = torch.zeros((), device=acc.device)
            for x, y in batches:
                total += acc.mean(train_step(x, y))
                schedule.step()
                board.advance(acc.batch_rows)
            if not run.out_of_time:
                right = accuracy_of(acc.predict(model, x_val, rows), y_val)
                log.append({"epoch": epoch + 1, "loss": total.item() / len(batches), "val_accuracy": right})
                board.log(**log[-1])
        board.close(finished=not run.out_of_time)
    return model.state_dict(), acc.predict(model, x_test, rows)


# %% [markdown]
# `launch` calls it on every device: in this process on a TPU, and in a process each on Kaggle's two GPUs.


# %%
def trained(make_model, title):
    recipe = {name: value for name, value in vars(settings).items() if name != "shard_weights"}
    folder = run_folder(CHECKPOINTS, **recipe, side=SIDE, data=(x_train, y_train)) / make_model.__name__
    checkpoints = kit.Checkpoints(folder, every=(10, "minute"))
    return launch(lambda acc: train(acc, make_model, title, checkpoints), choice.processes, device=acc)


weights, scores = trained(Pretrained, "Pretrained")

# %%
_, scratch_scores = trained(from_scratch, "From scratch")

# %% [markdown]
# ## Result
#
# The test images have had no part in training. The fewer images you have, the more pretraining tends to help.

# %%
accuracy, scratch_accuracy = accuracy_of(scores, y_test), accuracy_of(scratch_scores, y_test)
print(f"Test accuracy, pretrained: {accuracy:.1%}. From scratch: {scratch_accuracy:.1%}.")
print(f"Always guessing the commonest class: {np.bincount(y_test).max() / len(y_test):.1%}")
browse_mistakes(x_test, y_test, scores, class_names=data.class_names)

# %% [markdown]
# ## Save
#
# The file holds the timm network alone, on the CPU. `timm.create_model(name, num_classes=...,
# checkpoint_path="result/finetuned.pth")` opens it anywhere.

# %%
reloaded = Pretrained().eval()
reloaded.load_state_dict(weights)
acc.save(reloaded.network.state_dict(), "result/finetuned.pth")
reloaded.network.load_state_dict(torch.load("result/finetuned.pth"))
difference = (acc.predict(reloaded, x_test[:rows], rows) - scores[:rows]).abs().max()
print(f"The scores of the reloaded model differ by at most {difference:.1e}.")

# %% [markdown]
# ## Next
#
# - Raise `image_size`. Most timm models were pretrained at 224, and do best near it.
# - Name a larger model, such as `resnet50.a1_in1k`, and follow the fit check's advice.
#
# The notebook `finetune_text` does the same for texts.
