# ---
# jupyter:
#   kit: {device: xla, cores: 8, accelerator: tpu}
# ---

# %% [markdown]
# # How soon does a CNN read 99% of digits? Keras on a TPU
#
# You will train the classic MNIST network on every core of your accelerator, look at its mistakes, save
# it, and then beat its time with a better recipe. Your own images need only their path in the form.
#
# **Choose a runtime, then run all cells.** On Colab: Runtime → Change runtime type. On Kaggle:
# Settings → Accelerator. A TPU, a GPU and a CPU all run the same code.
#
# The stored outputs are a quick run on JAX, with two busy Intel Xeon cores standing in for eight TPU
# cores. It takes a few minutes, and its speeds say nothing about a TPU.

# %% [markdown]
# ## Set-up
#
# Neither platform has a TPU build of TensorFlow, so Keras reaches a TPU through JAX. The back end is fixed
# when Keras is imported, which is why `kit.keras.setup` comes first.

# %%
import kit

kit.setup("keras")
choice = kit.display.settings_form(accelerator=["auto", "cpu", "cuda", "tpu"], precision="auto")

# %%
SEED = 0
runtime = kit.keras.setup(device=choice.accelerator, precision=choice.precision, seed=SEED)
print(runtime)

import os
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

from kit.notebook import run_folder

# %% [markdown]
# ## Settings
#
# `data` is `mnist`, `fashion-mnist`, `cifar10`, or the path of your images: a folder for each class, images
# with a CSV file of labels, or a zip file of either. The batch size is global: eight cores each take an
# eighth of it, so the result does not depend on how many there are. Without an accelerator the numbers shrink
# and the code stays the same. After a change in a form, run the cells below it.
#
# Training is saved under `CHECKPOINTS`, in a folder for each choice of settings. Other settings start afresh;
# the same ones, or more epochs, go on from there and say so. On Colab choose a folder on your mounted Drive.
# On Kaggle, attach the last version's output.

# %%
CHECKPOINTS = "runs/cnn_keras_tpu"  # @param {type:"string"}
FULL = runtime.accelerated or os.environ.get("KIT_FULL") == "1"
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
# A twentieth of the training images is set aside to watch progress. The test images wait until the end.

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
# Two convolutions, a pooling and two dense layers. A model made inside `runtime.scope()` has a copy on
# every core. Its first layer turns bytes into floats from 0 to 1, so that happens on the device.


