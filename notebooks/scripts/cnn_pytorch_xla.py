# ---
# jupyter:
#   kit: {device: xla, cores: 8, accelerator: tpu}
# ---

# %% [markdown]
# # How quickly can a CNN reach 99% on MNIST? (PyTorch)
#
# In this notebook you train the classic MNIST network on your accelerator, look at its mistakes and save it.
# You then try a recipe that trains much faster. To use your own images, enter their path in the settings
# form.
#
# **Choose a runtime, then run all cells.** On Colab use Runtime → Change runtime type, and on Kaggle use
# Settings → Accelerator. The code is the same for a TPU, a GPU and a CPU.
#
# The stored outputs come from a quick run that takes a few minutes. It used XLA, the compiler for TPUs, on
# two busy Intel Xeon cores that imitated eight TPU cores. Its speeds say nothing about a real TPU.

# %% [markdown]
# ## Set-up
#
# The `Accelerator` chooses the device. On a TPU with torch_xla, it uses all the cores from this one process.
# `channels_last` selects a memory layout that speeds up convolutions on a CPU or GPU.

# %%
import kit

kit.setup("torch")
choice = kit.display.settings_form(accelerator="auto", precision="auto", processes=["auto", 1, 2])

# %%
import os
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from kit.display import Dashboard
from kit.pytorch import Accelerator, crop_and_flip, launch

SEED = 0
acc = Accelerator(choice.accelerator, choice.precision, SEED, channels_last=True)
print(acc)

# %% [markdown]
# ## Settings
#
# Set `data` to `mnist`, `fashion-mnist` or `cifar10`, or to the path of your own images. The path can lead to
# one folder per class, to images with a CSV file of labels, or to a zip file of either.
#
# The batch size is global: with eight cores, each core gets an eighth of the batch, so the result does not
# depend on the number of cores. Without an accelerator, the notebook runs the same code with smaller
# settings. After you change a field in a form, run the cells below it again.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle you attach the previous version's output. If you edit the data, the model or a setting, a new
# experiment starts in its own folder. If you undo the edit, the earlier one comes back. Raising `epochs`
# continues the run.

# %%
checkpoints = kit.Checkpoints.named("cnn_pytorch_xla", every=(1, "minute"))
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print("Full run." if FULL else "No accelerator: a quick run.")
source = kit.display.settings_form(data="mnist", image_size=["auto", 32, 64, 96, 128])
settings = kit.display.settings_form(
    epochs=12 if FULL else 2,
    batch_size=1024 if FULL else 64,
    learning_rate=0.001,
    augment=["no", "crop", "crop and flip"],
    fast_epochs=[1, 3, 10, 30] if FULL else [3, 1, 10, 30],
)

# %% [markdown]
# ## Data
#
# We set aside 5% of the training images for validation. The test images are used only after training.

# %%
is_sample = source.data == "mnist" and not FULL
data = kit.data.load(source.data, sample=is_sample, image_size=source.image_size).split(0.05)
x_train, y_train, x_val, y_val = data.x_train, data.y_train, data.x_val, data.y_val
SHAPE, CLASSES = x_train.shape[1:], len(data.class_names)
print(f"{data}, in {CLASSES} classes")
if not CLASSES:
    raise ValueError("These images have no labels. Give each class a folder, or use an autoencoder notebook.")
if min(SHAPE[:2]) < 16:
    raise ValueError("The networks need images of 16 pixels a side or more. Choose an image size above.")
kit.display.show_images(x_train, y_train, class_names=data.class_names)

# %% [markdown]
# ## Model
#
# The network has two convolutions, a pooling layer and two dense layers. `acc.prepare` will move it to the
# device and keep the optimizer connected to it. After a plain `.to("xla")`, an optimizer that was created
# earlier would train nothing, without any error.


