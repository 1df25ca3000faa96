# ---
# jupyter:
#   kit: {device: xla, cores: 1, accelerator: tpu}
# ---

# %% [markdown]
# # What does an accelerator change for an autoencoder? (PyTorch)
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
from kit.display import Dashboard, blend_slider, noise_slider, settings_form, show_images
from kit.notebook import run_folder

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
# `data` is `mnist`, `fashion-mnist`, `cifar10`, or the path of a folder or zip file of pictures. The batch
# size is global: several cores share each batch. After a change in a form, run the cells below it.
#
# Training is saved under `CHECKPOINTS`, in a folder for each choice of settings. Other settings start afresh;
# the same ones, or more epochs, go on from there and say so. On Colab choose a folder on your mounted Drive.
# On Kaggle, attach the last version's output.

# %%
CHECKPOINTS = "runs/autoencoder_pytorch_xla"  # @param {type:"string"}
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
# The pictures are their own targets, so any labels serve only as captions. A tenth of the training split is
# kept for validation. Training pictures stay bytes, a quarter of the size, until they are on the device.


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
# ## Two models, one code size
#
# The convolutional encoder halves the picture twice and keeps four numbers at each place: 196 numbers for
# 28×28×1, and 256 for 32×32×3. A side that four does not divide is padded, and cut back at the end.
# The fully connected one gets a code of just that size.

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
# The convolutional model has far fewer weights, because it uses the same ones at every place in the picture.
#
# ## Time an epoch
#
# One step serves every device. On XLA, `acc.compile` traces it a few times and from then on only replays the
# compiled program, so the first steps are timed apart as a warm-up. `acc.wait()` makes the clock wait for
# the device.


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
# The last column multiplies one epoch by 100 and leaves validation out. Divide the CPU's time by the
# accelerator's to see its gain for each model. If only a CPU is named, no accelerator was measured. Of
# several GPUs this timed one.
#
# ## Train
#
# `launch` calls `train(acc)` on every device: in this process on a TPU, and in a process each on Kaggle's two
# GPUs. Each model has its own checkpoints, and `run.values` holds the loop's own figures across a cut-off.
# The loss is added up on the device: reading it at every step would make a TPU wait.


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
    batches, log = run.batches(one_epoch(acc, x_train)), run.values.setdefault("log", [])
    val_inputs = add_noise(x_val, noise)
    with Dashboard(settings.epochs * len(batches), title, initial_step=run.iteration) as board:
        for row in log:
            board.log(**row)
        for epoch in run.epochs(settings.epochs):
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
    recipe = {"batch": settings.batch_size, "rate": settings.learning_rate, "noise": noise, "code": code_size}
    folder = run_folder(f"{CHECKPOINTS}/{title.replace(' ', '_')}", **recipe, data=x_train)
    checkpoints, model = kit.Checkpoints(folder, (1, "minute")), build()
    weights = launch(lambda acc: train(acc, build, title, noise, checkpoints), choice.processes, device=acc)
    model.load_state_dict(weights)
    return acc.prepare(model)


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
encoder, decoder = models["convolutional"]
blend_slider(x_val[0], x_test[0], partial(predict, encoder), partial(predict, decoder))

# %% [markdown]
# ## Remove noise
#
# A fresh convolutional model now gets noisy pictures and is scored against the clean ones. The noise is
# drawn on the device, anew for each batch.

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
# `acc.save` writes CPU tensors, so plain `torch.load` opens the file on any machine.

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
# - On an accelerator, raise the batch size and time an epoch again. Small batches can leave it waiting.
#
# The twin, `autoencoder_keras_tpu`, has the same layers and parameter counts. Its figures differ, as
# the two frameworks start from different random weights.
