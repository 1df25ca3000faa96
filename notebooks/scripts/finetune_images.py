# ---
# jupyter:
#   kit: {accelerator: tpu}
# ---

# %% [markdown]
# # Is a pretrained network better on my images than one trained from scratch?
#
# In this notebook you fine-tune a pretrained timm model on your images, train a CNN from scratch on the same
# images, and compare the two. Each image may have one class, several labels, or numbers to predict.
#
# **Choose a runtime, then run all cells.** The code is the same for a TPU, one or two GPUs and a CPU. The
# stored outputs come from a quick run on two CPU cores, which takes about a minute. After you change a field
# in a form, run the cells below it again.

# %% [markdown]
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
import os

from kit.pytorch import Accelerator

acc = Accelerator(choice.accelerator, choice.precision)
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print(acc)
print("Full run." if FULL else "No accelerator: a quick run.")
source = kit.display.settings_form(data="cifar10" if FULL else "mnist", image_size=[64, 32, 96, 128, 224])
labels = kit.display.settings_form(target=["auto", "class", "multilabel", "regression"], label_column="")

# %% [markdown]
# ## Data
#
# Set `data` above to `cifar10` or `mnist`, or to the path of your own images. The path can lead to one folder
# per class, to images with a CSV file of labels, or to a zip file of either. For several labels per image or
# for numbers, choose the `target`. If the CSV file has other columns too, list the right ones in
# `label_column`.
#
# Pretrained networks expect three channels, so a greyscale image is repeated in all three. The quick run uses
# at most 640 images of each split, and by default the kit's sample of MNIST, which needs no download.
# Pretraining usually helps more with photographs than with digits.

# %%
is_sample, most = source.data == "mnist" and not FULL, None if FULL else 640
data = kit.data.load(source.data, sample=is_sample, image_size=source.image_size, channels=3, **vars(labels))
data = data.split(0.05, labelled_test=True)
x_train, y_train = data.x_train[:most], data.y_train[:most]
print(data)
kit.display.show_images(x_train, y_train, class_names=data.class_names, target=data.target)

# %% [markdown]
# ## Models
#
# - Set `model` to the name of a timm model, or to a folder that holds its `config.json` and weights. A
#   folder, such as an attached Kaggle model, works without the internet.
# - Turn on `shard_weights` to split a large model across the devices.

# %%
settings = kit.display.settings_form(
    model="resnet18.a1_in1k",
    shard_weights=False,
    epochs=5 if FULL else 2,
    batch_size=128 if FULL else 16,
    learning_rate=0.003,
    augment=["crop and flip", "crop", "no"] if FULL else ["crop", "crop and flip", "no"],
    seed=0,
)

# %% [markdown]
# The pretrained network gets a new last layer. We compare it with a small CNN like the one in the notebook
# `kaggle_digits`.

# %%
import math
from pathlib import Path

import timm
import torch
from torch import nn

if not len(y_train):
    raise ValueError("These images have no labels. Give each class a folder, or use an autoencoder notebook.")
OUTPUTS, SIDE = len(data.class_names), source.image_size


def pretrained():
    name = f"local-dir:{settings.model}" if Path(settings.model).is_dir() else settings.model
    network = timm.create_model(name, pretrained=True, num_classes=OUTPUTS)
    if hasattr(network, "set_input_size"):  # a vision transformer has to be told
        network.set_input_size((SIDE, SIDE))
    return network


def from_scratch():
    network = nn.Sequential()
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        network.extend([nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()])
    return network.extend([nn.Flatten(), nn.Dropout(0.4), nn.Linear(64 * math.ceil(SIDE / 8) ** 2, OUTPUTS)])


# %% [markdown]
# A network learns best from numbers near zero. `Scaled` normalises the images as they were in pretraining.
# If the targets are numbers, it also converts the network's outputs to their units.


