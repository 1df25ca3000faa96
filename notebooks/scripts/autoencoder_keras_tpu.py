# ---
# jupyter:
#   kit: {device: xla, cores: 1, accelerator: tpu}
# ---

# %% [markdown]
# # What does an accelerator change for an autoencoder? (Keras)
#
# An autoencoder squeezes a picture into a short code and rebuilds it. The question comes from an earlier
# experiment on Colab's CPU: a fully connected autoencoder took 90 minutes for 100 epochs and reconstructed
# poorly, and a convolutional one took 50 minutes and did better. Here you time both kinds on the CPU and on
# your accelerator, compare them at the same code size, blend two pictures, and remove noise.
#
# Choose a TPU or GPU runtime and run all cells: that trains for 100 epochs on CIFAR-10 (Krizhevsky, Nair and
# Hinton), and an early cell estimates how long it will take. Without an accelerator the same code makes a
# quick run on a sample of MNIST (LeCun, Cortes and Burges). **The stored outputs are from such a quick run,
# on a CPU.** Your own pictures need only their path in the form, and no labels.
#
# ## Set-up

# %%
import kit
from kit.display import blend_slider, noise_slider, settings_form, show_images
from kit.notebook import run_folder

kit.setup("keras")
choice = settings_form(accelerator=["auto", "cpu", "cuda", "tpu"], precision="auto")

# %%
runtime = kit.keras.setup(device=choice.accelerator, precision=choice.precision, seed=0)
print(runtime)

import os
import time
from functools import partial
from pathlib import Path

import keras  # Only now: Keras chooses its back end when it is imported.
import numpy as np
from keras import layers

# %% [markdown]
# ## Settings
#
# `data` is `mnist`, `fashion-mnist`, `cifar10`, or the path of a folder or zip file of pictures. The batch
# size is global: several cores share each batch. After a change in a form, run the cells below it.
#
# Training is saved under `CHECKPOINTS`, in a folder for each choice of settings. Other settings start afresh;
# the same ones, or more epochs, go on from there and say so. On Colab choose a folder on your mounted Drive.
# On Kaggle, attach the last version's output.

# %%
CHECKPOINTS = "runs/autoencoder_keras_tpu"  # @param {type:"string"}
FULL = runtime.accelerated or os.environ.get("KIT_FULL") == "1"
print("Full run." if FULL else "No accelerator: a quick run.")
source = settings_form(data="cifar10" if FULL else "mnist", image_size=["auto", 32, 64, 96, 128])
settings = settings_form(
    epochs=100 if runtime.accelerated else 12 if FULL else 2,
    batch_size=256 if runtime.accelerated else 64,
    learning_rate=0.001,
    noise=0.2 if FULL else 0.4,
)

# %% [markdown]
# ## Data
#
# The pictures are their own targets, so any labels serve only as captions. A tenth of the training split is
# kept for validation. Training pictures stay bytes, a quarter of the size, until they are on the device.


# %%
def as_floats(images):
    return images.astype(np.float32) / 255


is_sample = source.data == "mnist" and not FULL
data = kit.data.load(source.data, sample=is_sample, image_size=source.image_size).split(0.1)
x_train, (height, width, channels) = data.x_train, data.x_train.shape[1:]
pixels = height * width * channels
most = 2**25 // pixels  # as many as are scored, so that their floats fit in memory
x_val, x_test = as_floats(data.x_val[:most]), as_floats(data.x_test[:most])
print(data)
print(f"{len(x_train):,} to train on, {len(x_val):,} to validate on, {len(x_test):,} to test on")
show_images(x_test, data.y_test, class_names=data.class_names)

# %% [markdown]
# ## Two models, one code size
#
# The convolutional encoder halves the picture twice and keeps four numbers at each place: 196 numbers for
# 28×28×1, and 256 for 32×32×3. A side that four does not divide is padded, and cut back at the end.
# The fully connected one gets a code of just that size. Each decoder ends in float32, so that mixed
# precision does not round the finished picture.

# %%
CODE_CHANNELS = 4
below, right = -height % 4, -width % 4
code_size = (height + below) * (width + right) // 16 * CODE_CHANNELS


