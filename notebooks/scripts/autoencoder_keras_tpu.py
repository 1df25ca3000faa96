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
# **Choose a TPU or GPU runtime, then run all cells.** The notebook trains for 100 epochs on CIFAR-10
# (Krizhevsky, Nair and Hinton), and an early cell estimates how long that will take. Without an accelerator,
# the same code does a quick run on a sample of MNIST (LeCun, Cortes and Burges). The stored outputs come
# from such a quick run on a CPU. After you change a field in a form, run the cells below it again.
#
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
source = kit.display.settings_form(data="cifar10" if FULL else "mnist", image_size=["auto", 32, 64, 96, 128])

# %% [markdown]
# ## Data
#
# Set `data` above to `mnist`, `fashion-mnist` or `cifar10`, or to the path of a folder or zip file of your
# own images. Each image is its own target, so they need no labels. We set aside a tenth of the training
# images for validation.

# %%
is_sample = source.data == "mnist" and not FULL
data = kit.data.load(source.data, sample=is_sample, image_size=source.image_size).split(0.1)
height, width, channels = data.x_train.shape[1:]
print(data)
kit.display.show_images(data.x_train, data.y_train, class_names=data.class_names)

# %% [markdown]
# ## Models
#
# The convolutional encoder halves the image's height and width twice, and keeps four numbers at each
# position. The code therefore has 196 numbers for a 28×28×1 image, and 256 for a 32×32×3 image. If a side is
# not divisible by four, the encoder pads it and the decoder crops it again. Each decoder ends in float32, so
# that mixed precision does not round the reconstructed image.

# %%
CODE_CHANNELS = 4
below, right = -height % 4, -width % 4


def join(encoder, decoder):
    halves = keras.Sequential(encoder), keras.Sequential(decoder)
    return keras.Sequential([keras.Input((height, width, channels)), *halves])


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


# %% [markdown]
# The fully connected model gets a code of the same size.

# %%
pixels = height * width * channels
code_size = (height + below) * (width + right) // 16 * CODE_CHANNELS


def fully_connected():
    encoder = [layers.Flatten(), layers.Dense(512, activation="relu"), layers.Dense(code_size)]
    decoder = [
        layers.Dense(512, activation="relu"),
        layers.Dense(pixels, dtype="float32"),
        layers.Reshape((height, width, channels), dtype="float32"),
    ]
    return join(encoder, decoder)


kinds = {"fully connected": fully_connected, "convolutional": convolutional}
for name, build in kinds.items():
    count = build().count_params()
    print(f"{name}: {count:,} parameters, {pixels:,} values -> a code of {code_size}")

# %% [markdown]
# The convolutional model has far fewer weights, because it applies the same filters at every position.
#
# ## Settings
#
# The batch size is global, which means that the cores divide each batch among themselves.

# %%
settings = kit.display.settings_form(
    epochs=100 if runtime.accelerated else 12 if FULL else 2,
    batch_size=256 if runtime.accelerated else 64,
    learning_rate=0.001,
    noise=0.2 if FULL else 0.4,
    seed=0,
)

# %% [markdown]
# ## Time an epoch
#
# The images stay in bytes until they reach the device, because bytes need a quarter of the memory of floats.
# The first layer and the loss convert them. XLA compiles a program for each batch shape, so we train only
# on whole batches, and time the first steps separately as a warm-up.

# %% tags=["nbval-ignore-output"]
import time


def byte_mse(originals, rebuilt):
    return keras.ops.mean(keras.ops.square(rebuilt - originals / 255), axis=-1)


def for_bytes(autoencoder, noise=0.0):
    noisy = [layers.GaussianNoise(noise), layers.ReLU(max_value=1)] if noise else []
    inputs = keras.Input((height, width, channels))
    model = keras.Sequential([inputs, layers.Rescaling(1 / 255), *noisy, autoencoder])
    model.compile(keras.optimizers.Adam(settings.learning_rate), byte_mse)
    return model


def seconds_for(device, model, images):
    began = time.perf_counter()
    device.fit(model, images, images, batch_size, verbose=0)
    return time.perf_counter() - began