# %%
class Scaled(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, config = network, timm.data.resolve_model_data_config(network)
        self.register_buffer("mean", torch.tensor(config["mean"]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(3, 1, 1))
        self.register_buffer("scale", scale.clone())
        self.register_buffer("offset", offset.clone())

    def forward(self, images):
        return self.network((images - self.mean) / self.std) * self.scale + self.offset


scale, offset = torch.ones(OUTPUTS), torch.zeros(OUTPUTS)
if data.target == "regression":
    scale, offset = torch.std_mean(torch.tensor(y_train), 0, correction=0)
    scale = scale.where(scale > 0, 1)

# %% [markdown]
# Each kind of target has its own loss and its own score, for which higher is better: accuracy for classes, F1
# for several labels, and R² for numbers. `check_fit` then estimates whether the model fits in memory, by
# running a step on tensors that have shapes but no values.

# %% tags=["nbval-ignore-output"]
from kit.pytorch import check_fit


class ScaledError(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", scale.clone())

    def forward(self, numbers, truth):
        return ((numbers - truth) / self.scale).square().mean()


def score(outputs, truth, target=data.target):
    if target == "multilabel":
        return 2 * truth[outputs > 0].sum() / (truth.sum() + (outputs > 0).sum())
    if target == "regression":
        return (1 - (outputs - truth).square().mean(0) / truth.var(0, correction=0)).mean()
    return (outputs.argmax(1) == truth).float().mean()


losses = {"class": nn.CrossEntropyLoss, "multilabel": nn.BCEWithLogitsLoss, "regression": ScaledError}
trial, loss, rows = Scaled(pretrained()), losses[data.target](), min(settings.batch_size, len(x_train))
adamw, batch = torch.optim.AdamW(trial.parameters()), (x_train[:rows], y_train[:rows])
print(check_fit(trial, adamw, batch, lambda x, y: loss(trial(x), y), precision=choice.precision))

# %% [markdown]
# ## Training
#
# Both networks are trained on the same images, for the same number of steps and with the same learning rates.
# `fit` uses all cores or GPUs. If the session ends, run all cells again to resume.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle, `kit kaggle run` carries the run from one session to the next. If you edit the data, the model or
# a setting, a new experiment starts in its own folder. If you undo the edit, the earlier one comes back.

# %%
from functools import partial

from kit.pytorch import crop_and_flip

crop = partial(crop_and_flip, padding=SIDE // 8, flip="flip" in settings.augment)
models = {}
for name, make_network in ("pretrained", pretrained), ("from scratch", from_scratch):
    acc.manual_seed(settings.seed)
    models[name] = Scaled(make_network())
    acc.fit(
        models[name],
        (x_train, y_train),
        loss=losses[data.target](),
        optimizer=torch.optim.AdamW(models[name].parameters(), settings.learning_rate),
        scheduler="cosine",
        epochs=settings.epochs,
        batch_size=rows,
        drop_last=True,
        augment=None if settings.augment == "no" else crop,
        validation=(data.x_val[:most], data.y_val[:most]),
        metrics={"score": score},
        checkpoints=kit.Checkpoints.named(f"finetune_images-{make_network.__name__}"),
        processes=choice.processes,
        shard_weights=settings.shard_weights,
        title=name,
    )

# %% [markdown]
# ## Result
#
# The test images were not used in training. The baseline gives the same answer for every image: the
# commonest class, the labels that most images have, or the mean. Pretraining tends to help most when you have
# few images.

# %%
x_test, y_test = data.x_test[:most], torch.tensor(data.y_test[:most])
outputs = {name: acc.predict(model, x_test, rows) for name, model in models.items()}
seen = torch.tensor(y_train)
usual = seen.bincount(minlength=OUTPUTS) if data.target == "class" else seen.mean(0)
outputs["baseline"] = (usual - 0.5 if data.target == "multilabel" else usual).expand(len(y_test), -1)
scores = {name: score(each, y_test).item() for name, each in outputs.items()}
for name, value in scores.items():
    print(f"Test score, {name}: {value:.3f}")
kit.display.browse_mistakes(
    x_test, y_test, outputs["pretrained"], class_names=data.class_names, target=data.target
)

# %% [markdown]
# ## Use the model
#
# We save the network in timm's own format, with the names of its outputs, the image size, the way of
# resizing and the normalisation. The conversion to the targets' units goes into the last layer.

# %%
network = pretrained()
network.load_state_dict(models["pretrained"].network.state_dict())
heads = network.get_classifier()
with torch.no_grad():
    for head in heads if isinstance(heads, tuple) else [heads]:
        head.weight.view(OUTPUTS, -1).mul_(scale[:, None])
        head.bias.mul_(scale).add_(offset)
size = (3, SIDE, SIDE)
network.pretrained_cfg.update(input_size=size, crop_pct=1.0, crop_mode="squash", interpolation="bilinear")
network.pretrained_cfg.update(test_input_size=size, test_crop_pct=1.0)
arguments = {"img_size": SIDE} if hasattr(network, "set_input_size") else {}
timm.models.save_for_hf(
    network,
    "result/finetuned",
    {"label_names": data.class_names},
    model_args=arguments,
    safe_serialization=True,
)

# %% [markdown]
# This cell needs only timm, on any machine. For a file of your own, use `Image.open(path).convert("RGB")`.

# %%
from PIL import Image

reloaded = timm.create_model("local-dir:result/finetuned", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reloaded))
with torch.no_grad():
    answer = reloaded(transform(Image.fromarray(x_test[0]))[None])[0]
names = reloaded.pretrained_cfg["label_names"]
print("Outputs for the first test image:")
print(", ".join(f"{name}: {value:.2f}" for name, value in zip(names, answer.tolist(), strict=True)))

# %% [markdown]
# For classes, the highest output is the answer. For several labels, it is every output above 0. Numbers are
# in their own units.
#
# ## Next
#
# - Raise `image_size`. Most timm models were pretrained on images of size 224, and work best near that size.
# - Choose a larger model, such as `resnet50.a1_in1k`, and follow the advice of `check_fit`.
#
# The notebook `finetune_text` fine-tunes a model on texts.