def join(encoder_layers, decoder_layers):
    halves = [keras.Sequential(encoder_layers), keras.Sequential(decoder_layers)]
    return keras.Sequential([keras.Input((height, width, channels)), *halves])


def fully_connected():
    encoder = [layers.Flatten(), layers.Dense(512, activation="relu"), layers.Dense(code_size)]
    decoder = [
        layers.Dense(512, activation="relu"),
        layers.Dense(pixels, dtype="float32"),
        layers.Reshape((height, width, channels), dtype="float32"),
    ]
    return join(encoder, decoder)


# %%
def convolutional():
    encoder = [
        layers.ZeroPadding2D(((0, below), (0, right))),
        layers.Conv2D(16, 4, strides=2, padding="same", activation="relu"),
        layers.Conv2D(32, 4, strides=2, padding="same", activation="relu"),
        layers.Conv2D(CODE_CHANNELS, 3, padding="same"),
    ]
    decoder = [
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.Conv2DTranspose(16, 4, strides=2, padding="same", activation="relu"),
        layers.Conv2DTranspose(channels, 4, strides=2, padding="same", dtype="float32"),
        layers.Cropping2D(((0, below), (0, right)), dtype="float32"),
    ]
    return join(encoder, decoder)


kinds = {"fully connected": fully_connected, "convolutional": convolutional}
for name, build in kinds.items():
    print(f"{name}: {build().count_params():,} parameters, {pixels:,} values -> a code of {code_size}")

# %% [markdown]
# The convolutional model has far fewer weights, because it uses the same ones at every place in the picture.
#
# ## Time an epoch
#
# One function serves every device: a model belongs to the runtime in whose scope it was built. Keras compiles
# at the first step, so two steps are timed apart as a warm-up. For training, a first layer and the loss turn
# the bytes into floats from 0 to 1, on the device.


# %%
def byte_mse(originals, rebuilt):
    return keras.ops.mean(keras.ops.square(rebuilt - originals / 255), axis=-1)


def start(build, runtime, noise=0.0):
    with runtime.scope():
        noisy = [layers.GaussianNoise(noise), layers.ReLU(max_value=1)] if noise else []
        model = keras.Sequential([keras.Input(x_train.shape[1:]), layers.Rescaling(1 / 255), *noisy, build()])
        model.compile(keras.optimizers.Adam(settings.learning_rate), loss=byte_mse)
    return model


