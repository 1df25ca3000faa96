# ---
# jupyter:
#   kit: {device: xla, cores: 8, accelerator: tpu}
# ---

# %% [markdown]
# # How quickly can a CNN reach 99% on MNIST? (PyTorch)
#
# In this notebook you train the classic MNIST network on your accelerator, look at its mistakes and save it.
# You then try a recipe that trains much faster. To use your own images, enter their path in the form.
#
# **Choose a runtime, then run all cells.** On Colab use Runtime → Change runtime type, and on Kaggle use
# Settings → Accelerator. The code is the same for a TPU, a GPU and a CPU. Without an accelerator, it runs
# with smaller settings. After you change a field in a form, run the cells below it again.
#
# The stored outputs come from such a quick run, which takes about a minute. It used XLA, the compiler for
# TPUs, on two CPU cores that imitated eight TPU cores. Its speeds say nothing about a real TPU.

# %% [markdown]
# ## Set-up
#
# The `Accelerator` chooses the device. `channels_last` selects a memory layout that speeds up convolutions
# on a CPU or GPU.

# %%
import kit

kit.setup("torch")
choice = kit.display.settings_form(accelerator="auto", precision="auto", processes=["auto", 1, 2])

# %%
import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from kit.pytorch import Accelerator

acc = Accelerator(choice.accelerator, choice.precision, channels_last=True)
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print(acc)
print("Full run." if FULL else "No accelerator: a quick run.")
source = kit.display.settings_form(data="mnist", image_size=["auto", 32, 64, 96, 128])

# %% [markdown]
# ## Data
#
# Set `data` above to `mnist`, `fashion-mnist` or `cifar10`, or to the path of your own images. The path can
# lead to one folder per class, to images with a CSV file of labels, or to a zip file of either. We set aside
# 5% of the training images for validation. The test images are used only after training.

# %%
is_sample = source.data == "mnist" and not FULL
data = kit.data.load(source.data, sample=is_sample, image_size=source.image_size)
data = data.split(0.05, labelled_test=True)
SHAPE, CLASSES = data.x_train.shape[1:], len(data.class_names)
print(f"{data}, in {CLASSES} classes")
kit.display.show_images(data.x_train, data.y_train, class_names=data.class_names)

# %% [markdown]
# ## Model
#
# The network has two convolutions, a pooling layer and two dense layers.


# %%
def make_classic(shape, classes):
    height, width, channels = shape
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * (height // 2 - 2) * (width // 2 - 2), 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, classes),
    )


if not CLASSES or min(SHAPE[:2]) < 16:
    raise ValueError("This notebook needs images with classes, and of 16 pixels a side or more.")
print(f"{sum(weights.numel() for weights in make_classic(SHAPE, CLASSES).parameters()):,} parameters")

# %% [markdown]
# ## The training loop
#
# This loop is all that training needs on any device. We run it on a few batches to see it work.

# %%
trial = make_classic(SHAPE, CLASSES)
trial, optimizer = acc.prepare(trial, torch.optim.Adam(trial.parameters()))

for x, y in acc.batches((data.x_train[:640], data.y_train[:640]), 64, shuffle=True):
    optimizer.zero_grad()
    with acc.autocast():
        loss = F.cross_entropy(trial(x), y)
    acc.backward(loss)
    acc.step(optimizer)

print(f"Loss: {loss.item():.2f}. Guessing would give {np.log(CLASSES):.2f}.")

# %% [markdown]
# It is an ordinary PyTorch loop, except for the lines with `acc`. This is what they do on a TPU:
#
# - `acc.prepare` moves the model and keeps the optimizer connected to it. After a plain `.to("xla")`, an
#   optimizer that was created earlier would train nothing, without any error.
# - `acc.batches` gives each core its share of every batch. It sends the images as bytes, and converts them
#   on the device to floats between 0 and 1.
# - `acc.autocast` computes in bfloat16, for which a TPU is built.
# - `acc.backward` and `acc.step` end the step. XLA does not run operations one by one: it records those of a
#   whole step, compiles them into one program, and runs that. Each new batch shape is compiled again.
#
# The loss is read only after the loop, because reading a value makes Python wait for the device.
#
# ## Batch size
#
# `acc.fit` runs the same loop for you. We first use it to compare two batch sizes, because a TPU needs
# large batches to keep its matrix units busy. A report from 2018 found this network three times slower on a
# TPU than on a GPU at batch size 128, but twice as fast at 1024. Only the second pass is timed, because the
# first one compiles.

