# ---
# jupyter:
#   kit: {accelerator: tpu}
# ---

# %% [markdown]
# # Is a pretrained network better on my images than one trained from scratch?
#
# In this notebook you fine-tune a pretrained timm model on your images, train a CNN from scratch on the same
# images, and compare the two. If the session ends early, run all cells again to resume.
#
# **Choose a runtime, then run all cells.** The code is the same for a TPU, one or two GPUs and a CPU. The
# stored outputs come from a quick run on two busy Intel Xeon cores, which takes about a minute.
#
# ## Set-up
#
# `kit.setup("pretrained")` installs whichever of transformers, timm and peft are missing. It does not replace
# the platform's torch.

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
from kit.pytorch import Accelerator, check_fit, crop_and_flip, launch

SEED = 0
acc = Accelerator(choice.accelerator, choice.precision, SEED)
print(acc)

# %% [markdown]
# ## Settings
#
# - Set `data` to `cifar10` or `mnist`, or to the path of your own images. The path can lead to one folder per
#   class, to images with a CSV file of labels, or to a zip file of either.
# - Set `model` to the name of a timm model, or to a folder that holds its `config.json` and weights. A
#   folder, such as an attached Kaggle model, works without the internet.
# - Turn on `shard_weights` to split a large model across the devices.
#
# After you change a field in a form, run the cells below it again.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle you attach the previous version's output. If you edit the data, the model or a setting, a new
# experiment starts in its own folder. If you undo the edit, the earlier one comes back.

# %%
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
# Pretrained networks expect three channels, so a greyscale image is repeated in all three. The quick run uses
# the kit's sample of MNIST, which needs no download. Pretraining usually helps more with photographs than
# with digits.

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
# The pretrained network gets a new last layer, and we normalise its inputs in the same way as during its
# pretraining. We compare it with a small CNN like the one in the notebook `kaggle_digits`.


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
# `check_fit` estimates whether the model fits in memory, by running a step on tensors that have shapes but no
# values. Each row shows how much memory one device needs, and what to change if that is too much.

# %% tags=["nbval-ignore-output"]
trial, rows = Pretrained(), min(settings.batch_size, len(x_train))
adamw, batch = torch.optim.AdamW(trial.parameters()), (x_train[:rows], y_train[:rows])
print(check_fit(trial, adamw, batch, lambda x, y: F.cross_entropy(trial(x), y), precision=choice.precision))

# %% [markdown]
# ## Training
#
# Both networks are trained on the same images, for the same number of steps and with the same learning rates.
# On XLA, `acc.compile` traces the step a few times and then reuses the compiled program. The loss is added up
# on the device and read once per epoch, because reading a value makes Python wait for the device.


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
# `acc.resume` loads the newest checkpoint, if there is one. `run.epochs` and `run.batches` then continue from
# that point and save new checkpoints.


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
    epochs, log = run.epochs(settings.epochs), run.values.setdefault("log", [])
    with Dashboard(steps, title, initial_step=run.iteration) as board:
        for row in log:
            board.log(**row)
        for epoch in epochs:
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
# `launch` runs the training function on all devices. With torch_xla it uses this process, and on Kaggle's two
# GPUs it starts one worker process for each.


# %%
def trained(make_model, title):
    checkpoints = kit.Checkpoints.named(f"finetune_images-{make_model.__name__}")
    return launch(lambda acc: train(acc, make_model, title, checkpoints), choice.processes, device=acc)


weights, scores = trained(Pretrained, "Pretrained")

# %%
_, scratch_scores = trained(from_scratch, "From scratch")

# %% [markdown]
# ## Result
#
# The test images were not used in training. Pretraining tends to help most when you have few images.

# %%
accuracy, scratch_accuracy = accuracy_of(scores, y_test), accuracy_of(scratch_scores, y_test)
print(f"Test accuracy, pretrained: {accuracy:.1%}. From scratch: {scratch_accuracy:.1%}.")
print(f"Always guessing the commonest class: {np.bincount(y_test).max() / len(y_test):.1%}")
browse_mistakes(x_test, y_test, scores, class_names=data.class_names)

# %% [markdown]
# ## Save
#
# The file holds only the timm network's weights, as CPU tensors. To load it on any machine, call
# `timm.create_model` with the model's name, `num_classes` and `checkpoint_path="result/finetuned.pth"`.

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
# - Raise `image_size`. Most timm models were pretrained on images of size 224, and work best near that size.
# - Choose a larger model, such as `resnet50.a1_in1k`, and follow the advice of `check_fit`.
#
# The notebook `finetune_text` fine-tunes a model on texts.