# %%
def make_classic(shape, classes, learning_rate=0.001, augmentation=()):
    model = keras.Sequential(
        [
            *(keras.Input(shape, dtype="uint8"), layers.Rescaling(1 / 255), *augmentation),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            *(layers.MaxPooling2D(2), layers.Dropout(0.25), layers.Flatten()),
            *(layers.Dense(128, activation="relu"), layers.Dropout(0.5)),
            layers.Dense(classes, dtype="float32"),  # scores in half precision would tie
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.RMSprop(learning_rate), loss, metrics=["accuracy"])
    return model


with runtime.scope():
    print(f"{make_classic(SHAPE, CLASSES).count_params():,} parameters")

# %% [markdown]
# ## Training
#
# `runtime.fit` takes the arguments of `model.fit`. The difference is the last batch of each epoch: on
# several cores, plain Keras fails on one that does not divide evenly among them. `checkpoints` is the kit's
# own argument. With it the History covers all sessions, and a finished run only loads its weights.

# %%
keras.utils.set_random_seed(SEED)
with runtime.scope():
    crop = kit.keras.crop_and_flip(padding=min(SHAPE[:2]) // 8, flip="flip" in settings.augment)
    model = make_classic(SHAPE, CLASSES, settings.learning_rate, [] if settings.augment == "no" else [crop])
recipe = {"batch": settings.batch_size, "rate": settings.learning_rate, "augment": settings.augment}
history = runtime.fit(
    model,
    x_train,
    y_train,
    batch_size=settings.batch_size,
    epochs=settings.epochs,
    validation_data=(x_val, y_val),
    callbacks=[kit.keras.dashboard("Classic CNN")],
    checkpoints=kit.Checkpoints(run_folder(CHECKPOINTS, **recipe, data=(x_train, y_train)), (1, "minute")),
)

# %% [markdown]
# The training loss can lie above the validation loss: dropout is on for the first and off for the second.
#
# ## Result
#
# `runtime.predict` returns a row for every image, in order, however unevenly they divide among the cores.


# %%
def accuracy_of(scores, labels):
    return float((scores.argmax(1) == labels).mean())


scores = runtime.predict(model, data.x_test, settings.batch_size)
accuracy = accuracy_of(scores, data.y_test)
baseline = np.bincount(data.y_test).max() / len(data.y_test)
print(f"Test accuracy: {accuracy:.2%}. Always guessing the commonest class: {baseline:.2%}")
kit.display.browse_mistakes(data.x_test, data.y_test, scores, class_names=data.class_names)

# %% [markdown]
# Look for images that you would misread too, and for pairs that the network confuses again and again.
#
# ## Save
#
# Keras's weight files do not depend on the back end or on the number of cores.

# %%
Path("result").mkdir(exist_ok=True)
model.save_weights("result/cnn.weights.h5")
with runtime.scope():
    reloaded = make_classic(SHAPE, CLASSES)
    reloaded.optimizer.build(reloaded.trainable_variables)  # the file holds the optimizer's state too
    reloaded.load_weights("result/cnn.weights.h5")
first = data.x_test[: settings.batch_size]
difference = np.abs(runtime.predict(reloaded, first, settings.batch_size) - scores[: len(first)]).max()
print(f"The scores of the reloaded model differ by at most {difference:.1e}.")

# %% [markdown]
# ## Batch size
#
# A TPU needs large batches to fill its matrix units: in 2018 this network was reported three times slower
# than on a GPU at batch 128, and twice as fast at 1024. Here is your device. Each new shape compiles
# once, so a first pass goes untimed. These short timings keep no checkpoints, and run every time.

# %%
with runtime.scope():
    scratch = make_classic(SHAPE, CLASSES)
rows = min(20480 if runtime.accelerated else 1024, len(x_train))
for batch_size in (128, 1024):
    for _ in range(2):
        began = time.perf_counter()
        runtime.fit(scratch, x_train[:rows], y_train[:rows], batch_size, verbose=0)
    print(f"Batch {min(batch_size, rows)}: {rows / (time.perf_counter() - began):,.0f} examples/s")

# %% [markdown]
# ## A faster recipe
#
# The classic network spends most of its arithmetic on one full-size convolution, and needs twelve epochs.
# Strides shrink the image at once, and the first layer needs no training: its filters are the principal
# components of small patches of the images, scaled to equal strength. Each also comes negated, since ReLU
# drops what is below zero.


# %%
def patch_filters(images):
    channels = images.shape[-1]
    patches = np.lib.stride_tricks.sliding_window_view(images[:256] / 255, (4, 4), axis=(1, 2))
    rows = patches[:, ::4, ::4].reshape(-1, channels * 16)
    strengths, patterns = np.linalg.eigh(rows.T @ rows / len(rows))  # the strongest come last
    filters = (patterns / np.sqrt(strengths + 1e-3)).T[-6 * channels :].reshape(-1, channels, 4, 4)
    return np.concatenate([filters, -filters]).astype("float32")


# %% [markdown]
# BatchNorm, a learning rate that rises and falls, and smoothed labels let a single epoch of MNIST do. The
# sample is a twelfth of the size, and gets three. These settings were chosen on a validation split.
# This race is short, so it has no checkpoints and starts anew every time.


# %%
def make_fast(images, classes):
    filters = patch_filters(images)
    first = layers.Conv2D(len(filters), 4, 2, activation="relu", use_bias=False, trainable=False)
    model = keras.Sequential(
        [
            *(keras.Input(images.shape[1:], dtype="uint8"), layers.Rescaling(1 / 255), first),
            *block(layers.Conv2D, 32, 3, 2),
            *block(layers.Conv2D, 64, 3),
            layers.Flatten(),
            *block(layers.Dense, 128),
            layers.Dense(classes, dtype="float32"),
        ]
    )
    first.set_weights([filters.transpose(2, 3, 1, 0)])
    return model


# %%
def block(layer, *shape):
    # PyTorch's starting weights, and a momentum that lets BatchNorm's statistics settle within one epoch.
    start = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
    norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, center=False, scale=False)
    return layer(*shape, use_bias=False, kernel_initializer=start), norm, layers.ReLU()


class RiseAndFall(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, peak, steps):
        self.peak, self.steps = peak, steps

    def __call__(self, step):
        done = keras.ops.cast(step + 1, "float32") / (self.steps + 1)
        return self.peak * keras.ops.minimum(done / 0.2, (1 - done) / 0.8)


# %%
def train_fast(images, labels, classes, epochs):
    batch_size = min(192, len(images))
    steps = len(images) // batch_size
    with runtime.scope():
        model = make_fast(images, classes)
        rate = RiseAndFall(0.02, epochs * steps)
        adamw = keras.optimizers.AdamW(rate, weight_decay=0.2, beta_1=0.8, beta_2=0.99)
        adamw.build(model.trainable_variables)  # or TensorFlow would trace the step twice
        model.compile(adamw, keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2))
    rows = steps * batch_size  # a shorter last batch would compile again
    one_hot = np.eye(classes, dtype="float32")[labels[:rows]]
    runtime.fit(model, images[:rows], one_hot, batch_size=batch_size, epochs=epochs, verbose=0)
    return model


# %%
keras.utils.set_random_seed(SEED)
began = time.perf_counter()
fast = train_fast(x_train, y_train, CLASSES, settings.fast_epochs)
fast_seconds = time.perf_counter() - began
fast_accuracy = accuracy_of(runtime.predict(fast, data.x_test, 1024), data.y_test)
print(f"{sum(int(np.prod(weight.shape)) for weight in fast.trainable_weights):,} trained parameters")
print(f"Classic recipe: {accuracy:.2%} in {history.seconds:.1f} s over all sessions, compilation included")
print(f"Fast recipe: {fast_accuracy:.2%} in {fast_seconds:.1f} s, compilation included")

# %% [markdown]
# The sample is too small for 99%. On all of MNIST the fast recipe passes it in its one epoch: see the
# kit's `docs/benchmarks.md`. Other images need more `fast_epochs`.
#
# ## Next
#
# - Add `keras.callbacks.EarlyStopping(patience=2)` to the callbacks and raise the epochs. The validation
#   loss that it watches counts every image exactly once.
# - Set `data` to `cifar10`, and compare `augment` on `no` and on `crop and flip` over 30 epochs.
#
# The twin, `cnn_pytorch_xla`, trains the same networks with PyTorch.
