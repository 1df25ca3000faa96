# ---
# jupyter:
#   kit: {device: xla, cores: 8, accelerator: tpu}
# ---

# %% [markdown]
# # How quickly can a CNN reach 99% on MNIST? (Keras)
#
# In this notebook you train the classic MNIST network on your accelerator, look at its mistakes and save it.
# You then try a recipe that trains much faster. To use your own images, enter their path in the settings
# form.
#
# **Choose a runtime, then run all cells.** On Colab use Runtime → Change runtime type, and on Kaggle use
# Settings → Accelerator. The code is the same for a TPU, a GPU and a CPU.
#
# The stored outputs come from a quick run that takes a few minutes. It used JAX on two busy Intel Xeon cores
# that imitated eight TPU cores. Its speeds say nothing about a real TPU.

# %% [markdown]
# ## Set-up
#
# Neither Colab nor Kaggle has a TPU build of TensorFlow, so Keras uses JAX on a TPU. Keras chooses its
# backend when it is imported, so `kit.keras.setup` has to come first.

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
checkpoints = kit.Checkpoints.named("cnn_keras_tpu", every=(1, "minute"))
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
# The network has two convolutions, a pooling layer and two dense layers. A model that you build inside
# `runtime.scope()` is copied to every core. Its first layer converts the pixels from bytes to floats between
# 0 and 1, so the conversion runs on the device.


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
# `runtime.fit` takes the same arguments as `model.fit`. Unlike plain Keras, it also works when a batch does
# not divide evenly among the cores, which often happens at the end of an epoch. The extra argument
# `checkpoints` saves and resumes the run. The History then covers all sessions, and a run that has already
# finished only loads its weights.

# %%
keras.utils.set_random_seed(SEED)
with runtime.scope():
    crop = kit.keras.crop_and_flip(padding=min(SHAPE[:2]) // 8, flip="flip" in settings.augment)
    model = make_classic(SHAPE, CLASSES, settings.learning_rate, [] if settings.augment == "no" else [crop])
history = runtime.fit(
    model,
    x_train,
    y_train,
    batch_size=settings.batch_size,
    epochs=settings.epochs,
    validation_data=(x_val, y_val),
    callbacks=[kit.keras.dashboard("Classic CNN")],
    checkpoints=checkpoints,
)

# %% [markdown]
# The training loss can be higher than the validation loss, because dropout is active only during training.
#
# ## Result
#
# `runtime.predict` returns one row of scores for each image, in order, even if the images do not divide
# evenly among the cores.


# %%
def accuracy_of(scores, labels):
    return float((scores.argmax(1) == labels).mean())


scores = runtime.predict(model, data.x_test, settings.batch_size)
accuracy = accuracy_of(scores, data.y_test)
baseline = np.bincount(data.y_test).max() / len(data.y_test)
print(f"Test accuracy: {accuracy:.2%}. Always guessing the commonest class: {baseline:.2%}")
kit.display.browse_mistakes(data.x_test, data.y_test, scores, class_names=data.class_names)

# %% [markdown]
# Look for images that you would misread yourself, and for pairs of classes that the network often confuses.
#
# ## Save
#
# You can load Keras's weight files with any backend and on any number of cores.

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
# A TPU needs large batches to keep its matrix units busy. A report from 2018 found this network three times
# slower on a TPU than on a GPU at batch size 128, but twice as fast at 1024. The next cell measures both
# sizes on your device. Each new shape has to be compiled, so only the second pass is timed. These short fits
# save no checkpoints.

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
# The quick run's sample is too small to reach 99%. On the full MNIST, the fast recipe passes 99% in one
# epoch, as the kit's `docs/benchmarks.md` shows. For other images, raise `fast_epochs`.
#
# ## Next
#
# - Add `keras.callbacks.EarlyStopping(patience=2)` to the callbacks and raise `epochs`. The validation loss
#   that it monitors counts every image exactly once, on any number of cores.
# - Set `data` to `cifar10` and train for 30 epochs, once with `augment` set to `no` and once with
#   `crop and flip`.
#
# The notebook `cnn_pytorch_xla` trains the same networks with PyTorch.
