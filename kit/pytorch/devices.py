"""Choose the device to train on, without initialising it."""

from __future__ import annotations

import torch

from kit._lines import warn
from kit.errors import KitError
from kit.runtime.choice import asked_device, torch_tpu_backend
from kit.runtime.gpu import find_gpus
from kit.runtime.packages import installed_version
from kit.runtime.tpu import find_tpu

_ASK_THE_DOCTOR = 'Run `kit.doctor()` to see why, or use device="auto".'


def resolve_device(asked: str | torch.device) -> str:
    """Return the name of the device to use, such as "xla" or "cuda:1". Raise KitError if it is missing."""
    name = asked_device(asked)
    if name == "auto":
        return _best_device()
    kind, _, index = name.partition(":")
    if kind == "tpu":
        return _tpu_backend()
    if kind == "xla" and installed_version("torch_xla") is None:
        fix = (
            'Use device="auto", because TorchTPU replaces it here.'
            if torch_tpu_backend()
            else 'Run `kit.setup("torch")`.'
        )
        raise KitError(f"Device 'xla' needs torch_xla, which is not installed. {fix}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise KitError(
            f"Device {name!r} is missing: torch sees {torch.cuda.device_count()} GPUs. {_ASK_THE_DOCTOR}"
        )
    if kind == "mps" and not torch.backends.mps.is_available():
        raise KitError(f"Device 'mps' is missing: it needs a Mac with Apple silicon. {_ASK_THE_DOCTOR}")
    return name


def _tpu_backend() -> str:
    if find_tpu() is None:
        raise KitError(f"Device 'tpu' is missing: this machine has no TPU. {_ASK_THE_DOCTOR}")
    backend = torch_tpu_backend()
    if backend is None:
        raise KitError(
            "This machine has a TPU, but neither torch_xla nor TorchTPU is installed. Run "
            '`kit.setup("torch")`, or pass device="cpu" to train without the TPU.'
        )
    return backend


def _best_device() -> str:
    if find_tpu() is not None:
        return _tpu_backend()
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    if find_gpus():
        warn(
            "Training on the CPU, because torch cannot use this machine's GPU. Run `kit.doctor()` to see "
            "the cause and the fix.",
        )
    return "cpu"


def count_eager_devices(name: str) -> int:
    """Return the number of processes that are needed to use every device of this kind."""
    if name == "cuda":
        return torch.cuda.device_count()
    # Count the chips through sysfs. If this process opened the TPU, the workers could not use it.
    tpu = find_tpu() if name == "tpu" else None
    return tpu.devices if tpu else 1
