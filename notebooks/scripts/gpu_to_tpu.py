# ---
# jupyter:
#   kit: {device: xla, cores: 1, accelerator: tpu}
# ---

# %% [markdown]
# # What has to change for a GPU program to run on a TPU?
#
# Eight things have to change in plain PyTorch/XLA. We make each change by hand, show how the tutorials of
# 2021 wrote it and how it is written today, and run it. Then `kit port` rewrites the same program, and we
# run that version too.
#
# Choose a TPU runtime. The manual steps need `torch_xla`, which Kaggle's TPU runtime has. Without a TPU,
# torch_xla runs them on the CPU with the same compiler. Colab's TPU runtime has TorchTPU instead, so the
# manual steps are skipped there. The ported program does not need torch_xla.
#
# The stored outputs are from a quick run on a CPU. The programs train for only a few seconds, so they save
# no checkpoints.

# %% [markdown]
# ## Step 1: check for CUDA, and install
#
# On a TPU runtime `torch.cuda.is_available()` is false, so a GPU program silently falls back to the CPU.
# In 2021, a TPU notebook began with these commands:
#
# ```
# !curl https://raw.githubusercontent.com/pytorch/xla/master/contrib/scripts/env-setup.py -o env-setup.py
# !python env-setup.py --version 1.7 --apt-packages libomp5 libopenblas-dev
# ```
#
# That script no longer exists, and its wheels do not support any current Python. `kit.setup` installs the
# missing packages in versions that work together.

# %% tags=["nbval-ignore-output"]
import kit

kit.setup("torch")

import torch

print("CUDA is available:", torch.cuda.is_available())

# %% [markdown]
# Here is the GPU program. We keep it as text, so that we can run it now and port it later.

# %%
GPU_PROGRAM = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def train(train_set, epochs, weights):
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = DataLoader(train_set, batch_size=128, shuffle=True, drop_last=True)

    for epoch in range(epochs):
        for images, labels in loader:
            images, labels = images.to(device), labels.to(device)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
    torch.save(model.state_dict(), weights)