# %%
rows = min(51200 if acc.accelerated else 1024, len(data.x_train))
images = data.x_train[:rows], data.y_train[:rows]
for batch_size in (128, 1024):
    for _ in range(2):
        seconds = acc.fit(trial, images, loss=F.cross_entropy, batch_size=batch_size, verbose=False).seconds
    print(f"Batch {min(batch_size, rows)}: {rows / seconds:,.0f} examples/s")

# %% [markdown]
# ## Training
#
# The batch size is global: with eight cores, each core gets an eighth of the batch, so the result does not
# depend on the number of cores.

# %%
settings = kit.display.settings_form(
    epochs=12 if FULL else 2,
    batch_size=1024 if FULL else 64,
    learning_rate=0.003,
    augment=["no", "crop", "crop and flip"],
    fast_epochs=[1, 3, 10, 30] if FULL else [3, 1, 10, 30],
    seed=0,
)

# %% [markdown]
# `acc.fit` trains on all cores or GPUs, lowers the learning rate to 0 along a cosine curve, and validates
# after each epoch. If the session ends, run all cells again to resume.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle, `kit kaggle run` carries the run from one session to the next. If you edit the data, the model or
# a setting, a new experiment starts in its own folder. If you undo the edit, the earlier one comes back.

# %%
from functools import partial

from kit.pytorch import crop_and_flip


def accuracy(scores, labels):
    return (scores.argmax(1) == labels).float().mean().item()