def whole_batches():
    """XLA compiles again for each new shape."""
    return x_train[: len(x_train) // settings.batch_size * settings.batch_size or None]


# %%
def time_an_epoch(build, runtime):
    model = start(build, runtime)
    seconds = []
    for images, passes in ((x_train[: settings.batch_size], 2), (whole_batches(), 1)):
        began = time.perf_counter()
        runtime.fit(model, images, images, batch_size=settings.batch_size, epochs=passes, verbose=0)
        seconds.append(time.perf_counter() - began)
    return seconds


# %% tags=["nbval-ignore-output"]
cpu = kit.keras.setup(runtime.backend, device="cpu", seed=None)
for device in [cpu, runtime] if runtime.accelerated else [cpu]:
    print(device)
    for name, build in kinds.items():
        warm_up, epoch = time_an_epoch(build, device)
        hundred = 100 * epoch / 60
        print(f"  {name:<16} warm-up {warm_up:5.2f} s   epoch {epoch:6.2f} s   100 epochs {hundred:5.1f} min")

# %% [markdown]
# The last column multiplies one epoch by 100 and leaves validation out. Divide the CPU's time by the
# accelerator's to see its gain for each model. If only a CPU is named, no accelerator was measured.
#
# ## Train
#
# `runtime.fit` takes the arguments of `model.fit`, and spreads each batch over all cores. Each model has
# its own folder of checkpoints, and one that has finished is only loaded.


# %%
def predict(model, inputs):
    return runtime.predict(model, inputs, batch_size=256)


def mse(images, originals):
    return float(np.mean(np.square(images - originals), dtype=np.float64))


def add_noise(images, noise):
    return (images + noise * np.random.default_rng(0).standard_normal(images.shape, np.float32)).clip(0, 1)


# %%
def trained(build, title, noise=0.0):
    recipe = {"batch": settings.batch_size, "rate": settings.learning_rate, "noise": noise, "code": code_size}
    folder = run_folder(f"{CHECKPOINTS}/{title.replace(' ', '_')}", **recipe, data=x_train)
    keras.utils.set_random_seed(0)
    model, images = start(build, runtime, noise), whole_batches()
    runtime.fit(
        model,
        images,
        images,
        batch_size=settings.batch_size,
        epochs=settings.epochs,
        validation_data=(255 * add_noise(x_val, noise), 255 * x_val),
        callbacks=[kit.keras.dashboard(title)],
        checkpoints=kit.Checkpoints(folder, (1, "minute")),
    )
    return model.layers[-1]


models = {name: trained(build, name) for name, build in kinds.items()}

# %% [markdown]
# The training loss is a mean over its epoch; the validation loss is taken at the end. While a model learns
# fast, the second can therefore be the lower.
#
# ## Result
#
# MSE is the mean squared error of pixels from 0 to 1. PSNR is the same figure in decibels, where 3 dB more
# means half the error. A model that ignores its input can do no better than the mean picture.


# %%
def compare(versions):
    """Print the error of each version of the test pictures, and show a few."""
    errors = {name: mse(images, x_test) for name, images in versions.items()}
    for name, error in errors.items():
        print(f"{name:<20} MSE {error:.5f}   PSNR {-10 * np.log10(error) if error else np.inf:.2f} dB")
    show_images({"original": x_test} | {name: images.clip(0, 1) for name, images in versions.items()})
    return errors


mean_image = np.broadcast_to(as_floats(x_train.mean(0, keepdims=True)), x_test.shape)
rebuilt = {name: predict(model, x_test) for name, model in models.items()}
errors = compare({"mean image": mean_image} | rebuilt)

# %% [markdown]
# Compare edges and fine detail. The ranking holds for these two models after this much training: if a curve
# above is still falling, more epochs would change its figure. Those epochs are what a faster device buys.
#
# ## Blend two pictures
#
# Mix the codes of two pictures and decode the mixture. If the result looks like a plain fade of the pixels,
# the code describes each place in the picture and not the object in it. Try `"fully connected"` too.

# %%
encoder, decoder = models["convolutional"].layers
blend_slider(x_val[0], x_test[0], partial(predict, encoder), partial(predict, decoder))

# %% [markdown]
# ## Remove noise
#
# A fresh convolutional model now gets noisy pictures and is scored against the clean ones. `GaussianNoise`
# draws on the device, and only in training, so the validation and test pictures get their noise beforehand.

# %%
denoiser = trained(convolutional, "denoiser", settings.noise)
noisy = add_noise(x_test, settings.noise)
noise_errors = compare(
    {
        "with noise": noisy,
        "trained on clean": predict(models["convolutional"], noisy),
        "trained on noise": predict(denoiser, noisy),
    }
)

# %% [markdown]
# A narrow code drops some noise by itself, so the model that was trained on clean pictures is the fair rival.
# The slider goes up to twice the noise that the denoiser was trained on.

# %%
noise_slider(x_val, partial(predict, denoiser), max_noise=2 * settings.noise or 0.5)

# %% [markdown]
# ## Save
#
# Keras's files do not depend on the back end or on the number of cores.

# %%
Path("result").mkdir(exist_ok=True)
models["convolutional"].save("result/autoencoder.keras")
with runtime.scope():
    reloaded = keras.saving.load_model("result/autoencoder.keras")
difference = np.abs(predict(reloaded, x_test) - rebuilt["convolutional"]).max()
print(f"The pictures of the reloaded model differ by at most {difference:.1e}.")

# %% [markdown]
# ## Next
#
# - Set `CODE_CHANNELS` to 1 or 16, and see which model gains more from a longer code.
# - On an accelerator, raise the batch size and time an epoch again. Small batches can leave it waiting.
#
# The twin, `autoencoder_pytorch_xla`, has the same layers and parameter counts. Its figures differ, as
# the two frameworks start from different random weights.