"""

# %% [markdown]
# The program trains on MNIST. Without an accelerator we use the small sample that comes with the kit. We
# hold out a fifth of the training images for validation.

# %% tags=["nbval-ignore-output"]
import importlib.util
import os
from pathlib import Path

from torch.utils.data import TensorDataset

from kit.runtime.tpu import find_tpu

FULL = bool(find_tpu()) or torch.cuda.is_available() or os.environ.get("KIT_FULL") == "1"
EPOCHS = 3
data = kit.data.load("mnist", sample=not FULL)
x, y = torch.tensor(data.x_train).float() / 255, torch.tensor(data.y_train).long()
train_set, valid_set = torch.utils.data.random_split(TensorDataset(x, y), [0.8, 0.2], torch.manual_seed(0))
Path("result").mkdir(exist_ok=True)
print(f"{'Full' if FULL else 'Quick'} run: {len(train_set)} digits to train on, {len(valid_set)} to validate")
kit.display.show_images(data.x_train, data.y_train)

# %% [markdown]
# To compare the versions of the program, we load each one's saved weights on the CPU and measure its
# accuracy.

# %%
import torch.nn.functional as F
from torch import nn


def run(program, weights):
    names = {}
    exec(program, names)
    names["train"](train_set, EPOCHS, weights)


def new_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def accuracy_of(weights):
    model = new_model()
    model.load_state_dict(torch.load(weights, map_location="cpu"))
    images, labels = valid_set[:]
    return (model(images).argmax(1) == labels).float().mean().item()


# %% [markdown]
# ## Step 2: the imports
#
# In 2021 one import was enough: `import torch_xla.core.xla_model as xm`. Since then, the functions that
# describe the cores have moved to `torch_xla.runtime`, and the most common ones to `torch_xla` itself.

# %%
BY_HAND = importlib.util.find_spec("torch_xla") is not None
if BY_HAND:
    if not find_tpu():
        os.environ.setdefault("PJRT_DEVICE", "CPU")
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    print("torch_xla", torch_xla.__version__)
else:
    print("This runtime has no torch_xla, so steps 3 to 8 are skipped.")

# %% [markdown]
# ## Step 3: the XLA device
#
# `xm.xla_device()` became `torch_xla.device()`. The old name still works, but gives a warning. Move the
# model *before* you create its optimizer. Moving creates new parameters, so an optimizer that was created
# earlier would keep updating the old ones.
#
# The manual steps use one core. We still call `use_spmd`, which lets the ported program use all cores later,
# because that call must come before the first XLA operation.

# %%
import warnings

if BY_HAND:
    if xr.global_runtime_device_count() > 1:
        xr.use_spmd()
    device = torch_xla.device()
    torch.manual_seed(0)
    model = new_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    print(f"Today: {device}, on the {xr.device_type()}")
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        print("2021: ", xm.xla_device(), *(f"({notice.message})" for notice in notices))

# %% [markdown]
# ## Step 4: the optimizer step
#
# XLA records operations, and runs them only when you mark the end of a step. `optimizer.step()` does not do
# that. `xm.optimizer_step(optimizer, barrier=True)` averages the gradients over the processes, updates the
# weights and marks the end of the step. That call has not changed since 2021. To mark the end of a step
# without an update, use `torch_xla.sync()`, which replaces `xm.mark_step()`.

# %%
from contextlib import nullcontext


def train_step(images, labels, precision):
    optimizer.zero_grad()
    with precision:
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
    loss.backward()
    xm.optimizer_step(optimizer, barrier=True)
    return loss


if BY_HAND:
    losses = [train_step(*train_set[:128], nullcontext()).item() for _ in range(3)]
    print("Loss on one batch:", *(f"{loss:.3f}" for loss in losses))

# %% [markdown]
# ## Step 5: bf16
#
# TPUs are fastest in bfloat16. In 2021, you set two environment variables:
#
# ```
# os.environ["XLA_USE_BF16"] = "1"
# os.environ["XLA_TENSOR_ALLOCATOR_MAXSIZE"] = "100000000"
# ```
#
# The second has been ignored since torch_xla 2.1, so delete it. The first is deprecated, but still takes
# effect if it is set before XLA starts. It then rounds *every* tensor to bf16, although `dtype` still shows
# float32. bf16 has only eight bits of precision, so sums stop growing and small updates are lost. Use
# autocast instead: it computes the layers in bf16 and keeps the weights in float32.

# %%
import subprocess
import sys

OLD_WAY = "import torch, torch_xla; t = torch.tensor(256.0).to('xla') + 1; print(t.item(), 'in', t.dtype)"
if BY_HAND:
    # A fresh process on the CPU, because this one has started XLA already.
    settings = {**os.environ, "XLA_USE_BF16": "1", "PJRT_DEVICE": "CPU"}
    old_way = subprocess.run([sys.executable, "-c", OLD_WAY], env=settings, capture_output=True, text=True)
    print("With XLA_USE_BF16=1, 256 + 1 =", *old_way.stdout.splitlines()[-1:])
    bf16 = torch.autocast("xla", dtype=torch.bfloat16)
    with bf16:
        scores = model(x[:128].to(device))
    print(f"Under autocast the scores are {scores.dtype} and the weights {model[1].weight.dtype}")

# %% [markdown]
# ## Step 6: a sampler for each core
#
# With one process for each core, a `DistributedSampler` gives each its own part of the data, for training
# and for validation. In 2021 its arguments came from `xm.xrt_world_size()` and `xm.get_ordinal()`. Both were
# removed in torch_xla 2.7. The sampler does the shuffling, so remove `shuffle=True` from the loader.

# %%
from torch.utils.data import DataLoader, DistributedSampler

if BY_HAND:
    print("The 2021 names exist:", hasattr(xm, "xrt_world_size"), hasattr(xm, "get_ordinal"))
    place = {"num_replicas": xr.world_size(), "rank": xr.global_ordinal()}
    train_sampler = DistributedSampler(train_set, **place, shuffle=True)
    valid_sampler = DistributedSampler(valid_set, **place, shuffle=False)
    train_loader = DataLoader(train_set, batch_size=128, sampler=train_sampler, drop_last=True)
    valid_loader = DataLoader(valid_set, batch_size=128, sampler=valid_sampler)
    try:
        DataLoader(train_set, sampler=train_sampler, shuffle=True)
    except ValueError as error:
        print("With shuffle=True:", error)

# %% [markdown]
# Without `set_epoch` every epoch would have the same order. Each process sees only its own validation
# examples, so we sum the counts over all processes before we divide. This notebook has only one process.
# `torch_xla.launch`, which replaces `xmp.spawn(..., nprocs=8)`, would run this loop once on each core.

# %%
if BY_HAND:
    for epoch in range(EPOCHS):
        train_sampler.set_epoch(epoch)
        for images, labels in train_loader:
            train_step(images, labels, bf16)
        counts = torch.zeros(2, device=device)
        with torch.no_grad():
            for images, labels in valid_loader:
                is_right = (model(images.to(device)).argmax(1) == labels.to(device)).float()
                counts += torch.stack([is_right.sum(), torch.ones_like(is_right).sum()])
                torch_xla.sync()
        right, total = xm.all_reduce("sum", counts).tolist()
        print(f"Epoch {epoch + 1}: validation accuracy {right / total:.3f}")

# %% [markdown]
# ## Step 7: save with `xm.save`
#
# `torch.save` would write XLA tensors, which cannot be loaded without torch_xla. `xm.save` copies them to
# the CPU first, and writes from one process only. It has not changed since 2021.
#
# ## Step 8: load with plain `torch.load`
#
# The file is an ordinary checkpoint. Load it on the CPU and then move the model, because `map_location`
# cannot be a TPU.

# %%
if BY_HAND:
    xm.save(model.state_dict(), "result/by_hand.pt")
    weights = torch.load("result/by_hand.pt")
    print("The saved weights are on the", weights["1.weight"].device)

# %% [markdown]
# ## Making the changes with `kit port`
#
# In a terminal, the command is `kit port program.py -o ported.py`. It accepts notebooks too. It rewrites the
# program to use the kit's `Accelerator`, which supports CPUs, GPUs and both TPU backends. With torch_xla, the
# Accelerator splits each batch over all cores, and needs neither a sampler nor more processes.

# %%
# The porter parses code with libcst, and finds undefined names with ruff.
if missing := [name for name in ("libcst", "ruff") if not importlib.util.find_spec(name)]:
    if subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", "--retries=1", *missing]):
        raise ImportError(f"pip could not install {missing}. Turn the internet on, and run this cell again.")
    importlib.invalidate_caches()

ported = kit.port.port_source(GPU_PROGRAM, name="program.py")
print(ported)

# %% [markdown]
# The summary says whether anything is left to do by hand. This program stays in float32, as it was
# written. A program that uses CUDA's autocast would get bf16 on a TPU.
#
# Now we run the original and the ported program.

# %%
run(ported.text, "result/ported.pt")
run(GPU_PROGRAM, "result/original.pt")
if BY_HAND:
    print(f"By hand:  {accuracy_of('result/by_hand.pt'):.3f}")

# %%
original, after = accuracy_of("result/original.pt"), accuracy_of("result/ported.pt")
baseline = valid_set[:][1].bincount().max().item() / len(valid_set)
print(f"Original: {original:.3f}\nPorted:   {after:.3f}\nAlways the commonest digit: {baseline:.3f}")

# %% [markdown]
# The ported program starts from the same weights and sees the same batches, so it matches the original up
# to rounding. The version that we ported by hand shuffles differently and computes in bf16.
#
# ## Next
#
# - Add `total += loss.item()` to the program's loop and port it again. A warning explains why that
#   line is slow on a TPU.
# - Port a notebook of your own with `kit.port.port_file("mine.ipynb", output="mine_tpu.ipynb")`. The
#   kit's `docs/porting.md` describes what it changes.
# - Before you spend TPU hours on it, run `kit port mine.ipynb --check`, which tries the result on the CPU.
