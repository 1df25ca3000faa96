# ---
# jupyter:
#   kit: {device: xla, cores: 8, accelerator: tpu}
# ---

# %% [markdown]
# # How quickly can a CNN reach 99% on MNIST? (Keras)
#
# In this notebook you train the classic MNIST network on your accelerator, look at its mistakes and save it.
# You then try a recipe that trains much faster. To use your own images, enter their path in the form.
#
# **Choose a runtime, then run all cells.** On Colab use Runtime → Change runtime type, and on Kaggle use
# Settings → Accelerator. The code is the same for a TPU, a GPU and a CPU. Without an accelerator, it runs
# with smaller settings. After you change a field in a form, run the cells below it again.
#
# The stored outputs come from such a quick run, which takes about a minute. It used JAX, on two CPU cores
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
runtime = kit.keras.setup(device=choice.accelerator, precision=choice.precision)

import os

import keras
import numpy as np
from keras import layers

FULL = runtime.accelerated or os.environ.get("KIT_FULL") == "1"
print(runtime)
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
# The network has two convolutions, a pooling layer and two dense layers. Its first layer converts the
# pixels from bytes to floats between 0 and 1, so the conversion runs on the device.


# %%
def make_classic(shape, classes):
    return keras.Sequential(
        [
            keras.Input(shape, dtype="uint8"),
            layers.Rescaling(1 / 255),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(2),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(classes, dtype="float32"),  # scores in half precision would tie
        ]
    )


if not CLASSES or min(SHAPE[:2]) < 16:
    raise ValueError("This notebook needs images with classes, and of 16 pixels a side or more.")
print(f"{make_classic(SHAPE, CLASSES).count_params():,} parameters")

# %% [markdown]
# ## The training loop
#
# Keras takes a whole training step in one call. We run it on a few batches to see it work.

# %%
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
with runtime.scope():
    trial = make_classic(SHAPE, CLASSES)
    trial.compile(keras.optimizers.Adam(), cross_entropy)

    for rows in np.random.default_rng(0).integers(len(data.x_train), size=(10, 64)):
        trial.reset_metrics()
        loss = trial.train_on_batch(data.x_train[rows], data.y_train[rows])

print(f"Loss: {loss:.2f}. Guessing would give {np.log(CLASSES):.2f}.")

# %% [markdown]
# This is what those lines do on a TPU:
#
# - `runtime.scope` copies the model's weights to every core, and makes its layers compute in bfloat16, for
#   which a TPU is built.
# - `train_on_batch` gives each core its share of the batch. In plain Keras, the batch size must therefore be
#   a multiple of the number of cores.
# - XLA does not run operations one by one: it compiles those of a whole step into one program, and runs
#   that. Each new batch shape is compiled again.
#
# `train_on_batch` also reads the loss, which makes Python wait for the device at every step. `fit` does not.
#
# ## Batch size
#
# `runtime.fit` runs the same loop for you. We first use it to compare two batch sizes, because a TPU needs
# large batches to keep its matrix units busy. A report from 2018 found this network three times slower on a
# TPU than on a GPU at batch size 128, but twice as fast at 1024. Only the second pass is timed, because the
# first one compiles.

# %%
import time

rows = min(51200 if runtime.accelerated else 1024, len(data.x_train))
for batch_size in (128, 1024):
    for _ in range(2):
        began = time.perf_counter()
        runtime.fit(trial, data.x_train[:rows], data.y_train[:rows], batch_size, verbose=0)
    print(f"Batch {min(batch_size, rows)}: {rows / (time.perf_counter() - began):,.0f} examples/s")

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
# `runtime.fit` takes the same arguments as `model.fit`, and accepts any batch size. The learning rate falls
# to 0 along a cosine curve. If the session ends, run all cells again to resume.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle, `kit kaggle run` carries the run from one session to the next. If you edit the data, the model or
# a setting, a new experiment starts in its own folder. If you undo the edit, the earlier one comes back.

# %%
import math