batch_size = min(settings.batch_size, len(data.x_train))
whole_batches = data.x_train[: len(data.x_train) // batch_size * batch_size]
cpu = kit.keras.setup(runtime.backend, device="cpu", seed=None)
for device in [cpu, runtime] if runtime.accelerated else [cpu]:
    print(device)
    for name, build in kinds.items():
        with device.scope():
            trial = for_bytes(build())
        warm_up = seconds_for(device, trial, whole_batches[: 4 * batch_size])
        epoch = seconds_for(device, trial, whole_batches)
        hundred = 100 * epoch / 60
        print(f"  {name:<16} warm-up {warm_up:5.2f} s   epoch {epoch:6.2f} s   100 epochs {hundred:5.1f} min")

# %% [markdown]
# The last column is the time of one epoch multiplied by 100, without validation. To get each model's
# speed-up, divide the CPU's time by the accelerator's. If the output lists only a CPU, no accelerator was
# measured.
#
# ## Training
#
# `runtime.fit` trains on all cores or GPUs. If the session ends, run all cells again to resume. Raising
# `epochs` continues a finished run. The argument `noise` is for the denoiser below.
#
# `Checkpoints.named` saves training where it outlasts the session. On Colab it asks to mount your Drive, and
# on Kaggle, `kit kaggle run` carries the run from one session to the next. If you edit the data, the model or
# a setting, a new experiment starts in its own folder. If you undo the edit, the earlier one comes back.


# %%
def as_floats(images):
    """Convert only as many images as fit easily in memory."""
    return images[: 2**25 // pixels].astype(np.float32) / 255


def add_noise(images, noise):
    return (images + noise * np.random.default_rng(0).standard_normal(images.shape, np.float32)).clip(0, 1)


def train(model, title, noise=0.0):
    with runtime.scope():
        trained = for_bytes(model, noise)
    runtime.fit(
        trained,
        whole_batches,
        whole_batches,
        epochs=settings.epochs,
        batch_size=batch_size,
        validation_data=(255 * add_noise(x_val, noise), 255 * x_val),
        callbacks=[kit.keras.dashboard(title)],
        checkpoints=kit.Checkpoints.named(f"autoencoder_keras_tpu-{title}", every=(1, "minute")),
    )


def create(build):
    keras.utils.set_random_seed(settings.seed)
    with runtime.scope():
        return build()


x_val, x_test, models = as_floats(data.x_val), as_floats(data.x_test), {}
for name, build in kinds.items():
    models[name] = create(build)
    train(models[name], name)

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
def predict(model, inputs):
    return runtime.predict(model, inputs, batch_size=256)


def compare(versions):
    """Print the error of each version of the test images, and show a few."""
    errors = {name: np.square(images - x_test).mean(dtype=float) for name, images in versions.items()}
    for name, error in errors.items():
        print(f"{name:<20} MSE {error:.5f}   PSNR {-10 * np.log10(error) if error else np.inf:.2f} dB")
    shown = {name: images.clip(0, 1) for name, images in versions.items()}
    kit.display.show_images({"original": x_test} | shown)
    return errors


mean_image = np.broadcast_to(as_floats(data.x_train.mean(0, keepdims=True)), x_test.shape)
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
from functools import partial

encoder, decoder = models["convolutional"].layers
kit.display.blend_slider(x_val[0], x_test[0], partial(predict, encoder), partial(predict, decoder))

# %% [markdown]
# ## Remove noise
#
# We now train a new convolutional model that gets noisy images as input and the clean images as targets. New
# noise is generated on the device for each batch. A short code removes some noise by itself, so the fair
# comparison is with the model that was trained on clean images. The slider goes up to twice the noise level
# that the denoiser was trained on.

# %%
denoiser = create(convolutional)
train(denoiser, "denoiser", settings.noise)
noisy = add_noise(x_test, settings.noise)
noise_errors = compare(
    {
        "with noise": noisy,
        "trained on clean": predict(models["convolutional"], noisy),
        "trained on noise": predict(denoiser, noisy),
    }
)
kit.display.noise_slider(x_val, partial(predict, denoiser), max_noise=2 * settings.noise or 0.5)

# %% [markdown]
# ## Use the model
#
# The `.keras` file opens with any backend and on any number of cores. The lines after the saving need only
# Keras. The model takes floats from 0 to 1.

# %%
from pathlib import Path

Path("result").mkdir(exist_ok=True)
models["convolutional"].save("result/autoencoder.keras")

reloaded = keras.saving.load_model("result/autoencoder.keras")
again = keras.ops.convert_to_numpy(reloaded(x_test[:1]))
print(f"First test image, rebuilt with an MSE of {np.square(again - x_test[0]).mean():.4f}.")

# %% [markdown]
# ## Next
#
# - Set `CODE_CHANNELS` to 1 or 16, and see which model gains more from a longer code.
# - On an accelerator, raise the batch size and time an epoch again. With small batches, the device can spend
#   much of its time idle.
#
# The notebook `autoencoder_pytorch_xla` builds the same models in PyTorch. Its results differ because the two
# frameworks start from different random weights.