acc.manual_seed(settings.seed)
model = make_classic(SHAPE, CLASSES)
crop = partial(crop_and_flip, padding=min(SHAPE[:2]) // 8, flip="flip" in settings.augment)
history = acc.fit(
    model,
    (data.x_train, data.y_train),
    loss=F.cross_entropy,
    optimizer=torch.optim.Adam(model.parameters(), settings.learning_rate),
    scheduler="cosine",
    epochs=settings.epochs,
    batch_size=settings.batch_size,
    augment=None if settings.augment == "no" else crop,
    validation=(data.x_val, data.y_val),
    metrics={"accuracy": accuracy},
    checkpoints=kit.Checkpoints.named("cnn_pytorch_xla", every=(1, "minute")),
    processes=choice.processes,
)

# %% [markdown]
# The training loss can be higher than the validation loss, because dropout is active only during training.
#
# ## Result
#
# `acc.predict` returns one row of scores for each image, in order, even if the images do not divide
# evenly among the cores.

# %%
scores = acc.predict(model, data.x_test, settings.batch_size).numpy()
test_accuracy = (scores.argmax(1) == data.y_test).mean()
baseline = np.bincount(data.y_test).max() / len(data.y_test)
print(f"Test accuracy: {test_accuracy:.2%}. Always guessing the commonest class: {baseline:.2%}")
kit.display.browse_mistakes(data.x_test, data.y_test, scores, class_names=data.class_names)

# %% [markdown]
# Look for images that you would misread yourself, and for pairs of classes that the network often confuses.
#
# ## Use the model
#
# `acc.save` writes CPU tensors, so plain `torch.load` opens the file on any machine. The lines after it need
# only torch and `make_classic`.

# %%
acc.save({"weights": model.state_dict(), "shape": SHAPE, "classes": data.class_names}, "result/cnn.pth")

saved = torch.load("result/cnn.pth")
reloaded = make_classic(saved["shape"], len(saved["classes"])).eval()
reloaded.load_state_dict(saved["weights"])
image = torch.tensor(data.x_test[0]).permute(2, 0, 1) / 255
chances = reloaded(image[None])[0].softmax(0).detach().numpy()
print(f"First test image: {saved['classes'][chances.argmax()]}, with a probability of {chances.max():.2f}.")

# %% [markdown]
# ## A faster recipe
#
# The classic network spends most of its time on one convolution at full image size, and it needs twelve
# epochs. The faster network uses strides to shrink the image right away, and does not train its first layer
# at all. That layer's filters are the principal components of small image patches, scaled so that all respond
# equally strongly. Each filter is also included with its sign flipped, because ReLU discards negative values.


# %%
def patch_filters(images):
    channels = images.shape[-1]
    patches = np.lib.stride_tricks.sliding_window_view(images[:256] / 255, (4, 4), axis=(1, 2))
    rows = patches[:, ::4, ::4].reshape(-1, channels * 16)
    strengths, patterns = np.linalg.eigh(rows.T @ rows / len(rows))  # the strongest come last
    filters = (patterns / np.sqrt(strengths + 1e-3)).T[-6 * channels :].reshape(-1, channels, 4, 4)
    return np.concatenate([filters, -filters]).astype("float32")


def make_fast(images, classes):
    filters = torch.from_numpy(patch_filters(images))
    first = nn.Conv2d(images.shape[-1], len(filters), 4, stride=2, bias=False)
    first.weight = nn.Parameter(filters, requires_grad=False)
    height, width = (side // 4 - 3 for side in images.shape[1:3])
    return nn.Sequential(
        first,
        nn.ReLU(),
        block(nn.Conv2d(len(filters), 32, 3, stride=2, bias=False), nn.BatchNorm2d),
        block(nn.Conv2d(32, 32, 3, bias=False), nn.BatchNorm2d),
        nn.Flatten(),
        block(nn.Linear(32 * height * width, 256, bias=False), nn.BatchNorm1d),
        nn.Linear(256, classes),
    )


def block(layer, norm):
    return nn.Sequential(layer, norm(len(layer.weight), affine=False), nn.ReLU(inplace=True))


# %% [markdown]
# With BatchNorm, label smoothing and a learning rate that rises and then falls, one epoch of MNIST is enough.
# The quick run's sample is a twelfth of MNIST, so it gets three epochs. These settings were chosen on a
# validation split. The run is short, so it saves no checkpoints. It leaves out the shorter last batch, for
# which XLA would compile another program.


# %%
def train_fast(images, labels, classes, epochs, processes):
    model, batch_size = make_fast(images, classes), min(256, len(images))
    steps = epochs * (len(images) // batch_size)
    fused = acc.device.type in ("cpu", "cuda")  # a TPU's compiler fuses the update by itself
    adamw = torch.optim.AdamW(model.parameters(), 0.025, betas=(0.8, 0.99), weight_decay=0.2, fused=fused)

    def rise_and_fall(step):
        done = (step + 1) / (steps + 1)
        return min(done / 0.2, (1 - done) / 0.8)

    acc.fit(
        model,
        (images, labels),
        loss=nn.CrossEntropyLoss(label_smoothing=0.2),
        optimizer=adamw,
        scheduler=(torch.optim.lr_scheduler.LambdaLR(adamw, rise_and_fall), "step"),
        epochs=epochs,
        batch_size=batch_size,
        drop_last=True,
        processes=processes,
        verbose=False,
    )
    return model


import time

acc.manual_seed(settings.seed)
began = time.perf_counter()
fast = train_fast(data.x_train, data.y_train, CLASSES, settings.fast_epochs, choice.processes)
seconds = time.perf_counter() - began
fast_accuracy = (acc.predict(fast, data.x_test).argmax(1).numpy() == data.y_test).mean()
print(
    f"{sum(weights.numel() for weights in fast.parameters() if weights.requires_grad):,} trained parameters"
)
print(f"Fast recipe: {fast_accuracy:.2%} in {seconds:.1f} s, compilation included")

# %% [markdown]
# Compare that with the classic network's accuracy and time above. The quick run's sample is too small to
# reach 99%. On the full MNIST both recipes pass it, as the kit's `docs/benchmarks.md` shows. For other
# images, raise `fast_epochs`.
#
# ## Next
#
# - Add `print(loss)` to the training loop, run it inside `with acc.profile() as report:`, and print the
#   report. It points to that line and suggests a fix.
# - Pass `maximize="val_accuracy"` and `patience=3` to `fit`, to stop early and keep the best epoch's weights.
# - Set `data` to `cifar10` and train for 30 epochs, once with `augment` set to `no` and once with
#   `crop and flip`.
#
# The notebook `cnn_keras_tpu` trains the same networks with Keras.