keras.utils.set_random_seed(settings.seed)
steps = settings.epochs * math.ceil(len(data.x_train) / settings.batch_size)
with runtime.scope():
    model = make_classic(SHAPE, CLASSES)
    crop = kit.keras.crop_and_flip(padding=min(SHAPE[:2]) // 8, flip="flip" in settings.augment)
    augmented = keras.Sequential([model] if settings.augment == "no" else [crop, model])
    augmented.build((None, *SHAPE))
    rate = keras.optimizers.schedules.CosineDecay(settings.learning_rate, steps)
    augmented.compile(keras.optimizers.Adam(rate), cross_entropy, metrics=["accuracy"])
history = runtime.fit(
    augmented,
    data.x_train,
    data.y_train,
    epochs=settings.epochs,
    batch_size=settings.batch_size,
    validation_data=(data.x_val, data.y_val),
    callbacks=[kit.keras.dashboard()],
    checkpoints=kit.Checkpoints.named("cnn_keras_tpu", every=(1, "minute")),
)

# %% [markdown]
# The training loss can be higher than the validation loss, because dropout is active only during training.
#
# ## Result
#
# `runtime.predict` returns one row of scores for each image, in order, even if the images do not divide
# evenly among the cores.

# %%
scores = runtime.predict(model, data.x_test, settings.batch_size)
test_accuracy = (scores.argmax(1) == data.y_test).mean()
baseline = np.bincount(data.y_test).max() / len(data.y_test)
print(f"Test accuracy: {test_accuracy:.2%}. Always guessing the commonest class: {baseline:.2%}")
kit.display.browse_mistakes(data.x_test, data.y_test, scores, class_names=data.class_names)

# %% [markdown]
# Look for images that you would misread yourself, and for pairs of classes that the network often confuses.
#
# ## Use the model
#
# The `.keras` file opens with any backend and on any number of cores. The lines after the saving need only
# Keras.

# %%
import json
from pathlib import Path

Path("result").mkdir(exist_ok=True)
model.save("result/cnn.keras")
Path("result/classes.json").write_text(json.dumps(data.class_names))

reloaded = keras.saving.load_model("result/cnn.keras")
classes = json.loads(Path("result/classes.json").read_text())
chances = keras.ops.convert_to_numpy(keras.ops.softmax(reloaded(data.x_test[:1])))[0]
print(f"First test image: {classes[chances.argmax()]}, with a probability of {chances.max():.2f}.")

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
    filters = patch_filters(images)
    first = layers.Conv2D(len(filters), 4, 2, activation="relu", use_bias=False, trainable=False)
    pixels = keras.Input(images.shape[1:], dtype="uint8")
    x = first(layers.Rescaling(1 / 255)(pixels))
    first.set_weights([filters.transpose(2, 3, 1, 0)])
    x = block(x, layers.Conv2D, 32, 3, 2)
    x = block(x, layers.Conv2D, 32, 3)
    x = block(layers.Flatten()(x), layers.Dense, 256)
    return keras.Model(pixels, layers.Dense(classes, dtype="float32")(x))


def block(x, layer, *shape):
    # PyTorch's starting weights, and a momentum that lets BatchNorm's statistics settle within one epoch.
    start = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
    x = layer(*shape, use_bias=False, kernel_initializer=start)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5, center=False, scale=False)(x))


# %% [markdown]
# With BatchNorm, label smoothing and a learning rate that rises and then falls, one epoch of MNIST is enough.
# The quick run's sample is a twelfth of MNIST, so it gets three epochs. These settings were chosen on a
# validation split. The run is short, so it saves no checkpoints. It leaves out the shorter last batch, for
# which XLA would compile another program.


# %%
class RiseAndFall(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, peak, steps):
        self.peak, self.steps = peak, steps

    def __call__(self, step):
        done = keras.ops.cast(step + 1, "float32") / (self.steps + 1)
        return self.peak * keras.ops.minimum(done / 0.2, (1 - done) / 0.8)


def train_fast(images, labels, classes, epochs):
    batch_size = min(256, len(images))
    steps = len(images) // batch_size
    with runtime.scope():
        model = make_fast(images, classes)
        rate = RiseAndFall(0.025, epochs * steps)
        adamw = keras.optimizers.AdamW(rate, weight_decay=0.2, beta_1=0.8, beta_2=0.99)
        adamw.build(model.trainable_variables)  # or TensorFlow would trace the step twice
        loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2)
        model.compile(adamw, loss, steps_per_execution=32)  # Python starts 32 steps with one call
    one_hot = np.eye(classes, dtype="float32")[labels[: steps * batch_size]]
    runtime.fit(model, images[: len(one_hot)], one_hot, batch_size=batch_size, epochs=epochs, verbose=0)
    return model


keras.utils.set_random_seed(settings.seed)
began = time.perf_counter()
fast = train_fast(data.x_train, data.y_train, CLASSES, settings.fast_epochs)
seconds = time.perf_counter() - began
fast_accuracy = (runtime.predict(fast, data.x_test, 1024).argmax(1) == data.y_test).mean()
print(f"{sum(math.prod(weights.shape) for weights in fast.trainable_weights):,} trained parameters")
print(f"Fast recipe: {fast_accuracy:.2%} in {seconds:.1f} s, compilation included")

# %% [markdown]
# Compare that with the classic network's accuracy and time above. The quick run's sample is too small to
# reach 99%. On the full MNIST both recipes pass it, as the kit's `docs/benchmarks.md` shows. For other
# images, raise `fast_epochs`.
#
# ## Next
#
# - Run the training loop inside `with runtime.profile() as report:`, and print the report. It shows how the
#   time of a step is spent.
# - Add `keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)` to the callbacks, to stop early
#   and keep the best epoch's weights.
# - Set `data` to `cifar10` and train for 30 epochs, once with `augment` set to `no` and once with
#   `crop and flip`.
#
# The notebook `cnn_pytorch_xla` trains the same networks with PyTorch.
