# ---
# jupyter:
#   kit: {device: xla, cores: 1, accelerator: tpu}
# ---

# %% [markdown]
# # What does an accelerator change for an autoencoder? (Keras)
#
# An autoencoder compresses an image into a short code and then reconstructs the image from it. In an earlier
# experiment on Colab's CPU, a fully connected autoencoder took 90 minutes for 100 epochs and reconstructed
# poorly, while a convolutional one took 50 minutes and did better. In this notebook you time both kinds on
# the CPU and on your accelerator, and compare them at the same code size. You then blend two images and
# remove noise.
#
# Choose a TPU or GPU runtime and run all cells. The notebook then trains for 100 epochs on CIFAR-10
# (Krizhevsky, Nair and Hinton), and an early cell estimates how long that will take. Without an accelerator,
# the same code does a quick run on a sample of MNIST (LeCun, Cortes and Burges). **The stored outputs come
# from such a quick run on a CPU.** To use your own images, enter their path in the settings form. They need
# no labels.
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
# Set `data` to `mnist`, `fashion-mnist` or `cifar10`, or to the path of a folder or zip file of images. The
# batch size is global, which means that the cores divide each batch among themselves. After you change a
# field in a form, run the cells below it again.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle you attach the previous version's output. If you edit the data, the model or a setting, a new
# experiment starts in its own folder. If you undo the edit, the earlier one comes back. Raising `epochs`
# continues the run.

# %%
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
# Each image is its own target, so labels are used only as captions. We set aside a tenth of the training
# images for validation. The training images stay in bytes until they reach the device, because bytes need a
# quarter of the memory of floats.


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
# ## Two models with the same code size
#
# The convolutional encoder halves the image's height and width twice, and keeps four numbers at each
# position. The code therefore has 196 numbers for a 28×28×1 image, and 256 for a 32×32×3 image. If a side is
# not divisible by four, the encoder pads it and the decoder crops it again. The fully connected model gets a
# code of the same size. Each decoder ends in float32, so that mixed precision does not round the
# reconstructed image.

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
# The convolutional model has far fewer weights, because it applies the same filters at every position.
#
# ## Time an epoch
#
# The same function works for every device, because a model runs on the runtime in whose scope it was built.
# Keras compiles at the first step, so we time the first two steps separately as a warm-up. The first layer
# and the loss convert the bytes to floats between 0 and 1 on the device.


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
# The last column is the time of one epoch multiplied by 100, without validation. To get each model's
# speed-up, divide the CPU's time by the accelerator's. If the output lists only a CPU, no accelerator was
# measured.
#
# ## Train
#
# `runtime.fit` takes the same arguments as `model.fit`, and divides each batch among the cores. Each model
# has its own checkpoint folder. If a model has already finished training, `fit` only loads its weights.


# %%
def predict(model, inputs):
    return runtime.predict(model, inputs, batch_size=256)


def mse(images, originals):
    return float(np.mean(np.square(images - originals), dtype=np.float64))


def add_noise(images, noise):
    return (images + noise * np.random.default_rng(0).standard_normal(images.shape, np.float32)).clip(0, 1)


# %%
def trained(build, title, noise=0.0):
    name = f"autoencoder_keras_tpu-{title.replace(' ', '_')}"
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
        checkpoints=kit.Checkpoints.named(name, every=(1, "minute")),
    )
    return model.layers[-1]


models = {name: trained(build, name) for name, build in kinds.items()}

# %% [markdown]
# The training loss is averaged over the epoch, but the validation loss is measured at the end of it. While a
# model is learning quickly, the validation loss can therefore be the lower of the two.
#
# ## Result
#
# MSE is the mean squared error of the pixels, on a scale from 0 to 1. PSNR expresses the same error in
# decibels, where a gain of 3 dB means half the error. The baseline is the mean training image, which is about
# the best that a model can do if it ignores its input.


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
# Compare the edges and the fine detail. The ranking applies only to these two models after this much
# training. If a loss curve above is still falling, more epochs would improve that model, and a faster device
# lets you afford them.
#
# ## Blend two images
#
# The slider mixes the codes of two images and decodes the mixture. If the result looks like a simple
# cross-fade, the code describes local regions of the image, not the object as a whole. Try the
# `"fully connected"` model too.

# %%
encoder, decoder = models["convolutional"].layers
blend_slider(x_val[0], x_test[0], partial(predict, encoder), partial(predict, decoder))

# %% [markdown]
# ## Remove noise
#
# We now train a new convolutional model that gets noisy images as input and the clean images as targets.
# `GaussianNoise` adds the noise on the device, but only during training, so we add noise to the validation
# and test images ourselves.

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
# A short code removes some noise by itself, so the fair comparison is with the model that was trained on
# clean images. The slider goes up to twice the noise level that the denoiser was trained on.

# %%
noise_slider(x_val, partial(predict, denoiser), max_noise=2 * settings.noise or 0.5)

# %% [markdown]
# ## Save
#
# You can load a saved Keras model with any backend and on any number of cores.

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
# - On an accelerator, raise the batch size and time an epoch again. With small batches, the device can spend
#   much of its time idle.
#
# The notebook `autoencoder_pytorch_xla` builds the same models in PyTorch. Its results differ because the two
# frameworks start from different random weights.
