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
# on a CPU.** The manual records [a run on photographs](../docs/autoencoders.md).
#
# ## Set-up

# %%
import kit
from kit.display import blend_slider, noise_slider, settings_form, show_images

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
# The batch size is global: several cores share each batch. After a change in a form, run the cells below it.
#
# Training keeps checkpoints under `CHECKPOINTS`. If the session is cut off, run all cells again, and it goes
# on from there. On Colab, name a folder on a mounted Drive. To start afresh, or to try other settings, name
# another folder; more epochs just continue.

# %%
CHECKPOINTS = "runs/autoencoder_keras_tpu"  # @param {type:"string"}
FULL = runtime.accelerated or os.environ.get("KIT_FULL") == "1"
print("Full run on CIFAR-10." if FULL else "No accelerator: a quick run on the MNIST sample.")
settings = settings_form(
    epochs=100 if runtime.accelerated else 12 if FULL else 2,
    batch_size=256 if runtime.accelerated else 64,
    learning_rate=0.001,
    noise=0.2 if FULL else 0.4,
)

# %% [markdown]
# ## Data
#
# The pictures are their own targets, so the labels serve only as captions. A tenth of the training split is
# kept for validation. The rest is cut to whole batches, because XLA compiles again for each new shape.


# %%
def as_floats(images):
    return images.astype(np.float32) / 255


data = kit.data.load("cifar10") if FULL else kit.data.load("mnist", sample=True)
held_out = len(data.x_train) // 10
steps_per_epoch = (len(data.x_train) - held_out) // settings.batch_size
x_train = as_floats(data.x_train[: steps_per_epoch * settings.batch_size])
x_val, x_test = as_floats(data.x_train[-held_out:]), as_floats(data.x_test)
height, width, channels = data.x_train.shape[1:]
print(data)
print(f"{len(x_train):,} to train on, {len(x_val):,} to validate on; pixels from 0 to 1")
show_images(x_test, data.y_test, class_names=data.class_names)

# %% [markdown]
# ## Two models, one code size
#
# The convolutional encoder halves the picture twice and keeps four numbers at each place: 196 numbers for
# 28×28×1, and 256 for 32×32×3. The fully connected one gets a code of just that size.
# Each decoder ends in float32, so that mixed precision does not round the finished picture.

# %%
CODE_CHANNELS = 4
pixels, code_size = height * width * channels, (height // 4) * (width // 4) * CODE_CHANNELS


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
        layers.Conv2D(16, 4, strides=2, padding="same", activation="relu"),
        layers.Conv2D(32, 4, strides=2, padding="same", activation="relu"),
        layers.Conv2D(CODE_CHANNELS, 3, padding="same"),
    ]
    decoder = [
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.Conv2DTranspose(16, 4, strides=2, padding="same", activation="relu"),
        layers.Conv2DTranspose(channels, 4, strides=2, padding="same", dtype="float32"),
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
# at the first step, so two steps are timed apart as a warm-up. These timings keep no checkpoints, and run
# every time.


# %%
def start(build, runtime):
    with runtime.scope():
        model = build()
        model.compile(keras.optimizers.Adam(settings.learning_rate), loss="mse")
    return model


def time_an_epoch(build, runtime):
    model = start(build, runtime)
    seconds = []
    for images in (x_train[: 2 * settings.batch_size], x_train):
        began = time.perf_counter()
        runtime.fit(model, images, images, batch_size=settings.batch_size, verbose=0)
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


def add_noise(images):
    noise = np.random.default_rng(0).standard_normal(images.shape, dtype=np.float32)
    return (images + settings.noise * noise).clip(0, 1)


# %%
def train(build, title, val_inputs=x_val):
    keras.utils.set_random_seed(0)
    model = start(build, runtime)
    runtime.fit(
        model,
        x_train,
        x_train,
        batch_size=settings.batch_size,
        epochs=settings.epochs,
        validation_data=(val_inputs, x_val),
        callbacks=[kit.keras.dashboard(title)],
        checkpoints=kit.Checkpoints(Path(CHECKPOINTS, "full" if FULL else "quick", title.replace(" ", "_"))),
    )
    return model


models = {name: train(build, name) for name, build in kinds.items()}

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
        print(f"{name:<20} MSE {error:.5f}   PSNR {-10 * np.log10(error):.2f} dB")
    show_images({"original": x_test} | {name: images.clip(0, 1) for name, images in versions.items()})
    return errors


mean_image = np.broadcast_to(x_train.mean(0), x_test.shape)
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
blend_slider(x_val[0], x_val[1], partial(predict, encoder), partial(predict, decoder))

# %% [markdown]
# ## Remove noise
#
# A fresh convolutional model now gets noisy pictures and is scored against the clean ones. `GaussianNoise`
# draws on the device, and only in training, so the validation and test pictures get their noise beforehand.


# %%
def denoising():
    noise_and_clip = [layers.GaussianNoise(settings.noise), layers.ReLU(max_value=1)]
    return keras.Sequential([keras.Input((height, width, channels)), *noise_and_clip, convolutional()])


denoiser = train(denoising, "denoiser", add_noise(x_val))
noisy = add_noise(x_test)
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
noise_slider(x_val, partial(predict, denoiser), max_noise=2 * settings.noise)

# %% [markdown]
# ## Check
#
# Both models must beat the mean picture, the denoiser must beat its input, and saved weights must give the
# same pictures again.

# %%
finished = not any(model.history.out_of_time for model in (*models.values(), denoiser))
if finished:
    assert all(errors[name] < errors["mean image"] for name in models)
    assert noise_errors["trained on noise"] < noise_errors["with noise"]

Path("result").mkdir(exist_ok=True)
models["convolutional"].save("result/autoencoder.keras")
with runtime.scope():
    reloaded = keras.saving.load_model("result/autoencoder.keras")
np.testing.assert_allclose(predict(reloaded, x_test), rebuilt["convolutional"], atol=1e-5)
print("All checks passed." if finished else "Training is not finished: run again in a new session.")

# %% [markdown]
# ## Next
#
# - Set `CODE_CHANNELS` to 1 or 16, and see which model gains more from a longer code. Other models need
#   another `CHECKPOINTS` folder.
# - On an accelerator, raise the batch size and time an epoch again. Small batches can leave it waiting.
#
# The twin, [autoencoder_pytorch_xla](autoencoder_pytorch_xla.ipynb), has the same layers and parameter
# counts. Its figures differ, as the two frameworks start from different random weights.