# %%
def make_classic(shape, classes, learning_rate=0.001):
    height, width, channels = shape
    features = 64 * ((height - 4) // 2) * ((width - 4) // 2)
    model = nn.Sequential(
        *(nn.Conv2d(channels, 32, 3), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()),
        *(nn.Linear(features, 128), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(128, classes),
    )
    # alpha=0.9 is Keras's default; PyTorch's 0.99 makes the first steps three times as large.
    return model, torch.optim.RMSprop(model.parameters(), learning_rate, alpha=0.9, eps=1e-7)


print(f"{sum(weights.numel() for weights in make_classic(SHAPE, CLASSES)[0].parameters()):,} parameters")

# %% [markdown]
# ## Training
#
# `acc.batches` sends the images to the device as bytes, and converts them there to floats between 0 and 1.
#
# XLA does not run each operation at once. It records (traces) the operations of a whole step and runs them as
# one compiled program. For a small model, tracing can take longer than the computation, so `@acc.compile`
# traces the step a few times for each batch shape and then reuses the program. The loss is added up on the
# device and read once per epoch, because reading a value makes Python wait for the device.


# %%
def make_step(acc, model, optimizer, smoothing=0.0, padding=0, flip=False):
    @acc.compile
    def train_step(x, y):
        x = crop_and_flip(x, padding=padding, flip=flip)
        optimizer.zero_grad()
        with acc.autocast():
            loss = F.cross_entropy(model(x), y, label_smoothing=smoothing)
        acc.backward(loss)
        acc.step(optimizer)
        return loss.detach()

    return train_step


# %%
def train_epoch(acc, train_step, batches, after_step=lambda rows: None, values=None):
    total = torch.zeros((), device=acc.device)
    if values is not None:
        values["total"] = total  # saved with the run, in case the epoch is cut off
    for x, y in batches:
        total += acc.mean(train_step(x, y)) * acc.batch_rows
        after_step(acc.batch_rows)
    return total.item()  # the one wait for the device


def accuracy_of(scores, labels):
    return float((scores.argmax(1).numpy() == labels).mean())


def validate(acc, model):
    scores = acc.predict(model, x_val, settings.batch_size)
    loss = F.cross_entropy(scores, torch.tensor(y_val)).item()
    return {"val_loss": loss, "val_accuracy": accuracy_of(scores, y_val)}


# %% [markdown]
# `acc.resume` loads the newest checkpoint, if there is one. `run.epochs` and `run.batches` then continue from
# that point and save new checkpoints, which include whatever you put in `run.values`. `drop_last` skips the
# shorter last batch of each epoch, because XLA would compile another program for it.


# %%
def train_classic(acc):
    acc.manual_seed(SEED)
    model, optimizer = acc.prepare(*make_classic(SHAPE, CLASSES, settings.learning_rate))
    padding = 0 if settings.augment == "no" else min(SHAPE[:2]) // 8
    train_step = make_step(acc, model, optimizer, padding=padding, flip="flip" in settings.augment)
    run = acc.resume(checkpoints, model=model, optimizer=optimizer)
    batch_size = min(settings.batch_size, len(x_train))
    batches = run.batches((x_train, y_train), batch_size, shuffle=True, drop_last=True)
    epochs = run.epochs(settings.epochs)
    log, rows, began = run.values.setdefault("log", []), len(batches) * batch_size, time.perf_counter()
    with Dashboard(settings.epochs * len(batches), "Classic CNN", initial_step=run.iteration) as board:
        for row in log:
            board.log(**row)
        for epoch in epochs:
            loss = train_epoch(acc, train_step, batches, board.advance, run.values) / rows
            if not run.out_of_time:
                log.append({"epoch": epoch + 1, "loss": loss, **validate(acc, model)})
                board.log(**log[-1])
        board.close(finished=not run.out_of_time)
    return model, None if run.resumed_from else time.perf_counter() - began


# %% [markdown]
# `launch` runs a function on all devices. With torch_xla it uses this process, and on Kaggle's two GPUs it
# starts one worker process for each. It returns the function's result on the CPU.

# %%
model, classic_seconds = launch(train_classic, choice.processes, device=acc)

# %% [markdown]
# The training loss can be higher than the validation loss, because dropout is active only during training.
#
# ## Result
#
# `acc.predict` returns one row of scores for each image, in order, even if the images do not divide evenly
# among the cores.

# %%
scores = acc.predict(model, data.x_test, settings.batch_size)
accuracy = accuracy_of(scores, data.y_test)
baseline = np.bincount(data.y_test).max() / len(data.y_test)
print(f"Test accuracy: {accuracy:.2%}. Always guessing the commonest class: {baseline:.2%}")
kit.display.browse_mistakes(data.x_test, data.y_test, scores, class_names=data.class_names)

# %% [markdown]
# Look for images that you would misread yourself, and for pairs of classes that the network often confuses.
#
# ## Save
#
# `acc.save` writes CPU tensors, so plain `torch.load` can open the file on a machine without torch_xla.

# %%
acc.save(model.state_dict(), "result/cnn.pth")
reloaded, _ = acc.prepare(*make_classic(SHAPE, CLASSES))
reloaded.load_state_dict(torch.load("result/cnn.pth"))
first = data.x_test[: settings.batch_size]
difference = (acc.predict(reloaded, first, settings.batch_size) - scores[: len(first)]).abs().max()
print(f"The scores of the reloaded model differ by at most {difference:.1e}.")

# %% [markdown]
# ## Batch size
#
# A TPU needs large batches to keep its matrix units busy. A report from 2018 found this network three times
# slower on a TPU than on a GPU at batch size 128, but twice as fast at 1024. The next cell measures both
# sizes on your device, or on one GPU if you have several. Each new shape has to be compiled, so only the
# second pass is timed.

# %%
scratch_step = make_step(acc, *acc.prepare(*make_classic(SHAPE, CLASSES)))
rows = min(20480 if acc.accelerated else 1024, len(x_train))
for batch_size in (128, 1024):
    for _ in range(2):
        began = time.perf_counter()
        train_epoch(acc, scratch_step, acc.batches((x_train[:rows], y_train[:rows]), batch_size))
    print(f"Batch {min(batch_size, rows)}: {rows / (time.perf_counter() - began):,.0f} examples/s")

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


# %% [markdown]
# With BatchNorm, label smoothing and a learning rate that rises and then falls, one epoch of MNIST is enough.
# The quick run's sample is a twelfth of MNIST, so it gets three epochs. These settings were chosen on a
# validation split. The run is short, so it saves no checkpoints and always starts from the beginning.


# %%
def make_fast(images, classes):
    filters = torch.from_numpy(patch_filters(images))
    first = nn.Conv2d(images.shape[-1], len(filters), 4, stride=2, bias=False)
    first.weight = nn.Parameter(filters, requires_grad=False)
    height, width = (side // 4 - 3 for side in images.shape[1:3])
    return nn.Sequential(
        *(first, nn.ReLU(inplace=True)),
        *block(nn.Conv2d(len(filters), 32, 3, stride=2, bias=False), nn.BatchNorm2d),
        *block(nn.Conv2d(32, 64, 3, bias=False), nn.BatchNorm2d),
        nn.Flatten(),
        *block(nn.Linear(64 * height * width, 128, bias=False), nn.BatchNorm1d),
        nn.Linear(128, classes),
    )


def block(layer, norm):
    return layer, norm(len(layer.weight), affine=False), nn.ReLU(inplace=True)


# %%
def train_fast(acc, images, labels, classes, epochs):
    model = make_fast(images, classes)
    batches = acc.batches((images, labels), min(192, len(images)), shuffle=True, drop_last=True)

    def rise_and_fall(step):
        done = (step + 1) / (epochs * len(batches) + 1)
        return min(done / 0.2, (1 - done) / 0.8)

    fused = acc.device.type in ("cpu", "cuda")  # a TPU's compiler fuses the update by itself
    adamw = torch.optim.AdamW(model.parameters(), 0.02, betas=(0.8, 0.99), weight_decay=0.2, fused=fused)
    schedule = torch.optim.lr_scheduler.LambdaLR(adamw, rise_and_fall)
    train_step = make_step(acc, *acc.prepare(model, adamw), smoothing=0.2)
    for _ in range(epochs):
        train_epoch(acc, train_step, batches, lambda rows: schedule.step())
    return model


# %%
def race(acc):
    acc.manual_seed(SEED)
    began = time.perf_counter()
    return train_fast(acc, x_train, y_train, CLASSES, settings.fast_epochs), time.perf_counter() - began


fast, fast_seconds = launch(race, choice.processes, device=acc)
fast_accuracy = accuracy_of(acc.predict(fast, data.x_test), data.y_test)
print(f"{sum(weight.numel() for weight in fast.parameters() if weight.requires_grad):,} trained parameters")
timed = f"in {classic_seconds:.1f} s, compilation included" if classic_seconds else "(resumed, so not timed)"
print(f"Classic recipe: {accuracy:.2%} {timed}")
print(f"Fast recipe: {fast_accuracy:.2%} in {fast_seconds:.1f} s, compilation included")

# %% [markdown]
# The quick run's sample is too small to reach 99%. On the full MNIST, the fast recipe passes 99% in one
# epoch, as the kit's `docs/benchmarks.md` shows. For other images, raise `fast_epochs`.
#
# ## Next
#
# - Add `print(total)` to the batch loop, run one epoch inside `with acc.profile() as report:`, and print the
#   report. It points to that line and suggests a fix.
# - Set `data` to `cifar10` and train for 30 epochs, once with `augment` set to `no` and once with
#   `crop and flip`.
#
# The notebook `cnn_keras_tpu` trains the same networks with Keras.
