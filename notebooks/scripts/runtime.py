# ---
# jupyter:
#   kit: {device: xla, cores: 1, accelerator: gpu}
# ---

# %% [markdown]
# # What am I running on?
#
# Open this notebook first. You will pick an accelerator, check that the machine is sound, move a tensor to
# the device, and time one matrix product there and on the CPU. Any runtime will do, and nothing is trained.
#
# | Where | Choose the accelerator under | Free choices | Longest session |
# |---|---|---|---|
# | Colab | Runtime → Change runtime type | a T4 GPU, or a TPU v5e with one chip | 12 hours |
# | Kaggle | Settings → Accelerator | two T4 GPUs, or a TPU v5e with eight chips | 12 hours; TPU 9 |
#
# Choose before you run anything: a change gives you a new machine with empty memory. Kaggle also needs
# Settings → Internet for downloads. The outputs stored here come from a machine with no accelerator, where
# XLA, the TPU's compiler, runs on the CPU and stands in for one.

# %% [markdown]
# ## Set up
#
# `kit.setup` installs only what this machine lacks, which on a healthy image is nothing. It replaces the
# `env-setup.py` download that old tutorials begin with. The `Accelerator` then picks the best device, or
# the one that you choose in the form.

# %%
import kit

kit.setup("torch")
choice = kit.display.settings_form(accelerator="auto")

# %%
import torch
from kit.pytorch import Accelerator

acc = Accelerator(choice.accelerator, seed=0)
print(acc)

# %% [markdown]
# ## Ask the doctor
#
# The doctor reads the machine without importing a framework or claiming a device, so it still works when
# `import torch` does not. Each finding under the facts ends in a fix to paste.

# %% tags=["nbval-ignore-output"]
kit.doctor()

# %% [markdown]
# Look at *TPU* and *GPU* first: if you chose one and both say none, the choice did not take effect. *Kept
# folder* is where a checkpoint outlives the session.
#
# ## Two checks that old tutorials make
#
# They run `nvcc --version` to see whether there is a GPU. But `nvcc` is only CUDA's compiler, and answers on
# machines that have none. `nvidia-smi` asks the driver, which does know. torch brings a third CUDA of its
# own, and the doctor holds the three against each other.

# %% tags=["nbval-ignore-output"]
import subprocess

for command in ("nvcc --version", "nvidia-smi -L"):
    status, answer = subprocess.getstatusoutput(command)
    print(f"$ {command}\n{answer if status == 0 else '(not available here)'}\n")
print("torch was built with CUDA:", torch.version.cuda)

# %% [markdown]
# For a TPU they read `COLAB_TPU_ADDR`, the network address of a separate TPU machine. Colab retired those in
# 2024. Today's chips sit in the machine that runs your notebook, so the variable is missing even on a TPU.
# `kit.explain` knows the error that results.

# %%
import os

try:
    print("A remote TPU is at", os.environ["COLAB_TPU_ADDR"])
except KeyError as error:
    print(kit.explain(error))

# %% [markdown]
# Since `kit.setup`, such a hint also appears by itself under any traceback that the kit recognises.
#
# ## Devices
#
# A `torch.device` names where a tensor's numbers are kept: `cpu`, `cuda` for a GPU, and `xla` or `tpu` for a
# TPU, depending on the library that drives it. New tensors start on the CPU.

# %%
cpu, device = torch.device("cpu"), acc.device
print("a new tensor is on", torch.ones(3).device)
print("the accelerator is", device)

if device == cpu:
    device = torch.device("meta")
    print("With no second device, the next cells use 'meta', which keeps shapes but no numbers.")

# %% [markdown]
# For a tensor, `.to()` returns a copy and leaves the original where it was, so the result must be assigned.
# A module is different: it moves its parameters in place.

# %%
x = torch.ones(2, 3)
x.to(device)
print("after x.to(device):    ", x.device)
x = x.to(device)
print("after x = x.to(device):", x.device)

layer = torch.nn.Linear(3, 1)
layer.to(device)
print("after layer.to(device):", layer.weight.device)

# %% [markdown]
# Forget that assignment, and one operation gets tensors from two devices.

# %%
left_behind = torch.ones(2, 3)
try:
    torch.cat([x, left_behind])
except RuntimeError as error:
    print(f"RuntimeError: {str(error).splitlines()[-1]}\n\n{kit.explain(error)}")

# %% [markdown]
# CUDA refuses nearly every such mixture. XLA lets some through, such as `x + left_behind`, by copying the CPU
# tensor over each time, so the mistake can show as slowness instead of an error.
#
# ## Time a matrix product
#
# An accelerator queues work and returns at once, and XLA does not even start until it is told to. So a fair
# clock waits for the result. The first call also compiles or loads kernels, and is reported apart.

# %%
import statistics
import time

SIZE = 4096 if acc.accelerated or os.environ.get("KIT_FULL") == "1" else 1024
REPEATS = 5
a, b = torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE)
print(f"{SIZE} × {SIZE} matrices" + ("" if SIZE == 4096 else " (a quick run, as there is no accelerator)"))


def time_product(left, right, wait):
    """Return the product, the seconds of the first call, and the median of the later ones."""
    seconds = []
    wait()  # for the copy to the device
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        product = left @ right
        wait()
        seconds.append(time.perf_counter() - start)
    return product.cpu(), seconds[0], statistics.median(seconds[1:])


# %%
on_cpu, cpu_first, cpu_later = time_product(a, b, wait=lambda: None)
on_device, first, later = time_product(a.to(acc.device), b.to(acc.device), wait=acc.wait)

print(f"cpu: first call {cpu_first * 1000:.1f} ms, then {cpu_later * 1000:.1f} ms")
print(f"{acc.device.type}: first call {first * 1000:.1f} ms, then {later * 1000:.1f} ms")
print(f"{cpu_later / later:.2f} times the CPU's speed")
if not acc.accelerated:
    print("Both ran on the CPU, so this says nothing about a GPU or TPU.")

# %% [markdown]
# The later calls are what a training loop sees. This product uses one device's worth of computing, however
# many there are; the training notebooks split each batch over all of them.
#
# ## Check
#
# The two products agree, though not to the last digit: devices add in different orders, and a TPU rounds the
# factors to bfloat16.

# %%
difference = ((on_device - on_cpu).norm() / on_cpu.norm()).item()
print(f"relative difference: {difference:.1e}")

# %% [markdown]
# ## Next
#
# - Set `SIZE` to 64. Does the accelerator still win? Small operations are mostly overhead, which is why
#   accelerators want large batches.
# - Pass `wait=lambda: None` for the device too, and see what a clock that does not wait would claim.
# - Train a network in the notebook `cnn_pytorch_xla`.
