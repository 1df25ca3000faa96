"""Choose the device to train on, without initialising it."""

from __future__ import annotations

import re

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
    # A GPU need not be CUDA's: torch also reports the devices that other packages have registered.
    found = re.fullmatch(r"(?!(?:auto|cpu|xla)\b)(\w+)(:[0-9]+)?", str(asked))
    is_registered = found and found[1] == _gpu()
    name = str(asked) if is_registered else asked_device(asked)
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
    if kind == "mps" and _accelerator() != "mps":
        raise KitError(f"Device 'mps' is missing: it needs a Mac with Apple silicon. {_ASK_THE_DOCTOR}")
    if kind not in ("cpu", "mps", "xla") and int(index or 0) >= (count := _count_gpus(kind)):
        raise KitError(f"Device {name!r} is missing: torch sees {count} GPUs. {_ASK_THE_DOCTOR}")
    return name


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device else None


def _gpu() -> str | None:
    kind = None if find_tpu() else _accelerator()
    return None if kind in ("mps", "tpu") else kind


def _count_gpus(kind: str) -> int:
    return torch.accelerator.device_count() if kind == _gpu() else 0


def _tpu_backend() -> str:
    if find_tpu() is None:
        if _accelerator() == "tpu":
            return "tpu"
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
    if kind := _accelerator():
        return kind
    if find_gpus():
        warn(
            "Training on the CPU, because torch cannot use this machine's GPU. Run `kit.doctor()` to see "
            "the cause and the fix.",
        )
    return "cpu"


def count_eager_devices(name: str) -> int:
    """Return the number of processes that are needed to use every device of this kind."""
    if name == "tpu":
        # Count the chips through sysfs. If this process opened the TPU, the workers could not use it.
        return tpu.devices if (tpu := find_tpu()) else 1
    return 1 if name in ("cpu", "xla") else _count_gpus(name) or 1
