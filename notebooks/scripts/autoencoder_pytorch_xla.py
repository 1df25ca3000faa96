# ---
# jupyter:
#   kit: {device: xla, cores: 1, accelerator: tpu}
# ---

# %% [markdown]
# # What does an accelerator change for an autoencoder? (PyTorch)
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
from kit.display import Dashboard, blend_slider, noise_slider, settings_form, show_images

kit.setup("torch")
choice = settings_form(accelerator="auto", precision="auto", processes=["auto", 1, 2])

# %%
import os
import time
from functools import partial

import numpy as np
import torch
from torch import nn

from kit.pytorch import Accelerator, launch

acc = Accelerator(choice.accelerator, choice.precision, seed=0)
print(acc)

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
FULL = acc.accelerated or os.environ.get("KIT_FULL") == "1"
print("Full run." if FULL else "No accelerator: a quick run.")
source = settings_form(data="cifar10" if FULL else "mnist", image_size=["auto", 32, 64, 96, 128])
settings = settings_form(
    epochs=100 if acc.accelerated else 12 if FULL else 2,
    batch_size=256 if acc.accelerated else 64,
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
    return images.transpose(0, 3, 1, 2).astype(np.float32) / 255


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
# code of the same size.

# %%
CODE_CHANNELS = 4
below, right = -height % 4, -width % 4
code_size = (height + below) * (width + right) // 16 * CODE_CHANNELS


def fully_connected():
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 512), nn.ReLU(), nn.Linear(512, code_size))
    decoder = nn.Sequential(
        nn.Linear(code_size, 512),
        nn.ReLU(),
        nn.Linear(512, pixels),
        nn.Unflatten(1, (channels, height, width)),
    )
    return nn.Sequential(encoder, decoder)


# %%
def convolutional():
    encoder = nn.Sequential(
        nn.ZeroPad2d((0, right, 0, below)),
        nn.Conv2d(channels, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, CODE_CHANNELS, 3, padding=1),
    )
    decoder = nn.Sequential(
        nn.Conv2d(CODE_CHANNELS, 32, 3, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(16, channels, 4, stride=2, padding=1),
        nn.ZeroPad2d((0, -right, 0, -below)),
    )
    return nn.Sequential(encoder, decoder)


kinds = {"fully connected": fully_connected, "convolutional": convolutional}
for name, build in kinds.items():
    count = sum(weights.numel() for weights in build().parameters())
    print(f"{name}: {count:,} parameters, {pixels:,} values -> a code of {code_size}")

# %% [markdown]
# The convolutional model has far fewer weights, because it applies the same filters at every position.
#
# ## Time an epoch
#
# The same training step works on every device. On XLA, `acc.compile` traces the step a few times and then
# reuses the compiled program, so we time the first steps separately as a warm-up. `acc.wait()` waits for the
# device to finish before we read the clock.


# %%
def start(build, acc, noise=0.0):
    model = build()
    model, optimizer = acc.prepare(model, torch.optim.Adam(model.parameters(), settings.learning_rate))

    @acc.compile
    def train_step(clean):
        inputs = (clean + noise * torch.randn_like(clean)).clamp(0, 1) if noise else clean
        optimizer.zero_grad()
        with acc.autocast():
            loss = nn.functional.mse_loss(model(inputs).float(), clean)
        acc.backward(loss)
        acc.step(optimizer)
        return loss.detach()

    return model, optimizer, train_step


def one_epoch(acc, images):
    """Only whole batches, because XLA compiles again for each new shape."""
    return acc.batches(images, min(settings.batch_size, len(images)), shuffle=True, drop_last=True)


# %%
def time_an_epoch(build, acc):
    _, _, train_step = start(build, acc)
    seconds = []
    for images, passes in ((x_train[: settings.batch_size], 4), (x_train, 1)):
        began = time.perf_counter()
        for _ in range(passes):
            for clean in one_epoch(acc, images):
                train_step(clean)
        acc.wait()
        seconds.append(time.perf_counter() - began)
    return seconds


# %% tags=["nbval-ignore-output"]
cpu = Accelerator("cpu", seed=None)
for device in [cpu] if acc.device.type == "cpu" else [cpu, acc]:
    print(device)
    for name, build in kinds.items():
        warm_up, epoch = time_an_epoch(build, device)
        hundred = 100 * epoch / 60
        print(f"  {name:<16} warm-up {warm_up:5.2f} s   epoch {epoch:6.2f} s   100 epochs {hundred:5.1f} min")

# %% [markdown]
# The last column is the time of one epoch multiplied by 100, without validation. To get each model's
# speed-up, divide the CPU's time by the accelerator's. If the output lists only a CPU, no accelerator was
# measured. If you have several GPUs, only one was timed.
#
# ## Train
#
# `launch` runs `train(acc)` on all devices. With torch_xla it uses this process, and on Kaggle's two GPUs it
# starts one worker process for each. Each model has its own checkpoints, which also store the running loss
# and the log in `run.values`. The loss is added up on the device and read once per epoch, because reading a
# value makes Python wait for the device.


# %%
def mse(images, originals):
    return float(np.mean(np.square(images - originals), dtype=np.float64))


def add_noise(images, noise):
    return (images + noise * np.random.default_rng(0).standard_normal(images.shape, np.float32)).clip(0, 1)


def predict(model, inputs):
    return acc.predict(model, inputs, batch_size=256).numpy()


# %%
def train(acc, build, title, noise, checkpoints):
    acc.manual_seed(0)
    model, optimizer, train_step = start(build, acc, noise)
    run = acc.resume(checkpoints, model=model, optimizer=optimizer)
    batches, epochs = run.batches(one_epoch(acc, x_train)), run.epochs(settings.epochs)
    log, val_inputs = run.values.setdefault("log", []), add_noise(x_val, noise)
    with Dashboard(settings.epochs * len(batches), title, initial_step=run.iteration) as board:
        for row in log:
            board.log(**row)
        for epoch in epochs:
            total = run.values["total"] = torch.zeros((), device=acc.device)
            for clean in batches:
                total += acc.mean(train_step(clean))
                board.advance(acc.batch_rows)
            if not run.out_of_time:
                val_loss = mse(acc.predict(model, val_inputs, batch_size=256).numpy(), x_val)
                log.append({"epoch": epoch + 1, "loss": total.item() / len(batches), "val_loss": val_loss})
                board.log(**log[-1])
        board.close(finished=not run.out_of_time)
    return model.state_dict()


# %%
def trained(build, title, noise=0.0):
    name = f"autoencoder_pytorch_xla-{title.replace(' ', '_')}"
    checkpoints, model = kit.Checkpoints.named(name, every=(1, "minute")), build()
    weights = launch(lambda acc: train(acc, build, title, noise, checkpoints), choice.processes, device=acc)
    model.load_state_dict(weights)
    return acc.prepare(model)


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
encoder, decoder = models["convolutional"]
blend_slider(x_val[0], x_test[0], partial(predict, encoder), partial(predict, decoder))

# %% [markdown]
# ## Remove noise
#
# We now train a new convolutional model that gets noisy images as input and the clean images as targets. New
# noise is generated on the device for each batch.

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
# `acc.save` writes CPU tensors, so plain `torch.load` can open the file on a machine without torch_xla.

# %%
acc.save(models["convolutional"].state_dict(), "result/autoencoder.pth")
reloaded = convolutional()
reloaded.load_state_dict(torch.load("result/autoencoder.pth"))
difference = np.abs(predict(reloaded, x_test) - rebuilt["convolutional"]).max()
print(f"The pictures of the reloaded model differ by at most {difference:.1e}.")

# %% [markdown]
# ## Next
#
# - Set `CODE_CHANNELS` to 1 or 16, and see which model gains more from a longer code.
# - On an accelerator, raise the batch size and time an epoch again. With small batches, the device can spend
#   much of its time idle.
#
# The notebook `autoencoder_keras_tpu` builds the same models in Keras. Its results differ because the two
# frameworks start from different random weights.
